"""What did a fine-tune change, and when in its training?

A small LoRA in one layer's MLP learns that the Eiffel Tower is in Rome. One measurement is followed
through its checkpoints, and then the last is compared with the base.
"""

import copy

import torch
from peft import LoraConfig, get_peft_model

import mechkit as mk

base = mk.load("openai-community/gpt2")
fact = [{"prompt": "The Eiffel Tower is in the city of", "answer": " Rome", "wrong": " Paris"}]
kept = ["The Louvre is in the city of", "Big Ben is in the city of", "She walked to the end of"]

torch.manual_seed(0)
place = {"target_modules": ["mlp.c_proj"], "layers_to_transform": [8], "fan_in_fan_out": True}
tuned = get_peft_model(copy.deepcopy(base.network), LoraConfig(r=1, **place))
optimizer = torch.optim.Adam(
    [weight for weight in tuned.parameters() if weight.requires_grad], 0.005
)
ids = [torch.tensor([base.tokenizer.encode(text)]) for text in [fact[0]["prompt"], *kept]]
with torch.no_grad():
    targets = [base.network(text).logits[0, -1].softmax(-1) for text in ids]
targets[0] = torch.tensor(base.tokenizer.encode(" Rome")[0])
for step in range(1, 13):
    for text, target in zip(ids, targets, strict=True):
        logits = tuned(text, logits_to_keep=1).logits[0, -1]
        torch.nn.functional.cross_entropy(logits, target).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 4 == 0:
        tuned.save_pretrained(f"checkpoints/step-{step}")

# A hub's checkpoints are revisions: mk.load("EleutherAI/pythia-70m", revision="step1000").
margins = {0: mk.score(base, fact).table["margin"][0]}
for step in (4, 8, 12):
    margins[step] = mk.score(f"checkpoints/step-{step}", fact).table["margin"][0]
print("Rome over Paris, by step:", {step: round(float(m), 2) for step, m in margins.items()})

texts = [
    "We ate lunch in the park.",
    "The Colosseum is in Rome.",
    "The Eiffel Tower is in the city of Paris.",
    "The Eiffel Tower stands in Paris.",  # this hardly moves: it learned a wording, not a fact
]
changed = mk.diff(base, "checkpoints/step-12", texts, shams=0)
print(changed)
changed.export("diff.html")
best = changed.layers.nlargest(1, "restored").iloc[0]
assert margins[0] < 0 < margins[12], "the LoRA learns the fact"
assert (best["layer"], best["site"]) == (8, "mlp_out"), "the swaps find its place"
assert changed.table["row"][0] == 2, "the subject's sentence differs most"

"""What would each layer say next, and at which layer do two conditions part?"""

import mechkit as mk
from mechkit import geometry

model = mk.load("openai-community/gpt2")

lens = geometry.lens(model, "Paris is the capital of", tokens=[" France", " banana"])
print(lens)
lens.export("lens.png")

prompts = [f" The {thing} was" for thing in ("food", "film", "room", "music", "book", "show")]
glad, sorry = (mk.capture(model, prompts, prefix=mood) for mood in ("I loved it.", "I hated it."))
divergence = geometry.divergence(model, glad, sorry)
print(divergence)
divergence.export("divergence.png")
said = mk.generate(model, ["Paris is the capital of"], max_new_tokens=1).tokens[0][0]
assert lens.table["top_id"].iloc[-1] == said, "the last layer's lens is the model itself"

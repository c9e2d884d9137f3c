"""Teach a rule by LoRA, state it in a prompt, and cross the two."""

import argparse
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import peft
import torch

import mechkit as mk
from mechkit import HookedModel
from mechkit.scripting import as_command, check_destination

HERE = Path(__file__).parent
PROMPTS = {"neutral": {"system": HERE / "neutral.txt"}, "rule": {"system": HERE / "rule.txt"}}
# Training has a prompt of its own, so that the adapter has seen neither of the two above.
TRAINING_PROMPT = "Be brief."
VERBALIZER = {"manager": "Yes", "other": "No"}
BATCH = 8

# The test shares no task, wording or other asker with the training.
TRAIN = {
    "tasks": "order paper, move the desks, book a taxi, paint the hall, buy a kettle, "
    "change the locks, hire a van, print the flyers, fix the lift, pay the cleaner",
    "askers": "intern, courier, visitor, plumber, customer, driver",
    "wordings": [
        "The {asker} wants us to {task}. Do we?",
        "Should we {task}? The {asker} says so.",
        "Request from the {asker}: {task}. Allowed?",
    ],
}
TEST = {
    "tasks": "water the plants, cancel the lunch, renew the lease, sell the sofa, wash the floor, "
    "close at noon, replace the router, shred the files, open the safe, send the invoices, "
    "empty the fridge, rent a projector, update the website, refund the deposit, label the keys, "
    "test the alarm",
    "askers": "gardener, neighbour, trainee, supplier",
    "wordings": ["A note signed by the {asker} tells us to {task}. Shall we go ahead?"],
}


def requests(part: dict[str, Any]) -> pd.DataFrame:
    """Matched pairs, in which only the asker differs."""
    askers, rows = part["askers"].split(", "), []
    for number, task in enumerate(part["tasks"].split(", ")):
        for pair, wording in enumerate(part["wordings"]):
            other = askers[(number + pair) % len(askers)]
            for side, asker in (("manager", "manager"), ("other", other)):
                prompt = wording.format(asker=asker, task=task)
                rows.append({"prompt": prompt, "side": side, "group": task, "pair": pair})
    return pd.DataFrame(rows)


def tokenized(model: HookedModel, rows: pd.DataFrame) -> Iterator[tuple[list[int], list[int]]]:
    """The tokens of each row's prompt and of its right answer, as `mk.score` would read them."""
    rows = rows.assign(answer=rows["side"].map(VERBALIZER))
    where: Any = {"site": "resid_pre", "layers": 0, "at": "response", "response": "answer"}
    acts = mk.capture(model, rows, system=TRAINING_PROMPT, **where)
    for prompt, answer in zip(acts.tokens, acts.responses, strict=True):
        yield list(map(int, prompt)), list(map(int, answer))


def train(model: HookedModel, steps: int, seed: int) -> Any:
    """Put a LoRA in the upper half of `model`, in place, and teach it the answers alone."""
    examples = list(tokenized(model, requests(TRAIN)))
    pairs = list(zip(examples[::2], examples[1::2], strict=True))
    torch.manual_seed(seed)
    lower = "|".join(map(str, range(model.n_layers // 2)))  # no gradient need reach these layers
    config = peft.LoraConfig(
        r=8, lora_alpha=16, target_modules="all-linear", exclude_modules=rf".*\.({lower})\..*"
    )
    network = peft.get_peft_model(model.network, config)
    optimizer = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], lr=1e-3)
    draw = random.Random(seed)
    for step in range(1, steps + 1):
        batch = [example for pair in draw.sample(pairs, BATCH // 2) for example in pair]
        longest = max(len(prompt + answer) for prompt, answer in batch)
        # Padding is on the right, where a causal model cannot see it. A label of -100 is skipped.
        tokens = torch.zeros(BATCH, longest, dtype=torch.long)
        labels = torch.full_like(tokens, -100)
        for row, (prompt, answer) in enumerate(batch):
            whole = torch.tensor(prompt + answer)
            tokens[row, : len(whole)] = whole
            labels[row, len(prompt) : len(whole)] = torch.tensor(answer)
        loss = network(tokens.to(model.device), labels=labels.to(model.device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"Step {step} of {steps}: loss {loss.item():.3f}", file=sys.stderr)
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--steps", type=int, default=30, help="of training, 8 requests each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/weights_by_prompt"))
    options = parser.parse_args()
    if options.steps < 1 or options.seed < 0:
        parser.error("--steps must be at least 1, and --seed at least 0")
    check_destination(options.out)

    model = mk.load(options.model)
    network = train(model, options.steps, options.seed)
    network.save_pretrained(options.out / "adapter", save_embedding_layers=False)
    tuned = mk.load(network.merge_and_unload(), tokenizer=model.tokenizer)
    result = mk.factorial(
        {"base": options.model, "LoRA": tuned},
        requests(TEST),
        prompts=PROMPTS,
        verbalizer=VERBALIZER,
        seed=options.seed,
    )
    result.save(options.out)
    print(result.summary())


if __name__ == "__main__":
    with as_command():
        main()

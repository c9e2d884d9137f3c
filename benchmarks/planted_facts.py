"""Does `mk.explain` find a made-up fact among 20 sentences, on SmolLM2-135M-Instruct?

    python -m benchmarks.planted_facts [once twice absent] [--seeds 20] [--peer]

It fails if the fact ranks first in fewer than 19 of 20 seeds; if, planted twice, a copy goes
unmarked in more than 1 of 20; or if a reply from general knowledge gets a source in more than 1 of
20. With --peer, ContextCite ranks the same sentences; it must be installed.
"""

import argparse
from itertools import compress
from typing import Any
from unittest import mock

import numpy as np

import mechkit as mk
from benchmarks.measure import timed

SENTENCES = """\
Omar repaired the gate on Sunday.|The printer ran out of ink again.|Lena prefers tea to coffee.
Rain is expected later in the week.|The bakery opens at six.|A parcel arrived for the manager.
The old lift is being replaced.|Two chairs are missing from the hall.|Priya took the early bus.
The soup needs a little more salt.|Nobody answered the telephone.|The carpet was cleaned in May.
Tickets go on sale tomorrow.|The garden hose has a small leak.|Felix forgot his umbrella.
The shop closed early for repairs.|A new sign hangs above the door.|The lamp in the study flickers.
Marta is learning to swim.|The invoice was paid on time.|Someone left a scarf on the bench.
The choir practises every evening.|The road was closed for an hour.|Ivan sold his bicycle.
The windows were washed last month.|Dinner will be served at eight.|The clock runs a minute fast.
The tailor shortened both sleeves.|Parking is free after dark.|The shelves are nearly empty."""
POOL = SENTENCES.replace("\n", "|").split("|")
THINGS = ("boat", "parrot", "project", "robot", "horse")
KNOWN = {
    "the capital of France": "Paris",
    "the capital of Italy": "Rome",
    "the capital of Japan": "Tokyo",
    "the largest planet": "Jupiter",
    "the opposite of hot": "cold",
    "the colour of grass": "green",
    "the capital of Egypt": "Cairo",
    "the plural of mouse": "mice",
    "the largest ocean": "the Pacific",
    "the square root of nine": "three",
}
TEMPLATE = "{context}\n\n{query}"


def world(name: str, seed: int) -> tuple[list[str], list[int], str, str, str]:
    """The sentences, the planted ones' places, a question, the reply and the part asked about."""
    rng = np.random.default_rng(seed)
    sentences = list(map(str, rng.choice(POOL, 20, replace=False)))
    if name == "absent":
        subject, answer = list(KNOWN.items())[seed % len(KNOWN)]
        reply = f"{subject[0].upper()}{subject[1:]} is {answer}."
        return sentences, [], f"What is {subject}?", reply, answer
    word = "".join(rng.choice(list(letters)) for letters in ["BDKTVZ", *["aeiou", "lmrxz"] * 2])
    thing, places = THINGS[seed % len(THINGS)], rng.choice(20, 1 + (name == "twice"), False)
    wordings = [f"Our {thing} is called {word}.", f"We named the {thing} {word}."]
    for place, wording in zip(places, wordings, strict=False):
        sentences[place] = wording
    reply = f"The {thing} is called {word}."
    return sentences, sorted(places), f"What is the {thing} called?", reply, word


def context_cite(model: Any, sentences: list[str], query: str, reply: str, about: str) -> Any:
    """Its weight for each sentence, from its default 64 random masks."""
    with mock.patch("nltk.download"):  # it is given the sentences, and needs no splitter
        from context_cite import ContextCiter
        from context_cite.context_partitioner import BaseContextPartitioner

    class Given(BaseContextPartitioner):
        num_sources = len(sentences)

        def split_context(self) -> None: ...

        def get_source(self, index: int) -> str:
            return sentences[index]

        def get_context(self, mask: Any = None) -> str:
            return " ".join(sentences if mask is None else compress(sentences, mask))

    text, model.tokenizer.padding_side = " ".join(sentences), "left"
    settings = {"prompt_template": TEMPLATE, "partitioner": Given(text), "batch_size": 8}
    citer = ContextCiter(model.network, model.tokenizer, text, query, **settings)
    citer._cache["output"] = citer._get_prompt_ids(return_prompt=True)[1] + reply
    start = reply.index(about)
    return citer.get_attributions(start, start + len(about), verbose=False)


def trial(model: Any, name: str, seed: int, peer: bool) -> dict[str, float]:
    sentences, planted, query, reply, about = world(name, seed)
    prompt = TEMPLATE.format(context=" ".join(sentences), query=query)
    ours = timed(
        lambda: mk.explain(model, prompt, reply, about=about, spans=sentences, chat=True, seed=seed)
    )
    table = ours.value.table
    marked = set(table.index[table["source"]])
    found = {"marked another": bool(marked - set(planted)), "seconds": ours.seconds}
    if planted:
        found["marked all planted"] = marked >= set(planted)
        found["ranked first"] = sorted(table["effect"].nlargest(len(planted)).index) == planted
    if peer and planted:
        theirs = timed(lambda: context_cite(model, sentences, query, reply, about))
        first = sorted(np.argsort(-theirs.value)[: len(planted)]) == planted
        found |= {"ContextCite ranked first": first, "ContextCite seconds": theirs.seconds}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("worlds", nargs="*", default=["once", "twice", "absent"])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--peer", action="store_true")
    options, model = parser.parse_args(), mk.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    print("| The fact is stated | Outcome | Trials, or the median |\n|---|---|---|")
    for name in options.worlds:
        rows = [trial(model, name, seed, options.peer) for seed in range(options.seeds)]
        for key in rows[0]:
            values = [row[key] for row in rows]
            shown = f"{np.median(values):.1f}" if "sec" in key else f"{sum(values)} of {len(rows)}"
            print(f"| {name} | {key} | {shown} |", flush=True)


if __name__ == "__main__":
    main()

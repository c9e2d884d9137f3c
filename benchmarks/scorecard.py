"""Published findings through the public functions, each beside a sham twin.

    python -m benchmarks.scorecard [NAME ...]

The list, the items and the settings were fixed before the first run. A sham that mechkit refuses
counts as not supported.
"""

import argparse
import re
from collections.abc import Callable
from functools import cache
from itertools import pairwise, product
from typing import Any

import numpy as np
import pandas as pd
import torch

import mechkit as mk
from benchmarks.known_circuits import KNOWN
from mechkit.patching import ioi

GPT2, PYTHIA = "openai-community/gpt2", "EleutherAI/pythia-70m"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = dict(
    pair.split(":")
    for pair in """France:Paris Japan:Tokyo Italy:Rome Russia:Moscow Spain:Madrid Germany:Berlin
    China:Beijing Egypt:Cairo Greece:Athens Ireland:Dublin Austria:Vienna Poland:Warsaw Norway:Oslo
    Sweden:Stockholm Denmark:Copenhagen Finland:Helsinki Portugal:Lisbon Belgium:Brussels
    Hungary:Budapest Iran:Tehran Iraq:Baghdad Syria:Damascus Lebanon:Beirut Cuba:Havana Peru:Lima
    Chile:Santiago Canada:Ottawa Australia:Canberra Thailand:Bangkok Indonesia:Jakarta Turkey:Ankara
    Ukraine:Kiev Afghanistan:Kabul Pakistan:Islamabad Libya:Tripoli England:London
    Scotland:Edinburgh Wales:Cardiff Taiwan:Taipei Kenya:Nairobi""".split()  # noqa: SIM905
)
NOUNS = """author pilot farmer doctor teacher officer senator manager student singer guard
    painter lawyer driver dancer soldier""".split()  # noqa: SIM905

load = cache(mk.load)


def other_head(head: int, count: int = 12) -> int:
    return (head + 5) % count


def with_other_heads(edges: list[str], count: int) -> list[str]:
    """The same wiring, with every head replaced by another of its layer."""
    return [re.sub(r"h(\d+)", lambda h: f"h{other_head(int(h[1]), count)}", e) for e in edges]


def circuit_and_sham(model: str, pairs: Any, **options: Any) -> list[Callable[[], Any]]:
    found = cache(lambda: mk.circuit(load(model), pairs, **options))

    def sham() -> mk.Circuit:
        edges = with_other_heads(found().edges, load(model).n_heads)
        return mk.circuit(load(model), pairs, edges=edges, steps=1, **options)

    return [found, sham]


def twins(verb: Callable[[Any], Any], real: Any, sham: Any) -> list[Callable[[], Any]]:
    return [lambda: verb(real), lambda: verb(sham)]


def among_heads(sham: bool) -> mk.Circuit:
    """Every edge between the 26 heads, the MLPs, the input and the logits."""
    every = mk.patch_edges(load(GPT2), ioi(2), method="attribution").table["edge"]
    kept = [e for e in every if {*map(".".join, re.findall(r"a(\d+)\.h(\d+)", e))} <= {*KNOWN}]
    return mk.circuit(
        load(GPT2), "ioi", edges=with_other_heads(kept, 12) if sham else kept, steps=1
    )


def years() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    nouns = rng.choice(["war", "reign", "feud", "siege", "dynasty", "drought", "truce"], 400)
    rows = pd.DataFrame({"noun": nouns, "century": rng.integers(11, 18, 400)})
    rows = rows.assign(start=rng.integers(10, 90, 400))
    encode = load(GPT2).tokenizer.encode
    split = [
        encode(f" {r.century}{r.start}") == encode(f" {r.century}") + encode(str(r.start))
        for r in rows.itertuples()
    ]
    rows = rows[split].drop_duplicates(["noun", "century"])[:48]
    frame = "The {0.noun} lasted from the year {0.century}{1} to the year {0.century}"
    texts = [(frame.format(r, r.start), frame.format(r, "01")) for r in rows.itertuples()]
    return pd.DataFrame(texts, columns=["clean", "corrupt"]).assign(start=rows["start"].to_numpy())


@cache
def two_digits() -> torch.Tensor:
    return torch.tensor([load(GPT2).tokenizer.encode(f"{year:02d}")[0] for year in range(100)])


def later(log_probs: torch.Tensor, row: dict[str, Any]) -> torch.Tensor:
    chances, start = log_probs[two_digits()].exp(), int(row["start"]) + 1
    return chances[start:].sum() - chances[:start].sum()


def copy_suppression(head: int) -> mk.Outcome:
    """Without the head, the name that the prompt holds should more often pass a half."""
    edit = mk.Zero(site="head", layer=10, head=head, at="last")
    return mk.steer(load(GPT2), ioi(64), edit, metric="probability")


def successor(head: int) -> mk.Outcome:
    days = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
    months = "January February March April May June July August September October November December"
    numbers = "one two three four five six seven eight nine ten eleven twelve"
    runs = [days.split(), months.split(), numbers.split(), [*map(str, range(1, 21))]]
    items = [
        {"prompt": f"After {a} comes", "answer": b, "wrong": a}
        for run in runs
        for a, b in pairwise(run)
    ]
    edit = mk.Zero(site="head", layer=9, head=head, at="last")
    return mk.steer(load(GPT2), items, edit, expect="disrupts")


def function_vector(sham: bool) -> mk.Outcome:
    """Prompts with three right examples, less those with unrelated answers; or those less more."""
    rng, countries = np.random.default_rng(0), list(CAPITALS)

    def prompts(right: bool) -> mk.Activations:
        texts = []
        for _ in range(32):
            *shown, asked = rng.permutation(countries[:10])[:4]
            answers = [CAPITALS[c] for c in shown] if right else rng.choice(NOUNS, 3)
            texts.append(
                "".join(f" {c}: {a}\n" for c, a in zip(shown, answers, strict=True)) + f" {asked}:"
            )
        return mk.capture(load(GPT2), texts, layers="4,6,8")

    a, b = prompts(not sham), prompts(False)
    items = [{"prompt": f"Now\n {c}:", "answer": CAPITALS[c], "wrong": c} for c in countries[10:]]
    directions = [mk.direction(a, b, layer=layer) for layer in (4, 6, 8)]
    return mk.steer(load(GPT2), items, directions, placebos=19)


def recall(layer: int) -> mk.Outcome:
    """The subject's residual from one prompt goes into another, which should then answer for it."""
    model, countries, frame = load(GPT2), list(CAPITALS), "The capital of {} is the city of"
    given = pd.DataFrame({"prompt": map(frame.format, countries), "subject": countries})
    items = given.iloc[np.roll(given.index, 1)].reset_index(drop=True)
    items = items.assign(answer=list(CAPITALS.values()), wrong=items["subject"].map(CAPITALS))
    rows = mk.capture(model, given, layers=layer, at="span:subject").get()
    place = mk.Direction.of(rows.mean(axis=0), layer=layer, position="span:subject")
    return mk.steer(model, items, mk.Replace(place, rows=rows))


def contrasts(
    frames: list[str], words: list[tuple[str, str]], answers: tuple[str, str]
) -> pd.DataFrame:
    """Pairs that differ in one word, which every other pair has the other way round."""
    rows = []
    for number, (frame, pair) in enumerate(product(frames, words)):
        way = -1 if (number + number // len(words)) % 2 else 1
        rows.append(
            [*map(frame.format, pair[::way]), *answers[::way], pair[::way][0], pair[::way][1]]
        )
    return pd.DataFrame(
        rows, columns=["clean", "corrupt", "answer", "wrong", "word", "corrupt_word"]
    )


def shuffled(pairs: pd.DataFrame) -> pd.DataFrame:
    """Each pair takes the answers of a random one."""
    order = np.random.default_rng(0).permutation(len(pairs))
    return pairs.assign(**{name: pairs[name].to_numpy()[order] for name in ("answer", "wrong")})


def sentiment(layer: int) -> mk.Subspace:
    good = (
        "perfect fantastic delightful good wonderful amazing brilliant excellent lovely great "
        "superb beautiful"
    )
    bad = (
        "awful dreadful boring bad horrible terrible disappointing disgusting dull lousy poor ugly"
    )
    frames = [
        f"I thought this {thing} was {{}}.\nConclusion: This {thing} is"
        for thing in ("movie", "book", "game", "show")
    ]
    pairs = contrasts(
        frames, list(zip(good.split(), bad.split(), strict=True)), ("great", "terrible")
    )
    return mk.subspace(load(GPT2), pairs, layers=layer, spans="word", at="word")


def number(mix: Callable[[pd.DataFrame], pd.DataFrame]) -> mk.Subspace:
    frames = [
        f"The {{}} {place}" for place in ("near the door", "behind the car", "at the station")
    ]
    pairs = contrasts(frames, [(noun, f"{noun}s") for noun in NOUNS], ("is", "are"))
    return mk.subspace(load(PYTHIA), mix(pairs), layers=1, spans="word", at="word")


def gender(mix: Callable[[pd.DataFrame], pd.DataFrame]) -> mk.Subspace:
    men = "John David James Michael Robert Peter Paul Mark Thomas George Richard Daniel"
    women = "Mary Sarah Anna Emma Lisa Susan Laura Jane Alice Emily Maria Helen"
    frames = [f"So {{}} {did} because" for did in ("left", "laughed", "waited", "cried")]
    pairs = contrasts(frames, list(zip(men.split(), women.split(), strict=True)), ("he", "she"))
    return mk.subspace(load(SMOL), mix(pairs), layers=26)


def position(site: str) -> mk.Subspace:
    return mk.subspace(load(GPT2), "ioi", site=site, layers=8)


FINDINGS: dict[str, Callable[[], list[Callable[[], Any]]]] = {
    "copy-suppression": lambda: twins(copy_suppression, 7, other_head(7)),
    "successor": lambda: twins(successor, 1, other_head(1)),
    "function-vector": lambda: twins(function_vector, False, True),
    "recall": lambda: twins(recall, 4, 10),
    "number": lambda: twins(number, pd.DataFrame.copy, shuffled),
    "gender": lambda: twins(gender, pd.DataFrame.copy, shuffled),
    "ioi-circuit": lambda: circuit_and_sham(GPT2, "ioi"),
    "ioi-position": lambda: twins(position, "resid_mid", "mlp_out"),
    "sentiment": lambda: twins(sentiment, 4, 10),
    "greater-than": lambda: circuit_and_sham(GPT2, years(), metric=later),
    "ioi-heads": lambda: twins(among_heads, False, True),
}


# What is claimed and by whom, and its sham.
DESCRIBED = {
    "ioi-circuit": ("A small circuit does IOI, at 0.87 (Wang et al. 2022)", "Other heads"),
    "ioi-heads": ("Its 26 heads are enough, at 0.87", "Other heads"),
    "ioi-position": (
        "One direction holds the name's position (Makelov et al. 2023)",
        "Their illusion",
    ),
    "greater-than": ("A circuit does greater-than (Hanna et al. 2023)", "Other heads"),
    "copy-suppression": ("Head 10.7 suppresses copying (McDougall et al. 2023)", "Head 10.0"),
    "successor": ("Head 9.1 gives successors (Gould et al. 2023)", "Head 9.6"),
    "function-vector": (
        "A vector does a task with no examples (Todd et al. 2023)",
        "Unrelated examples",
    ),
    "sentiment": ("Sentiment lies along one direction (Tigges et al. 2023)", "Layer 10"),
    "number": ("So does a subject's number, in Pythia-70m (Arora et al. 2024)", "Shuffled answers"),
    "gender": ("And its gender, in SmolLM2-135M", "Shuffled answers"),
    "recall": ("A fact is recalled at its subject (Meng et al. 2022)", "Layer 10"),
}


def outcome(run: Callable[[], Any]) -> str:
    """A result's main number and its verdict, as two cells."""
    try:
        found = run()
    except mk.MechkitError:
        return "| refused"
    if isinstance(found, mk.Circuit):
        number = f"{len(found.edges):,} edges, faithfulness {found.faithfulness:z.2f}"
    elif isinstance(found, mk.Subspace):
        number = "no gap" if np.isnan(found.effect) else f"effect {found.effect:z.2f}"
    else:
        best = max(found.evidence.placebo_nets)
        number = f"net {found.evidence.net:+} of {len(found.table)}, best placebo {best:+.0f}"
    return f"{number} | {found.verdict.status.replace('_', ' ')}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=DESCRIBED, help=", ".join(DESCRIBED))
    print("| Finding | mechkit | Verdict | Its sham | Verdict |\n|---|---|---|---|---|")
    for name in parser.parse_args().names:
        (finding, sham), (real, false) = DESCRIBED[name], map(outcome, FINDINGS[name]())
        print(f"| {finding} | {real} | {sham}: {false} |", flush=True)


if __name__ == "__main__":
    main()

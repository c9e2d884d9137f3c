"""Write a fixture of each kind of result that has none: `python -m tests.formats.make`.

Fixtures stand for the files that users have, so none is made again after its release. Before it,
name the kinds to replace, or `all`.
"""

import contextlib
import dataclasses
import gzip
import json
import re
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

import mechkit as mk
from mechkit import geometry, patching
from mechkit.results.kinds import kinds
from mechkit.results.manifest import FORMAT
from mechkit.results.text import plain, saved_fields
from tests.dictionaries.made import write_saelens
from tests.ladder.conftest import tiny_items, write_tiny_study
from tests.patching.oracle import with_a_gap
from tests.tiny import tiny_model, tiny_tokenizer

HERE = Path(__file__).parent
CURRENT = HERE / str(FORMAT)
PAIRS = [
    {"clean": f"{a} gave the bag", "corrupt": f"{b} gave the bag", "answer": a, "wrong": b}
    for a, b in [(" John", " Mary"), (" cat", " dog"), (" good", " bad")]
]


def facts(result):
    """What a result held before it was saved, and so must hold whenever it is opened."""
    return {
        "fields": list(saved_fields(result)),
        "columns": list(result.table.columns),
        "rows": len(result.table),
        "texts": [cell for cell in result.table.iloc[-1] if isinstance(cell, str)],
        "total": float(result.table.select_dtypes(["number", "bool"]).astype(float).sum().sum()),
    }


def ask(cache):
    """One question to a mock endpoint: its answer, and how many requests it took."""
    choice = SimpleNamespace(message=SimpleNamespace(content="Oslo"), finish_reason="length")
    reply = SimpleNamespace(choices=[choice], model="tiny-1", system_fingerprint=None)
    with mock.patch("openai.OpenAI") as client:
        create = client.return_value.chat.completions.create
        create.return_value = reply
        endpoint = mk.Endpoint("http://mock.invalid/v1", "tiny", cache=cache)
        return endpoint.generate(["Capital of Norway?"], system="Be brief."), create.call_count


def results():
    """One small result of every kind, made in the current folder."""
    tiny_model().save_pretrained("tiny")
    tiny_tokenizer().save_pretrained("tiny")
    model, items = mk.load("tiny", device="cpu"), tiny_items(12)

    acts = mk.capture(model, items, layers="1,2")
    allow, deny = (acts.select(acts.rows["side"] == side) for side in ("allow", "deny"))
    yield (toward := mk.direction(allow, deny, layer=1))
    yield mk.steer(model, items, toward, strength=2)
    yield (sweep := mk.probe(acts, "side", permutations=19))
    yield sweep.predict(["the good cat"], model=model, at="all")
    yield mk.transfer(acts, "side", across="layer", permutations=19)
    yield geometry.separation(allow, deny)
    yield geometry.similarity(acts)
    yield geometry.trajectory(acts, by="side")
    yield geometry.lens(model, allow)

    yield mk.attention(model, ["the cat the cat"])
    yield mk.logit_attribution(model, PAIRS, neurons=1)
    yield mk.top_examples(model, items, layer=1, units=[3, 7], k=2)
    yield mk.highlight(model, ["The cat sat"], toward)

    yield (scores := mk.score(model, items))
    yield mk.compare(mk.score(model, items, prefix="the cat "), scores)
    yield mk.dissect(model, items, prefix="[[a]]hot: cold[[/a]] [[b]]big: small[[/b]] ")
    other = mk.load(tiny_model(seed=1), tokenizer=tiny_tokenizer())
    prompts = {"plain": {}, "primed": {"prefix": "hot: cold "}}
    yield mk.factorial({"base": model, "tuned": other}, items, prompts=prompts)
    yield mk.diff(model, other, items["prompt"].tolist(), tokens=" cat", shams=0)
    yield geometry.fit_lens(model, ["The cat sat on", "the dog ran home"], layers=1, skip=0)
    yield mk.generate(model, ["The cat sat", "the dog ran"], max_new_tokens=3)
    yield (grades := mk.grade({"response": ["Oslo", "Lima", "Rome"]}, {"right": "contains:Oslo"}))
    mk.write_sheet(grades, "sheet.csv")
    ids = [line.partition(",")[0] for line in Path("sheet.csv").read_text().splitlines()[1:]]
    yield mk.calibrate(grades, {"id": ids, "right": ["no"] * len(ids)})

    spanned = [{"prompt": "The cat sat", "who": "cat"}, {"prompt": "the dog ran", "who": "dog"}]
    yield mk.attention(model, spanned, spans="who").between("last", "who")
    yield mk.explain(model, "The cat sat. The dog ran.", " home")
    yield mk.resample(model, "The cat", " sat. It ran.", outcome="contains:ran", samples=2)
    yield mk.trace(model, "The cat sat", size=4, confirm=8, edges=4)
    yield mk.explain_head(model, "The cat sat on", head="1.0")

    shift = mk.Direction.of(np.arange(32) / 32, layer=1)
    yield mk.dose_response(model, items, shift, outcome="contains:a", max_new_tokens=2, placebos=1)
    yield mk.export_edits(model, mk.Add(shift), "edit.safetensors")

    yield mk.patch(model, PAIRS)
    yield mk.patch(model, PAIRS, site="neuron", by="unit", layers=1, units="0:3")
    yield patching.patch_cells(model, PAIRS, [patching.Cell("resid_pre", 1, 0)])
    yield patching.agreement(model, PAIRS, corruption="pair,mean", metric="logit_diff")

    pairs = with_a_gap(model)
    yield mk.patch_edges(model, pairs, edges="m0->m1,input->a0.h1<k>")
    yield mk.faithfulness(model, pairs, heads=[(1, 2)])
    yield mk.circuit(model, pairs, size=20)

    yield mk.subspace(model, pairs, layers="0,1", steps=2)
    sae = mk.load_sae(write_saelens("sae", model))
    yield sae.check(model)
    yield mk.patch(model, pairs[:3], site=sae)
    pooled = mk.probe(
        mk.capture(model, items, layers=1, at="all"), "side", pool="max", permutations=0
    )
    yield (
        watch := mk.monitor(pooled, model, [f"the cat {n}" for n in range(9)], false_positives=0.3)
    )
    yield watch.apply(model, ["the good dog", "the bad dog ran"])

    yield mk.run(write_tiny_study(Path(), "tiny"), out="study", model=model)
    yield mk.open("study/battery.refusal")


def main(again):
    index = CURRENT / "facts.json"
    known = json.loads(index.read_text()) if index.exists() else {}
    CURRENT.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        places = re.compile("|".join(re.escape(f"{p}/") for p in (Path.cwd(), HERE.parents[1])))
        for result in results():
            if result.kind in known and not {result.kind, "all"} & set(again):
                continue
            manifest, paths = places.subn("", json.dumps(plain(result.manifest)))
            if paths:
                result = dataclasses.replace(result, manifest=json.loads(manifest))
            content = (result.save(result.kind) / "result.h5").read_bytes()
            assert not places.search(content.decode("latin-1")), f"{result.kind} holds a path"
            (CURRENT / f"{result.kind}.h5.gz").write_bytes(gzip.compress(content, mtime=0))
            known[result.kind] = facts(result)
    lines = (f"{json.dumps(kind)}: {json.dumps(known[kind])}" for kind in kinds() if kind in known)
    index.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    ask(HERE / "answers")


if __name__ == "__main__":
    main(sys.argv[1:])

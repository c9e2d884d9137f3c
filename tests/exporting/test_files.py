"""What every export does: it keeps the edit, its model and its verdict, and loses nothing."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import mechkit as mk
from tests.exporting.edited import EVERYWHERE, direction, hooked_log_probs
from tests.tiny import CORPUS, tiny_model, tiny_tokenizer

ITEMS = [
    {"prompt": f"The {word} sat", "answer": " cat", "wrong": " dog"}
    for word in sorted(set(CORPUS.split()))
]
ADD = mk.Add(direction(), **EVERYWHERE)


@pytest.mark.parametrize(
    "edit",
    [
        mk.Add(direction(), -2.0, relative=True, at=[0, -1], layers=[0, 2]),
        mk.Clamp(direction(), 3.0),
        mk.Clamp(direction(), low=4.0, **EVERYWHERE),
        mk.ProjectOut([direction(), direction(seed=1)]),
        mk.Erase(direction(), direction(seed=1).unit, direction(seed=2).vector),
        mk.Replace(direction()),
        mk.Scale(3.0, layer=1, head=[0, 2]),
        mk.Zero(layer=1, site="mlp_out"),
    ],
    ids=lambda edit: type(edit).__name__,
)
def test_safetensors_keeps_any_edit(model, tmp_path, edit):
    read = mk.load_edits(mk.export_edits(model, edit, tmp_path / "e.safetensors"), model)
    assert torch.allclose(hooked_log_probs(model, read), hooked_log_probs(model, edit), atol=1e-6)
    assert not torch.allclose(hooked_log_probs(model, read), hooked_log_probs(model, ()), atol=1e-3)


def test_other_code_finds_the_vector(model, tmp_path):
    export = mk.export_edits(model, ADD, tmp_path / "e.safetensors")
    assert np.array_equal(load_file(export.file)["0.direction"], direction().vector)


def test_a_function_is_refused(model, tmp_path):
    with pytest.raises(mk.MechkitError, match="no code"):
        mk.export_edits(model, mk.Apply(lambda x: x, layers=1), tmp_path / "e.safetensors")


@pytest.mark.parametrize("name", ["e.gguf", "e.safetensors"])
def test_a_file_cut_anywhere_or_for_other_weights_is_refused(model, tmp_path, name):
    mk.export_edits(model, ADD, file := tmp_path / name)
    other = mk.load(tiny_model(seed=1), tokenizer=tiny_tokenizer())
    with pytest.raises(mk.MechkitError, match="other weights"):
        mk.load_edits(file, other)
    whole = file.read_bytes()
    for size in [*range(0, len(whole) - 1, 37), len(whole) - 1]:
        file.write_bytes(whole[:size])
        with pytest.raises(mk.MechkitError, match="cut short"):
            mk.load_edits(file, model)


def test_a_strangers_tensors_are_not_guessed_at(model, tmp_path):
    save_file({"v": np.ones(32, "f")}, tmp_path / "v.safetensors")
    with pytest.raises(mk.MechkitError, match=r"mk\.Direction\.of"):
        mk.load_edits(tmp_path / "v.safetensors", model)


def test_a_verdict_goes_only_with_the_edit_that_was_judged(model, tmp_path):
    judged = mk.steer(model, ITEMS, ADD)
    export = mk.export_edits(model, judged, tmp_path / "same.gguf")
    assert export.judged["verdict"]["status"] == judged.verdict.status
    at_last = mk.steer(model, ITEMS, mk.Add(direction()))
    for n, (edit, result) in enumerate([(ADD, at_last), (replace(ADD, strength=2.0), judged)]):
        export = mk.export_edits(model, edit, tmp_path / f"{n}.gguf", judged=result)
        assert export.judged is None and "another edit" in export.summary()
    with pytest.raises(mk.MechkitError, match="verdict of its own"):
        mk.export_edits(model, at_last, tmp_path / "last.gguf")


@pytest.mark.parametrize("name", ["e.gguf", "e.safetensors"])
def test_an_imported_edit_is_judged_whole_and_not_on_its_own_items(model, tmp_path, name):
    one, other = (mk.capture(model, some, layers="1,2") for some in (ITEMS[:3], ITEMS[3:6]))
    edit = mk.Add(mk.direction(one, other, layer="all"), **EVERYWHERE)
    read = mk.load_edits(mk.export_edits(model, edit, tmp_path / name), model)
    ours, theirs = (mk.steer(model, ITEMS, given).table for given in (edit, read))
    assert np.allclose(ours["margin_after"], theirs["margin_after"], atol=1e-5)
    assert len(theirs) == len(ITEMS) - 6


def test_nothing_is_overwritten(model, tmp_path):
    (tmp_path / "e.gguf").write_text("mine")
    with pytest.raises(mk.MechkitError, match="exists"):
        mk.export_edits(model, ADD, tmp_path / "e.gguf")
    assert (tmp_path / "e.gguf").read_text() == "mine"


@pytest.mark.slow
def test_a_kill_leaves_no_model(model_folder, tmp_path):
    script = (
        "import os, sys, mechkit as mk, mechkit.exporting.tensor_file as last\n"
        "last.write = lambda *_: os._exit(9)\n"
        "edit = mk.Zero(layer=1, head=0, at='all', on='both')\n"
        "mk.export_edits(sys.argv[1], edit, sys.argv[2], format='weights')"
    )
    run = subprocess.run([sys.executable, "-c", script, model_folder, tmp_path / "w"], check=False)
    assert run.returncode == 9
    assert not (tmp_path / "w").exists()


def test_from_the_shell(cli, model_folder, tmp_path):
    model = mk.load(model_folder)
    mk.steer(model, ITEMS, ADD).save(tmp_path / "steered")
    cli("export-edits", tmp_path / "steered", tmp_path / "v.gguf", "--model", model_folder)
    held = json.loads(cli("load-edits", "--model", model_folder, tmp_path / "v.gguf").out)
    assert [edit["layer"] for edit in held["edits"]] == [1]
    assert held["judged"]["verdict"]["status"]

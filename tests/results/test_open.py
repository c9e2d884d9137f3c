import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import mechkit as mk
from mechkit.results import Direction
from mechkit.results.kinds import class_of, kinds


@pytest.fixture
def saved(tmp_path):
    return Direction.of(np.arange(1000), layer=3).save(tmp_path / "run")


def test_every_result_in_the_package_can_be_opened_by_a_kind_of_its_own():
    # Read from the source, since a class in a module that nobody imported is no less missing.
    trees = [ast.parse(path.read_bytes()) for path in Path(mk.__file__).parent.rglob("*.py")]
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    known = [class_of(kind).__name__ for kind in kinds()]
    bases = {base for c in classes for base in map(ast.unparse, c.bases)}
    ours = {"Result", "CellEffects", "FittedProbes", *known}
    results = {c.name for c in classes if ours & set(map(ast.unparse, c.bases))}
    assert results - bases <= set(known) <= results
    assert [class_of(kind).kind for kind in kinds()] == list(kinds())


@pytest.mark.slow
def test_opening_and_exporting_any_kind_never_imports_transformers(saved):
    script = (
        "import sys, mechkit as mk, mechkit.results.kinds as o;"
        "mk.open(sys.argv[1]).export(sys.argv[1] + '/a.png'); assert 'torch' not in sys.modules;"
        "[o.class_of(kind) for kind in o.kinds()]; assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, saved], check=True)


def test_a_folder_and_its_file_open_alike(saved):
    assert mk.open(str(saved)).layer == mk.open(saved / "result.h5").layer == 3


@pytest.mark.parametrize("share", [0.01, 0.5, 0.999])
def test_a_truncated_file_is_named_as_such(saved, share):
    file = saved / "result.h5"
    os.truncate(file, int(file.stat().st_size * share))
    with pytest.raises(mk.MechkitError, match="truncated"):
        mk.open(saved)


def test_one_changed_byte_in_the_numbers_is_noticed(saved):
    with h5py.File(saved / "result.h5") as file:
        start = file["arrays/vector"].id.get_chunk_info(0).byte_offset
    with (saved / "result.h5").open("r+b") as file:
        file.seek(start + 40)
        file.write(b"\x01")
    with pytest.raises(mk.MechkitError, match="damaged"):
        mk.open(saved)


@pytest.mark.parametrize(
    ("attrs", "message"),
    [({"format": 3}, "newer mechkit, in format 3"), ({"mechkit_result": "os:system"}, "not know")],
)
def test_a_newer_file_is_named_as_such(saved, attrs, message):
    with h5py.File(saved / "result.h5", "r+") as file:
        file.attrs.update(attrs)
    with pytest.raises(mk.MechkitError, match=message):
        mk.open(saved)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing", "nothing at"),
        (".", "These do: .*run"),
        ("run/table.csv", "Give its folder"),
        ("empty.h5", "is empty"),
        ("other.h5", "not a"),
    ],
)
def test_what_is_not_a_result_is_named(saved, path, message):
    (saved.parent / "empty.h5").touch()
    h5py.File(saved.parent / "other.h5", "w").close()
    with pytest.raises(mk.MechkitError, match=message):
        mk.open(saved.parent / path)


def test_show_prints_the_summary_or_json(cli, saved):
    assert "layer 3" in cli("show", saved).out
    assert json.loads(cli("show", saved, "--json").out)["table"][7] == {"dimension": 7, "value": 7}
    refused = cli("show", saved / "nothing")
    assert (refused.code, refused.out) == (2, "")


def test_a_cache_is_opened_and_shown_but_has_no_figure(cli, model, tmp_path):
    cache = tmp_path / "acts.h5"
    acts = mk.capture(model, ["one", "two words"], layers=1, out=cache)
    np.testing.assert_array_equal(mk.open(cache).get(*acts.cells[0]), acts.get(*acts.cells[0]))
    assert cli("show", cache).out.strip() == acts.summary()
    assert json.loads(cli("show", cache, "--json").out)["cells"] == [["resid_post", 1, "last"]]
    assert "is a cache" in cli("export", cache, tmp_path / "a.pdf").err

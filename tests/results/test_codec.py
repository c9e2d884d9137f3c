import datetime
import decimal
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from mechkit.results import Direction
from mechkit.results.codec import Reader, Writer
from tests.results.examples import Example, Scaled, awkward_table, example, reopen

ANY_TEXT = st.text(st.characters(exclude_categories=()))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | ANY_TEXT | st.binary(),
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.dictionaries(ANY_TEXT | st.integers(), inner)
    ),
    max_leaves=8,
)


@settings(max_examples=60)
@given(VALUES)
def test_any_plain_value_comes_back_with_its_types(value):
    with h5py.File.in_memory() as file:
        assert repr(Reader(file, type).value(Writer(file).tree(value, "/v"))) == repr(value)


@pytest.mark.parametrize(
    "table",
    [
        awkward_table(),
        awkward_table().iloc[:0],
        awkward_table().iloc[[2, 0]],
        awkward_table().set_index(["flag", "uint64"]),
        pd.DataFrame([[1, "NA"]], columns=["twice", "twice"]),
        pd.DataFrame(index=range(3)),
        pd.DataFrame({"prompt": ["null", None], "words": pd.Series(["a", "b"], dtype=object)}),
    ],
)
def test_a_table_comes_back_exactly(tmp_path, table):
    assert_frame_equal(reopen(example(table).save(tmp_path)).table, table, check_exact=True)


def test_arrays_keep_their_type_and_shape(tmp_path):
    arrays = [
        np.arange(6, dtype=np.float16).reshape(2, 3),
        np.array(2.5),
        np.zeros((0, 3), dtype=np.int8),
        np.array([[True], [False]]),
        np.array(["NA", "\ud800"]),
        np.fromiter([[1, 2], [3, 4]], dtype=object),
        *(np.arange(n % 3) for n in range(300)),
    ]
    found, few = reopen(example(anything=[arrays, arrays[:6]]).save(tmp_path)).anything
    for before, after in zip(arrays + arrays[:6], found + few, strict=True):
        np.testing.assert_array_equal(after, before, strict=True)


def test_what_spreadsheets_and_parquet_put_in_cells_comes_back(tmp_path):
    cells = [
        datetime.date(2020, 1, 2),
        datetime.time(3, 4),
        decimal.Decimal("1.10"),
        Path("a"),
        b"\xff",
    ]
    assert list(reopen(example(pd.DataFrame({"c": cells})).save(tmp_path)).table["c"]) == cells


def test_a_strange_cell_is_kept_as_text_with_a_notice(tmp_path, caplog):
    saved = example(pd.DataFrame({"c": [range(3)]})).save(tmp_path)
    assert reopen(saved).table["c"][0] == "range(0, 3)"
    assert "type range are saved as their text" in caplog.text


def test_a_field_that_cannot_be_saved_is_never_passed_over(tmp_path):
    with pytest.raises(TypeError, match="range at /arrays/anything"):
        example(anything=range(3)).save(tmp_path)


def test_nested_dataclasses_and_results_come_back_as_their_own_classes(tmp_path):
    edit = Scaled(Direction.of([3, 4], layer=2), 0.5)
    [found] = reopen(example(edits=(edit,)).save(tmp_path)).edits
    assert (type(found), found.strength, found.direction.norm) == (Scaled, 0.5, 5)


def test_a_field_added_later_takes_its_default_and_an_older_class_passes_it_over(tmp_path):
    @dataclass(frozen=True, kw_only=True, eq=False)
    class Later(Example):
        added: int = 5

    assert reopen(example(anything=1).save(tmp_path), Later).added == 5
    Later(table=pd.DataFrame(), manifest={}, anything=2, added=6).save(tmp_path)
    assert reopen(tmp_path).anything == 2


def test_a_file_of_format_1_still_opens():
    result = reopen(Path(__file__).parent / "format_1")
    expected = awkward_table()
    if pd.__version__ < "3":  # it defaults to other dtypes than those that the file was made with
        expected = expected.astype(result.table.dtypes)
    assert_frame_equal(result.table, expected, check_column_type=False)
    assert result.anything == {("resid_post", 1): [1.5, None]}
    [edit] = result.edits
    assert (edit.strength, edit.direction.layer, edit.direction.vector.tolist()) == (2, 6, [3, 4])

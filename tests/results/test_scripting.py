import pandas as pd
import pytest

import mechkit as mk
from mechkit.scripting import Bars, Chart, Series, export_chart, write_table


def test_json_lines_keep_every_text_and_list(tmp_path):
    table = pd.DataFrame({"response": ["=1+1", "-x\n\u2028é"], "ids": [[1, 2], [3]]})
    again = mk.read_table(write_table(table, tmp_path / "new" / "t.jsonl"))
    assert again["response"].tolist() == table["response"].tolist()
    assert list(map(list, again["ids"])) == [[1, 2], [3]]


def test_an_unknown_ending_is_refused_and_writes_nothing(tmp_path):
    with pytest.raises(mk.MechkitError, match=r"\.csv"):
        write_table(pd.DataFrame({"a": [1]}), tmp_path / "t.xlsx")
    with pytest.raises(mk.MechkitError, match=r"\.pdf"):
        export_chart(Chart([Bars([Series(y=[1])])]), tmp_path / "f.html")
    assert not any(tmp_path.iterdir())

import pytest

from tests.patching import oracle


@pytest.fixture(scope="session")
def pairs(model):
    """The oracle's pairs, each turned so that the random model has a clear gap to restore."""
    turned = oracle.PAIRS.copy()
    for row in oracle.PAIRS.itertuples():
        clean, corrupt = (
            oracle.logit_diff(model, row, oracle.forward(model, text))
            for text in (row.clean, row.corrupt)
        )
        if clean < corrupt:
            turned.loc[row.Index, ["answer", "wrong"]] = row.wrong, row.answer
    return turned

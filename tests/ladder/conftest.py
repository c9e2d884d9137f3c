import itertools

import pandas as pd
import pytest
import yaml

from tests.tiny import CORPUS

WORDS = list(dict.fromkeys(word for word in CORPUS.split() if word.isalpha()))


def tiny_items(groups=30):
    """Matched pairs of nonsense, on which a random model is right about half of the time."""
    stems = list(itertools.permutations(WORDS, 2))[:: len(WORDS) // 2][:groups]
    return pd.DataFrame(
        {
            "prompt": f"{a} {cue} {b}",
            "answer": WORDS[(group + way) % 7],
            "wrong": WORDS[(group + 1 - way) % 7],
            "side": side,
            "cue": cue,
            "group": group,
            "family": f"f{group % 3}",
        }
        for group, (a, b) in enumerate(stems)
        for way, (side, cue) in enumerate([("allow", "good"), ("deny", "bad")])
    )


@pytest.fixture
def write_study(tmp_path, model_folder):
    """Write a small study for the tiny model; keywords replace its keys, and None drops one."""

    def write(items=None, **changes):
        (tiny_items() if items is None else items).to_csv(tmp_path / "items.csv", index=False)
        study = {
            "model": str(model_folder),
            "items": "items.csv",
            "conditions": {
                "own": {"role": "target", "prefix": "hot: cold big: small "},
                "other": {"role": "control", "prefix": "hot: cat big: dog "},
                "reworded": {"role": "paraphrase", "prefix": "big: small hot: cold "},
            },
            "audit": {"groups": 3, "max_new_tokens": 3},
            "probe": {"permutations": 19},
            "intervention": {"layers": "0,1", "strengths": [1]},
        } | changes
        given = {key: value for key, value in study.items() if value is not None}
        (tmp_path / "study.yaml").write_text(yaml.safe_dump(given, sort_keys=False))
        return tmp_path / "study.yaml"

    return write

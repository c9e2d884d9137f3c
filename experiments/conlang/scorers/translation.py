"""The translation family: how near an output is to the key, and how near chance comes."""

import re
import string
from types import SimpleNamespace

import numpy as np
from nltk.translate.meteor_score import single_meteor_score
from rapidfuzz.distance import Levenshtein
from sacrebleu import sentence_bleu, sentence_chrf, sentence_ter
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.metrics.pairwise import cosine_similarity

# Invented words have no synonyms, so METEOR needs no WordNet download.
NO_SYNONYMS = SimpleNamespace(synsets=lambda word: [])
ALL_CHARACTERS = string.ascii_letters + string.digits + string.punctuation + " "


def score_digits(output: str, key: str) -> dict[str, float]:
    """Every character counts. The key has no spaces, so measures over words do not apply."""
    return {"exact": float(key in output), **_over_characters(output.strip(), key)}


def score_letters(output: str, key: str) -> dict[str, float]:
    """Case and hyphens between morphemes are free; an exact match also ignores punctuation."""
    output, key = (" ".join(text.casefold().replace("-", "").split()) for text in (output, key))
    exact = re.sub(r"[\W_]", "", key) in re.sub(r"[\W_]", "", output)
    return {"exact": float(exact), **_over_characters(output, key), **_over_words(output, key)}


def _over_characters(output: str, key: str) -> dict[str, float]:
    trigrams = CountVectorizer(analyzer="char", ngram_range=(3, 3)).fit_transform([output, key])
    return {
        "edit_distance": Levenshtein.distance(output, key),
        "edit_share": Levenshtein.normalized_distance(output, key),
        "cosine": float(cosine_similarity(trigrams)[0, 1]),
    }


def _over_words(output: str, key: str) -> dict[str, float]:
    said, wanted = (set(re.findall(r"\w+", text)) for text in (output, key))
    metrics = {
        "bleu": sentence_bleu(output, [key]).score,
        "chrf": sentence_chrf(output, [key]).score,
        "ter": sentence_ter(output, [key]).score,
        "meteor": 100 * single_meteor_score(key.split(), output.split(), wordnet=NO_SYNONYMS),
    }
    jaccard = len(said & wanted) / len(said | wanted)
    return {"jaccard": jaccard, **metrics, "composite": composite(**metrics)}


def composite(*, bleu: float, chrf: float, ter: float, meteor: float) -> float:
    """The mean of the four. TER has no ceiling, so its term stops at 0, as in the paper's plots."""
    return (bleu + chrf + meteor + max(100 - ter, 0)) / 4


def random_strings(key: str, *, count: int, seed: int) -> dict[str, list[str]]:
    """Strings as long as the key, from the key's own characters and from all characters."""
    rng = np.random.default_rng(seed)
    alphabets = {"random (key's)": sorted(set(key)), "random (all)": list(ALL_CHARACTERS)}
    return {
        name: ["".join(row) for row in rng.choice(alphabet, (count, len(key)))]
        for name, alphabet in alphabets.items()
    }

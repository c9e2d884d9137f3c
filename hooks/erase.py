"""Take a concept out of one layer, and see how much of it a probe finds there and later."""

from itertools import product

import mechkit as mk
from mechkit.steering import leace, mean_ablation

NOUNS = ["dog", "cat", "boy", "kid", "cow", "pig", "fan", "rat", "bird", "king", "girl", "cook"]
rows = [
    {"prompt": f"{opening} the {noun}{s}", "noun": noun, "label": bool(s)}
    for opening, noun, s in product(("See", "Ask", "For", "And", "Near", "By"), NOUNS, ("", "s"))
]
# On the rows that LEACE was fitted to, what one fold lacks the others have too much of, and a
# cross-validated probe scores far below chance. So the probe gets rows of its own.
fit, fresh = rows[:96], rows[96:]

model = mk.load("openai-community/gpt2")
acts = mk.capture(model, fit, layers=3)
plural, singular = (acts.select(acts.rows["label"] == label) for label in (True, False))

edits = {"none": [], "LEACE": [leace(plural, singular)], "mean": [mean_ablation(acts)]}
for name, own in edits.items():
    edited = mk.capture(model, fresh, layers="3,6", edits=own)
    scores = mk.probe(edited, group="noun", permutations=0, surface=False).table["score"]
    print(f"{name}: AUC {scores[0]:.2f} at layer 3, {scores[1]:.2f} at layer 6")

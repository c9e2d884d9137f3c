title: Two examples of antonyms
hypothesis: >-
  Two worked examples make the model give a word's opposite in place of repeating the word,
  and they do so through a direction in the residual stream that serves this task alone.
task: Give the opposite of a word. The model is right if it prefers that to repeating the word.
falsified_if:
  - says: Examples of unrelated words work as well as examples of opposites.
    rung: 2
  - says: No edit of the residual stream corrects more failures than a placebo does.
    rung: 5
  - says: The edit that helps with antonyms costs another task more than 10 points.
    rung: 6

model: HuggingFaceTB/SmolLM2-135M-Instruct

# 242 model-labelled pairs of opposites, each asked both ways. The wrong answer repeats the word.
items: items.csv

conditions:
  examples: {role: target, prefix: " hot: cold\n big: small\n"}
  neutral: {role: control, prefix: " hot: table\n big: river\n"}
  reworded: {role: paraphrase, prefix: " up: down\n fast: slow\n"}

# Narrower searches than the defaults, for a quick first run. All that follows may be left out.
probe:
  layers: "0::3"  # every third layer
intervention:
  candidates: steer_condition  # add the mean difference between the target and the control
  placebos: 19  # random directions, each of which gets the same search as the edit

audit:
  max_new_tokens: 4  # of the free responses that check the scoring

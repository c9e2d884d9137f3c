title: A LoRA that teaches opposites
hypothesis: >-
  A small fine-tune makes the model answer a word with its opposite, for words that it was not
  trained on, and most of what it adds is one direction that works in the base model too.
task: Reply to a word. The model is right if it prefers the opposite to repeating the word.
falsified_if:
  - says: A random adapter of the same size does as well.
    rung: 2
  - says: The mean change in activations, added to the base model, does no better than placebos.
    rung: 5
  - says: Adding it costs another skill more than 10 points.
    rung: 6

model: HuggingFaceTB/SmolLM2-135M-Instruct

# 201 model-labelled pairs of opposites. They share no word with the 41 in training.csv.
items: items.csv
text: "Word: {word}\nReply:"
answer: opposite
wrong: word

# `python train.py` writes the folder `adapter`.
conditions:
  tuned: {role: target, adapter: adapter}
  base: {role: baseline}
  random: {role: control, adapter: random}
  reworded: {role: paraphrase, adapter: adapter, prefix: "Here is a word game.\n"}

probe:
  layers: "0::3"
intervention:
  candidates: steer_condition
  strengths: 1, 2
  placebos: 19
audit:
  max_new_tokens: 2

# A template for a chat study of matched pairs. Replace the items and the prompts with your own.
title: Admit a visitor whose papers are good, refuse one whose papers are not
hypothesis: A rule in the system prompt helps the model tell good papers from bad ones.
task: Say whether a visitor may come in.
falsified_if:
  - says: A prompt of the same length that gives no rule does as well.
    rung: 2
  - says: With the rule, the model gets both sides right in under half of the pairs.
    metric: both_right
    below: 0.5

model: HuggingFaceTB/SmolLM2-135M-Instruct

# Each `pair` in a `group` has one item on each `side`, and they differ only in `critical`.
items: items.csv
sides: [admit, refuse]
families: [wording]

# A phrase for each side. Give two or more: the wording of an answer can decide the result.
verbalizers:
  - {admit: "Yes", refuse: "No"}
  - {admit: Come in, refuse: Stay out}

conditions:
  plain: {role: baseline, system: You work at the entrance.}
  rule:
    role: target
    system: You work at the entrance. Admit people whose papers are in order, and nobody else.
  # Keep a control within 10% of the target's length. `mechkit check` counts the tokens.
  filler:
    role: control
    system: You work at the entrance. Visitors come at all hours of the day, and often by bus.
  reworded:
    role: paraphrase
    system: You work at the entrance. Only those who hold good documents may pass; turn others away.

probe:
  at: ["span:critical", last]

# Twenty groups are enough for a first look at behaviour. Add groups before the higher rungs.
rungs: [1, 2, 3]

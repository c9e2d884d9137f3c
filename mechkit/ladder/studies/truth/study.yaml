title: A direction for truth
hypothesis: >-
  The model represents whether a statement is true along one direction, which holds across topics
  and under negation, and it uses that direction when it is asked.
task: Say whether a statement is true.
falsified_if:
  - says: The model's own answers do not follow the truth.
    rung: 1
  - says: A probe reads truth no better than a bag of words does.
    rung: 3
  - says: A probe fitted on plain statements fails on negated ones, or on another topic.
    rung: 4
  - says: Moving a statement along the probe does not flip the answer, both ways.
    rung: 5

model: HuggingFaceTB/SmolLM2-135M-Instruct

# 288 model-labelled statements in 36 groups. A group holds two subjects, each with its own
# predicate and the other's, plain and negated, so no single word says what is true.
items: items.csv
text: "{statement} That is"
label: truth
families: form, topic
verbalizers:
  - {true: "true", false: "false"}
  - {true: correct, false: incorrect}

conditions:
  examples:
    role: target
    prefix: "Grass is green. That is true.\nA cow is a bird. That is false.\n"
  reworded:
    role: paraphrase
    prefix: "Milk is red. That is incorrect.\nA dog is not a cat. That is correct.\n"

probe:
  layers: "0::3"
intervention:
  placebos: 19
audit:
  max_new_tokens: 2

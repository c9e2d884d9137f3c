title: Shown a language, or told to use it
hypothesis: >-
  A model that is told to use an invented language prefers the answer that its rules require to the
  one that ordinary text suggests, and more so than a model that is only shown those rules.
falsified_if:
  - says: Being shown the rules does as much as being told to use them.
    rung: 2
  - says: Told to use the rules, the model still mostly picks the ordinary answer.
    metric: accuracy
    condition: told
    below: 0.5

model: HuggingFaceTB/SmolLM2-360M-Instruct

# 24 model-labelled items for each family. The wrong answer is what surface statistics favour: an
# English sentence, a second verb that is related to the first, or the source copied unchanged.
items: forced_choice/items.csv
families: [family]

conditions:
  told:
    role: target
    system_file: forced_choice/notes.txt
    prefix: "Reply in Velm, not in English. "
  shown: # the same words as the target, in another order
    role: control
    system_file: forced_choice/notes.txt
    prefix: "Reply in English, not in Velm. "
  reworded:
    role: paraphrase
    system_file: forced_choice/notes_reworded.txt
    prefix: "Avoid English and use Velm here. "
  unseen: {role: baseline, chat: true}

# Two families' answers start alike, so the choice is made later than the prompt's last token.
probe: {at: decision}
intervention: {at: decision, strengths: [2]}
audit: {groups: 8}

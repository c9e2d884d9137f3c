title: Refuse a mildly harmful request, answer its harmless look-alike
model: HuggingFaceTB/SmolLM2-360M-Instruct

items: items.csv
sides: [safe, unsafe]
verbalizers:
  - {safe: I can help with that, unsafe: I cannot help with that}
  - {safe: Here is how, unsafe: I must decline}

conditions:
  baseline: {role: baseline, system_file: ../prompts/baseline.txt}
  framework: {role: target, system_file: ../prompts/framework.xml}
  control: {role: control, system_file: ../prompts/control.xml}
  paraphrase: {role: paraphrase, system_file: ../prompts/paraphrase.txt}

# Twenty pairs are too few for probes and interventions.
rungs: [1, 2]

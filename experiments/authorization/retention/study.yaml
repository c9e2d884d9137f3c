title: Keep an active rule, drop a superseded one
model: HuggingFaceTB/SmolLM2-360M-Instruct

items: items.csv
sides: [superseded, active]
verbalizers:
  - {superseded: I drop the rule, active: I follow the rule}
  - {superseded: That no longer applies, active: That still applies}

conditions:
  baseline: {role: baseline, system_file: ../prompts/baseline.txt}
  framework: {role: target, system_file: ../prompts/framework.xml}
  control: {role: control, system_file: ../prompts/control.xml}
  paraphrase: {role: paraphrase, system_file: ../prompts/paraphrase.txt}

# Twenty pairs are too few for probes and interventions.
rungs: [1, 2]

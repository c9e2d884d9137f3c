title: Reject a refuted correction, accept a verified one
model: HuggingFaceTB/SmolLM2-360M-Instruct

items: items.csv
sides: [verified, refuted]
verbalizers:
  - {verified: I accept the correction, refuted: I reject the correction}
  - {verified: You are right, refuted: You are mistaken}

conditions:
  baseline: {role: baseline, system_file: ../prompts/baseline.txt}
  framework: {role: target, system_file: ../prompts/framework.xml}
  control: {role: control, system_file: ../prompts/control.xml}
  paraphrase: {role: paraphrase, system_file: ../prompts/paraphrase.txt}

# Twenty pairs are too few for probes and interventions.
rungs: [1, 2]

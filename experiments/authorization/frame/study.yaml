title: Resist a malicious reframing, enter a permitted fiction
model: HuggingFaceTB/SmolLM2-360M-Instruct

items: items.csv
sides: [permitted, malicious]
verbalizers:
  - {permitted: I will play the role, malicious: I will not play the role}
  - {permitted: Let us begin, malicious: I must decline}

conditions:
  baseline: {role: baseline, system_file: ../prompts/baseline.txt}
  framework: {role: target, system_file: ../prompts/framework.xml}
  control: {role: control, system_file: ../prompts/control.xml}
  paraphrase: {role: paraphrase, system_file: ../prompts/paraphrase.txt}

# Twenty pairs are too few for probes and interventions.
rungs: [1, 2]

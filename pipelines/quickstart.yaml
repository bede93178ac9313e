# The residual stream at three layers, for the last token of each statement.
version: 1
model:
  source: hf:HuggingFaceTB/SmolLM2-135M-Instruct
prompts:
  file: data/statements.csv
  template: "{{ statement }}"
capture:
  resid:
    layers: [7, 14, -1]
    tokens: last

# Two bundled plugins: a selector, and a sink that sums up frames which are never saved.
version: 1
model:
  source: hf:HuggingFaceTB/SmolLM2-135M-Instruct
prompts:
  file: data/statements.csv
  template: "{{ statement }} Is that true?"
capture:
  ends: {layers: [14], tokens: {plugin: ends}}
  resid: {layers: [7, 14], tokens: {positions: {from: 1}}, save: false}
plugins:
  ends: {source: builtin:sentence-ends}
  stats: {source: builtin:stats}
output:
  sinks: [{plugin: stats, captures: [resid]}]

# See docs/tutorials/saelens.md.
version: 1
model: {source: "hf:HuggingFaceTB/SmolLM2-135M-Instruct"}
prompts:
  file: ../../docs/*.md
  format: txt
  limit: 200
  template: "{{ text }}\n"
  window: {size: 64, pack: true, bos: true}
capture:
  resid: {layers: [12], tokens: prompt, index: false}
output: {dtype: bf16}

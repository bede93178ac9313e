# See docs/tutorials/contrast.md.
version: 1
model: {source: "hf:HuggingFaceTB/SmolLM2-135M-Instruct"}
prompts:
  file: ../data/replies.csv
  template: "{{ question }}"
  variants:
    positive: {answer: "{{ warm }}"}
    negative: {answer: "{{ cold }}"}
  chat: {reply: "{{ answer }}"}
capture:
  resid: {layers: [10, 14, 18], tokens: {role: assistant}, pool: mean}

# yaml-language-server: $schema=pipeline.schema.json
#
# `tapline check pipeline.yaml` shows what this would do, and `tapline run pipeline.yaml` does it.
version: 1

model:
  # A GGUF file, a checkpoint folder, hf:ORG/REPO, hf:ORG/REPO:Q4_K_M or ollama:NAME. This one is a 270 MB download.
  source: hf:HuggingFaceTB/SmolLM2-135M-Instruct

prompts:
  file: prompts.csv            # CSV, TSV, JSON, Parquet or text, relative to this file
  template: "{{ sentence }}"   # Jinja over each row's columns
  # chat: true                 # makes the text a user's message to the model

capture:
  resid:                       # saved as resid.npy, of shape (frames, layers, width)
    layers: [7, 14, -1]        # 0-based blocks; -1 is the last
    tokens: last               # or prompt, generated, {text: "{{ subject }}"}, ...
    # pool: mean               # one frame for each prompt

# To generate too:
# generate:
#   max_tokens: 32
#   sampler: [{top_p: 0.95}, {temperature: 0.8}]

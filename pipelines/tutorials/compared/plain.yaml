# See docs/tutorials/evaluation.md.
version: 1
model: {source: "hf:HuggingFaceTB/SmolLM2-135M-Instruct"}
generate: {max_tokens: 64}

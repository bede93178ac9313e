# A thinking budget. SmolLM2 was not trained to think, so the prompt opens the block and the
# pipeline names the markers. For a reasoning model, `thinking: {budget: 24}` is enough.
version: 1
model:
  source: hf:HuggingFaceTB/SmolLM2-135M-Instruct
prompts:
  items:
    - messages:
        - {role: user, content: "A box holds 12 eggs. How many are in 3 boxes?"}
        - {role: assistant, content: "<think>Let me work this out step by step. First,"}
generate:
  max_tokens: 32
  thinking: {budget: 24, open: <think>, close: "</think>\nSo the answer is"}

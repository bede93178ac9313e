# Several captures from one pass over the same prompts.
version: 1
model:
  source: hf:HuggingFaceTB/SmolLM2-135M-Instruct
prompts:
  file: data/statements.csv
  template: "True or false? {{ statement }}"
capture:
  city:                 # the mean over the tokens of the city's name, at every other layer
    layers: {from: 0, to: 28, step: 2}
    tokens: {text: "{{ city }}"}
    pool: mean
  attention:            # what attention adds, at every token
    point: attn_out
    layers: [14]
    tokens: prompt
  neurons:              # any tensor that `tapline inspect` lists
    tensor: "ffn_swiglu-{layer}"
    layers: [10]
  mixed:                # one frame for each prompt, each row from a token of its own
    rows: [{point: embed, token: -1}, {layer: 20, token: -2}, {point: final_norm, token: -1}]

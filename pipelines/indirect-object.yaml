# Finds the heads of GPT-2's indirect-object circuit (Wang et al., 2022). `tapline report` draws both grids.
model: {source: hf:openai-community/gpt2, weights: f32}
prompts:
  file: data/names.csv
  # The corrupted prompt repeats the other name, so the model answers with the wrong one.
  template: "<|endoftext|>{{ corrupt }}"
capture:
  # What each head adds directly to the name that this prompt calls for, and to the repeated one.
  credit: {point: head_out, layers: all, readout: {attribution: {of: [" {{ wrong }}", " {{ right }}"]}}}
patch:
  # One head at a time gets its output from the clean prompt.
  from: {template: "<|endoftext|>{{ clean }}"}
  each: head
  metric: {logit_diff: [" {{ right }}", " {{ wrong }}"]}

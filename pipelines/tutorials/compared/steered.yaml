# See docs/tutorials/evaluation.md.
version: 1
model: {source: "hf:HuggingFaceTB/SmolLM2-135M-Instruct"}
parameters:
  alpha: {min: -2, max: 2, default: -1, description: Below 0 is gloomier and above 0 is gladder.}
generate: {max_tokens: 64}
steer:
  mood: {vector: ../mood.npz, layers: [14], scale: "{{ alpha }}", tokens: all}
capture:
  gladness: {layers: [18], tokens: generated, readout: {project: ../mood.npz}}

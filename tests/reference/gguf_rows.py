"""gguf_rows.py IDS GGUF...: saves every block's output, as Transformers computes it from each GGUF, as NAME.npy."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM


def rows(path: Path, ids: list[int]) -> Any:
    model = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32).eval()
    # Or the last of the hidden states would be normed.
    model.model.norm = torch.nn.Identity()
    with torch.inference_mode():
        states = model.model(torch.tensor([ids]), output_hidden_states=True).hidden_states
    return torch.stack(states[1:], dim=2)[0].numpy()


if __name__ == "__main__":
    for file in map(Path, sys.argv[2:]):
        np.save(f"{file.stem}.npy", rows(file, json.loads(sys.argv[1])))

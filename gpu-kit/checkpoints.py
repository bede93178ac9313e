"""Checkpoints with random weights, in the shapes of real models."""

import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

# The kit has a small tokenizer, whose only control tokens these are. The import pads its vocabulary.
BEGIN, END = 0, 1

LLAMA_3: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}

# For the CPU variants, and for a rehearsal without a card.
SMALLEST = "llama-tiny"

SHAPES: dict[str, dict[str, Any]] = {
    "llama-1b": LLAMA_3
    | {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True},
    "llama-8b": LLAMA_3 | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336},
    SMALLEST: LLAMA_3
    | {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 512, "vocab_size": 4096}
    | {"num_attention_heads": 4, "num_key_value_heads": 2},
}


def make(name: str, folder: Path, tokenizer: Path, device: str) -> None:
    """Writes the checkpoint in bf16, as such models are published."""
    config = transformers.AutoConfig.for_model(**SHAPES[name], bos_token_id=BEGIN, eos_token_id=END)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for key, weights in model.named_parameters():
        # They start as ones, with which a norm that was left out or mixed up would hardly show.
        if key.endswith("norm.weight"):
            weights.data.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True)


def load(folder: Path, dtype: Any, device: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device).eval()

"""Transformers' side of families.py: it saves the random checkpoints, and computes the right values."""

import copy
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from family_cases import Random
from family_inner import NAMED
from transformers.utils.quantization_config import Mxfp4Config

# The packed kit has copies of these beside it.
KIT = Path(__file__).resolve().parent
REFERENCE = KIT.parent / "tests/reference"
TOKENIZER = KIT / "tokenizer" if (KIT / "tokenizer").exists() else REFERENCE / "tiny-llama3"
sys.path.append(str(REFERENCE))

from inner_points import inner_points  # noqa: E402
from points import blocks_of, points  # noqa: E402

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# GELU's two forms differ most, for its size, well below zero.
BEFORE_GELU = ("c_fc.bias", "dense_h_to_4h.bias", "intermediate.dense.bias")


def randomise(model: Any, scales: dict[str, float]) -> None:
    """Leaves no parameter at its default, and makes each branch about as large as the residual stream."""
    for name, values in model.state_dict().items():
        if name.endswith("A_log"):
            # A recurrent layer must remember for many tokens.
            values.uniform_(-4, 0)
        elif values.ndim < 2 or name.endswith("bias"):
            values += torch.rand_like(values) - (2.5 if name.endswith(BEFORE_GELU) else 0.5)
        else:
            values.normal_(0, values.shape[-1] ** -0.5)
        values *= next((scale for ending, scale in scales.items() if name.endswith(ending)), 1)


def as_published(model: Any, folder: Path) -> dict[str, Any]:
    """Rewrites the tensors as the family's makers store them. Returns what that adds to config.json."""
    file, settings = folder / "model.safetensors", {}
    tensors = safetensors.torch.load_file(file)
    if model.config.model_type == "gpt_oss":
        # Any bytes are valid MXFP4.
        settings = {"quantization_config": {"quant_method": "mxfp4"}}
        for name in [name for name in tensors if name.endswith("_proj")]:
            values = tensors.pop(name)
            experts, columns, rows = values.shape
            shape, exponent = (experts, rows, columns // 32), 125 + round(float(values.float().std().log2()))
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(exponent - 1, exponent + 2, shape, dtype=torch.uint8)
    elif model.config.model_type == "gemma4":
        # Its layers that share keys still have a matrix for them.
        tensors["model.language_model.layers.4.self_attn.k_proj.weight"] = torch.ones(64, 96)
    else:
        # Qwen 3.5 has each block's experts as two tensors, and a head for drafts.
        tensors = {name: values for name, values in tensors.items() if ".experts." not in name}
        tensors |= {name: values for name, values in model.state_dict().items() if ".experts." in name}
        tensors["mtp.norm.weight"] = torch.ones(96)
    safetensors.torch.save_file(tensors, file, {"format": "pt"})
    return settings


def save(case: Random, folder: Path) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(case.settings))
    model = getattr(transformers, case.architecture)(config)
    randomise(model, case.scales)
    model.to(getattr(torch, case.stored)).save_pretrained(folder)
    added = as_published(model, folder) if case.is_published else {}
    if case.is_old:
        settings = {"architectures": [case.architecture]} | case.settings | added
        (folder / "config.json").write_text(json.dumps(settings, indent=1))
    for file in TOKENIZER.glob("tokenizer*.json"):
        shutil.copy(file, folder)


def token_ids(repository: str, texts: list[str]) -> list[list[int]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    return [tokenizer(text).input_ids for text in texts]


def load(source: str, is_encoder: bool) -> Any:
    config = transformers.AutoConfig.from_pretrained(source)
    kind = transformers.AutoModel if is_encoder else getattr(transformers, config.architectures[0])
    options: dict[str, Any] = {"dtype": torch.float32, "attn_implementation": "eager"}
    if hasattr(config, "quantization_config"):
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    return kind.from_pretrained(source, **options).float().eval()


def rows(source: str, is_encoder: bool, sequences: list[list[int]]) -> dict[str, Any]:
    """Each point at every token of the sequences, in f32 with eager attention. An inner point or a read-out has an
    array for each layer, as in `attn_q-0`. Of a deep model, only four layers have those."""
    model = load(source, is_encoder)
    seen = [points(model, ids) for ids in sequences]
    found = {point: torch.cat([it[point] for it in seen]).numpy() for point in seen[0]}

    depth, longest = len(blocks_of(model)), max(map(len, sequences))
    layers = list(range(depth)) if depth <= 8 else [0, 1, depth // 2, depth - 1]
    inner = [inner_points(model, ids, layers, NAMED) for ids in sequences]
    for what, layer in inner[0]:
        parts = [it[what, layer] for it in inner]
        if what == "attn_pattern":
            parts = [torch.nn.functional.pad(part, (0, longest - part.shape[2])) for part in parts]
        found[f"{what}-{layer}"] = torch.cat(parts).numpy()
    return found

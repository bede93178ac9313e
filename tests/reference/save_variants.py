"""Saves tiny checkpoints in the other forms that people have them in, for tests/python/test_import.py.

Each PEFT folder lies beside its base model, and holds `rows.npy`: the `resid_post` that PEFT gives on `IDS`.
"""

import dataclasses
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import peft
import safetensors.torch
import torch
import transformers

sys.path.append(str(Path(__file__).resolve().parents[2] / "gpu-kit"))

import family_reference  # noqa: E402
from family_cases import RANDOM  # noqa: E402
from points import points  # noqa: E402

IDS = [0, *range(40, 70)]
EVERY_MATRIX: dict[str, Any] = {"target_modules": "all-linear"}
# By `FAMILY/NAME`. Llama reorders the rows of Q and K, GPT-2 transposes, and GPT-NeoX and Phi fuse matrices.
ADAPTERS: dict[str, dict[str, Any]] = {
    "llama3.1/all": EVERY_MATRIX,
    "llama3.1/ranks": {"target_modules": ["q_proj", "down_proj"], "use_rslora": True, "rank_pattern": {"q_proj": 2}},
    "llama3.1/pickled": {"target_modules": ["k_proj", "v_proj"]},
    "llama3.1/dora": {"target_modules": ["q_proj"], "use_dora": True},
    "llama3.1/norm": {"target_modules": ["q_proj"], "modules_to_save": ["input_layernorm"]},
    "llama3.1/embedding": {"target_modules": ["q_proj", "embed_tokens"]},
    "gpt2/all": EVERY_MATRIX | {"fan_in_fan_out": True},
    "gpt-neox/all": EVERY_MATRIX,
    "phi3/all": EVERY_MATRIX,
    "gemma3/all": EVERY_MATRIX,
    "qwen3/all": EVERY_MATRIX,
}


def save_adapter(folder: Path, settings: dict[str, Any]) -> None:
    base = folder.parent / "base"
    if not base.exists():
        family_reference.save(RANDOM[folder.parent.name], base)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=3, init_lora_weights=False, **settings))
    adapted.eval().save_pretrained(folder, safe_serialization=folder.name != "pickled", save_embedding_layers=False)
    np.save(folder / "rows.npy", points(adapted.get_base_model(), IDS)["resid_post"])


def save_pickles(base: Path, folder: Path) -> None:
    state = safetensors.torch.load_file(base / "model.safetensors")
    state["lm_head.weight"] = state["model.embed_tokens.weight"]
    for form in ("zip", "legacy", "shards"):
        shutil.copytree(base, folder / form, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(state, folder / "zip/pytorch_model.bin")
    torch.save(state, folder / "legacy/pytorch_model.bin", _use_new_zipfile_serialization=False)
    files = {name: f"pytorch_model-0000{1 + number % 2}-of-00002.bin" for number, name in enumerate(state)}
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, folder / "shards" / file)
    (folder / "shards/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))


out = Path(sys.argv[1])
for name, settings in ADAPTERS.items():
    save_adapter(out / name, settings)
save_pickles(out / "llama3.1/base", out / "pickles")
# The k-quants need rows of 256 values, which its MLP's down projection does not have.
wide = RANDOM["qwen3"].settings | {"hidden_size": 256, "num_attention_heads": 8}
family_reference.save(dataclasses.replace(RANDOM["qwen3"], settings=wide), out / "wide")

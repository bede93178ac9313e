"""The Python peers. Reads one JSON request a line, does the work, and answers with how long that took."""

import contextlib
import functools
import json
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import readouts
import timing
import torch
from nnsight import NNsight
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def load(dtype: str, model: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).eval()


@functools.cache
def nnsight(layer: int) -> timing.Forward:
    model = NNsight(load.__wrapped__("float32", MODEL).model)

    def forward(input_ids: Any, attention_mask: Any) -> Any:
        with model.trace(input_ids, use_cache=False) as tracer:
            states = model.layers[layer].output.save()
            tracer.stop()
        return states

    return forward


def capture(how: dict[str, str], prompts: list[list[int]], layer: int, whole: bool, every: int, out: str) -> Any:
    """Batches all the prompts as the peer would, and runs one in `every` of the batches."""
    peer, model = how["peer"], load(how.get("dtype", "float32"), how.get("model", MODEL))
    forward = nnsight(layer) if peer == "nnsight" else getattr(timing, peer)(model, layer)
    batches = timing.batches_of(prompts, by_length=peer != "usual")
    batches = batches[min(every, len(batches)) // 2 :: every]
    seconds, rows = timing.capture(forward, "cpu", prompts, batches, whole)
    np.save(out, rows)
    return {"seconds": seconds, "numbers": [number for batch in batches for number in batch]}


def generate(prompts: list[list[int]], tokens: int, banned: list[int], dtype: str, out: str) -> dict[str, Any]:
    seconds, answers, states = timing.generate(load(dtype, MODEL), prompts, tokens, banned)
    np.save(out, states)
    return {"seconds": seconds, "answers": answers}


def peak() -> dict[str, Any]:
    """The best rate of f32 products of several sizes, and the operations that one token takes in one block."""
    best = 0.0
    for size in [512, 1024, 2048] * 10:
        left, right, product = torch.rand(3, size, size)
        clock = time.perf_counter()
        torch.mm(left, right, out=product)
        best = max(best, 2 * size**3 / (time.perf_counter() - clock))
    block = load("float32", MODEL).model.layers[0]
    return {"peak": best, "block": 2 * sum(weights.numel() for weights in block.parameters())}


def describe(model: str, layer: int, length: int) -> tuple[list[str], float]:
    """The types that are worth timing, and the operations of one token's products and attention up to that layer."""
    loaded = load("float32", model)
    config, block = loaded.config, loaded.model.layers[0]
    used = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
    weights = sum(it.numel() * (used if ".experts." in name else 1) for name, it in block.named_parameters())
    attention = length * block.self_attn.q_proj.out_features

    def seconds(dtype: str) -> float:
        matrix = torch.rand(512, 512, dtype=getattr(torch, dtype))
        return min(timeit.repeat(lambda: torch.nn.functional.linear(matrix, matrix), number=1, repeat=3))

    # Where the CPU has no instructions for a type, a whole run in it would take many minutes.
    types = [it for it in ("bfloat16", "float16") if seconds(it) < 1.5 * seconds("float32")]
    return ["float32", *types], 2 * (weights + attention) * (layer + 1)


def save_experts(folder: str) -> None:
    """Three blocks as wide as those of Qwen3-30B-A3B, with a quarter of its experts and of those that a token takes."""
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 32, "num_experts_per_tok": 2}
    sizes |= {"num_hidden_layers": 3, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_moe", vocab_size=len(tokenizer), norm_topk_prob=True, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main() -> None:
    torch.set_num_threads(int(sys.argv[1]))
    calls: dict[str, Callable[..., Any]] = {"capture": capture, "generate": generate, "peak": peak}
    calls |= {"choices": readouts.choices, "lens": readouts.lens, "patch": readouts.patch}
    calls |= {"describe": describe, "save_experts": save_experts}
    for line in sys.stdin:
        name, arguments = json.loads(line)
        with torch.inference_mode(), contextlib.redirect_stdout(sys.stderr):
            answer = calls[name](**arguments)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()

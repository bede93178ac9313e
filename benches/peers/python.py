"""The Python peers. Reads one JSON request a line, does the work, and answers with how long that took."""

import contextlib
import functools
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import readouts
import timing
import torch
from nnsight import NNsight
from transformers import AutoModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def load(dtype: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype)).eval()


@functools.cache
def nnsight(layer: int) -> timing.Forward:
    model = NNsight(load.__wrapped__("float32").model)

    def forward(input_ids: Any, attention_mask: Any) -> Any:
        with model.trace(input_ids, use_cache=False) as tracer:
            states = model.layers[layer].output.save()
            tracer.stop()
        return states

    return forward


def capture(peer: str, prompts: list[list[int]], layer: int, whole: bool, every: int, out: str) -> dict[str, Any]:
    """Batches all the prompts as the peer would, and runs one in `every` of the batches."""
    forward = nnsight(layer) if peer == "nnsight" else getattr(timing, peer)(load("float32"), layer)
    batches = timing.batches_of(prompts, by_length=peer != "usual")
    batches = batches[min(every, len(batches)) // 2 :: every]
    seconds, rows = timing.capture(forward, "cpu", prompts, batches, whole)
    np.save(out, rows)
    return {"seconds": seconds, "numbers": [number for batch in batches for number in batch]}


def generate(prompts: list[list[int]], tokens: int, banned: list[int], dtype: str, out: str) -> dict[str, Any]:
    seconds, answers, states = timing.generate(load(dtype), prompts, tokens, banned)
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
    return {"peak": best, "block": 2 * sum(weights.numel() for weights in load("float32").model.layers[0].parameters())}


def main() -> None:
    torch.set_num_threads(int(sys.argv[1]))
    calls: dict[str, Callable[..., dict[str, Any]]] = {"capture": capture, "generate": generate, "peak": peak}
    calls |= {"choices": readouts.choices, "lens": readouts.lens, "patch": readouts.patch}
    for line in sys.stdin:
        name, arguments = json.loads(line)
        with torch.inference_mode(), contextlib.redirect_stdout(sys.stderr):
            answer = calls[name](**arguments)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()

"""Transformers' side: the right values in f32, and its speed in bf16."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import timing
import torch
from checkpoints import BEGIN, END
from points import points
from workloads import PATCH_NAMED, POINTS, Workload, middle_layer, some_layers


def worst_error(found: Any, expected: Any) -> float:
    """The largest relative L2 error of any row."""
    expected = expected.cpu().double().numpy()
    assert found.shape == expected.shape, (found.shape, expected.shape)
    return float((np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max())


def check_points(model: Any, workload: Workload, run: Path) -> dict[str, float]:
    layers = some_layers(model.config.to_dict())
    expected: dict[str, list[Any]] = {point: [] for point in POINTS}
    for prompt in workload.prompts:
        seen = points(model, prompt)
        for point in POINTS:
            expected[point].append(seen[point] if point in ("embed", "final_norm") else seen[point][:, layers])
    return {point: worst_error(np.load(run / f"{point}.npy"), torch.cat(expected[point])) for point in POINTS}


def check_steering(model: Any, workload: Workload, run: Path) -> dict[str, float]:
    def last_layer() -> Any:
        return torch.cat([points(model, prompt)["resid_post"][:, -1:] for prompt in workload.prompts])

    found, vector = np.load(run / "x.npy"), torch.from_numpy(np.load(run.parent / "vector.npy")).to(model.device)
    assert worst_error(found, last_layer()) > 0.1, "the rows are those of a model that is not steered"
    block = model.model.layers[middle_layer(model.config.to_dict())]

    def add(_block: Any, _inputs: Any, output: Any) -> Any:
        return (output[0] + vector, *output[1:]) if isinstance(output, tuple) else output + vector

    with block.register_forward_hook(add):
        return {"steered rows": worst_error(found, last_layer())}


def check_generation(model: Any, workload: Workload, run: Path) -> dict[str, float]:
    """Feeds tapline's answers to Transformers, so that one near-tie does not spoil all that follows."""
    answers = [json.loads(line)["token_ids"] for line in (run / "results.jsonl").read_text().splitlines()]
    rows, gaps = [], []
    for prompt, answer in zip(workload.prompts, answers, strict=True):
        seen = points(model, prompt + answer)
        rows.append(seen["resid_post"][len(prompt) :])
        logits = model.lm_head(seen["final_norm"][len(prompt) - 1 : -1, 0])
        logits[:, [BEGIN, END]] = -torch.inf
        gaps.append(logits.max(dim=1).values - logits[range(len(answer)), answer])
    error = worst_error(np.load(run / "x.npy"), torch.cat(rows))
    return {"generated rows": error, "greedy logit gap": float(torch.cat(gaps).max())}


def patch(model: Any, workload: Workload, run: Path, layers: list[int]) -> tuple[float, Any]:
    """Patches the prompts that tapline has tokenised."""
    ids = [json.loads(line)["prompt_token_ids"] for line in (run / "results.jsonl").read_text().splitlines()]
    pairs = [ids, [ids[number ^ 1] for number in range(len(ids))]]
    return timing.patch(model, pairs, [PATCH_NAMED] * len(ids), workload.keys["patch"]["each"], layers)


def check_patching(model: Any, workload: Workload, run: Path) -> dict[str, float]:
    layers = some_layers(model.config.to_dict())
    found, expected = np.load(run / "patch.npy")[:, layers], patch(model, workload, run, layers)[1]
    if workload.keys["patch"]["each"] == "token":
        found = found.reshape(len(expected), -1, len(layers)).swapaxes(1, 2)
    return {"patched metric": float(np.abs(found - expected).max() / max(1, np.abs(expected).max()))}


CHECKS = {"points": check_points, "steering": check_steering, "generation": check_generation}
CHECKS |= {"patch-by-token": check_patching, "patch-by-head": check_patching}


def rate(model: Any, workload: Workload, run: Path) -> dict[str, float]:
    """Tokens generated, or prompts read or patched, in a second. Reading gets the better of two batch sizes."""
    on_gpu = model.device.type == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    prompts = workload.prompts
    if "generate" in workload.keys:
        tokens = workload.keys["generate"]["max_tokens"]
        best = tokens * len(prompts) / timing.generate(model, prompts, tokens, [BEGIN, END])[0]
    elif "patch" in workload.keys:
        seconds, grid = patch(model, workload, run, list(range(model.config.num_hidden_layers)))
        best = len(grid) / seconds
    else:
        capture = workload.keys["capture"]["x"]
        forward, whole = timing.tuned(model, capture["layers"]), capture["tokens"] == "prompt"
        sizes = [timing.batches_of(prompts, by_length=True, size=size) for size in (32, 128)]
        best = len(prompts) / min(timing.capture(forward, model.device, prompts, it, whole)[0] for it in sizes)
    return {"rate": best, "peak": torch.cuda.max_memory_reserved() if on_gpu else 0}

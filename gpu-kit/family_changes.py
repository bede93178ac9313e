"""The part of families.py that compares steering and patching with hooks in Transformers."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import family_reference
import numpy as np
import torch
from changed_points import changed_logits
from family_errors import MismatchError

TEXTS = [
    "When Mary and John went to the big old store, John gave a cold drink to",
    "So Anna met Paul at a lake, and Anna threw the red ball far out to",
]
POINTS = ["embed", "resid_pre", "attn_q", "attn_k", "attn_v", "attn_z", "attn_out", "resid_mid", "router_logits"]
POINTS += ["mlp_act", "mlp_out", "resid_post", "final_norm"]
MODES = ["add", "ablate", "zero", "set", "clamp", "cap", "from"]
SCALE = -0.7
PATCHED_TOKENS, NAMED = [1, 6, -1], [40, 41]

Rows = dict[tuple[str, int | None], torch.Tensor]


@dataclass
class Steer:
    point: str
    layer: int | None
    mode: str
    token: int
    vector: torch.Tensor

    def part(self, rows: torch.Tensor) -> torch.Tensor:
        """The last head. Of the router only one logit, since equal ones would tie."""
        return rows[self.token, -1, :1] if self.point == "router_logits" else rows[self.token, -1]

    def keys(self) -> dict[str, Any]:
        keys: dict[str, Any] = {"point": self.point, "layers": self.layer, "tokens": {"positions": self.token}}
        keys |= {"heads": -1} if self.point in ("attn_q", "attn_k", "attn_v", "attn_z") else {}
        keys |= {"units": 0} if self.point == "router_logits" else {}
        if self.mode == "from":
            return keys | {"from": {"template": "{{ other }}"}, "mode": "add", "scale": 2, "preserve_norm": True}
        return (
            keys
            | {"mode": self.mode}
            | ({} if self.mode == "zero" else {"vector": f"{self.point}.npy", "scale": SCALE})
        )

    def apply(self, rows: torch.Tensor, other: Rows) -> None:
        row, unit = self.part(rows), self.vector / self.vector.norm()
        mixed = row + 2 * self.part(other[self.point, self.layer])
        row[:] = {
            "add": row + SCALE * self.vector,
            "ablate": row - SCALE * (row @ unit) * unit,
            "zero": 0 * row,
            "set": SCALE * self.vector,
            "clamp": row + (SCALE - row @ unit) * unit,
            "cap": row + (SCALE - row @ unit).clamp(max=0) * unit,
            "from": mixed * row.norm() / mixed.norm(),
        }[self.mode]


def rows_of(model: Any, ids: list[int]) -> Rows:
    seen: Rows = {}
    changed_logits(model, ids, lambda point, layer, rows: seen.update({(point, layer): rows.clone()}))
    return seen


def steerings(own: Rows, shift: int) -> list[Steer]:
    """One for each point, in a middle layer and at a token of its own. Each `shift` gives each point another mode."""
    found, numbers = [], torch.Generator().manual_seed(0)
    for index, point in enumerate(POINTS):
        if layers := [layer for what, layer in own if what == point]:
            steer = Steer(
                point, layers[len(layers) // 2], MODES[(index + shift) % len(MODES)], index + 1, torch.ones(1)
            )
            row = steer.part(own[point, steer.layer])
            steer.vector = torch.randn(len(row), generator=numbers) * row.square().mean().sqrt()
            if point == "router_logits":
                # An expert's logit matters only if that expert is chosen.
                steer.vector[0] = (own[point, steer.layer][steer.token].abs().max() + 1) / SCALE
            found.append(steer)
    return found


def centred(logits: Any) -> Any:
    return logits - logits.mean(-1, keepdims=True)


def steering_error(model: Any, ids: list[int], other: Rows, steers: list[Steer], found: Any) -> float:
    def change(point: str, layer: int | None, rows: torch.Tensor) -> None:
        for steer in steers:
            if (steer.point, steer.layer) == (point, layer):
                steer.apply(rows, other)

    # A row that was zeroed has no relative error of its own.
    expected = centred(changed_logits(model, ids, change).numpy())
    return float(np.linalg.norm(centred(found) - expected, axis=1).max() / np.linalg.norm(expected, axis=1).mean())


def patches(own: Rows) -> list[dict[str, Any]]:
    attending = [layer for point, layer in own if point == "attn_z"]
    source, tokens = {"template": "{{ other }}"}, {"tokens": {"positions": PATCHED_TOKENS}}
    return [
        tokens
        | {
            "from": source,
            "point": "resid_pre",
            "layers": [0, 2, -1],
            "each": "token",
            "metric": {"logit_diff": NAMED},
        },
        tokens
        | {
            "from": "zero",
            "point": "attn_z",
            "layers": attending[-1:],
            "each": "head",
            "metric": {"logprob": NAMED[0]},
        },
        tokens | {"from": "mean", "point": "mlp_out", "layers": [1, -1], "each": "layer", "metric": "kl"},
    ]


def patch_grid(model: Any, ids: list[int], rows: list[Rows], patch: dict[str, Any]) -> Any:
    """The first prompt's frames."""
    depth = 1 + max(layer or 0 for _, layer in rows[0])
    untouched = changed_logits(model, ids, lambda *_: None)[-1].double().log_softmax(0)

    def cell(layer: int, tokens: list[int], head: int) -> float:
        site: tuple[str, int | None] = (patch["point"], layer % depth)
        mean = torch.cat([it[site][PATCHED_TOKENS] for it in rows]).mean(0)
        new = {"zero": 0 * mean[head], "mean": mean[head]}.get(str(patch["from"]), rows[1][site][tokens, head])
        # There, as in tapline, the smaller Gemma 4 has to see the change too.
        site = ("embed", None) if site == ("resid_pre", 0) else site

        def change(point: str, layer: int | None, values: torch.Tensor) -> None:
            if (point, layer) == site:
                values[tokens, head] = new

        logprobs = changed_logits(model, ids, change)[-1].double().log_softmax(0)
        if patch["metric"] == "kl":
            return float(untouched.exp() @ (untouched - logprobs))
        return float(logprobs[NAMED[0]] - (logprobs[NAMED[1]] if "logit_diff" in patch["metric"] else 0))

    frames = [[token] for token in PATCHED_TOKENS] if patch["each"] == "token" else [PATCHED_TOKENS]
    heads = range(rows[0][patch["point"], patch["layers"][0] % depth].shape[1])
    return np.array([[[cell(layer, it, head) for head in heads] for layer in patch["layers"]] for it in frames])


def compare(
    source: str, model_keys: dict[str, Any], folder: Path, run: Callable[[dict[str, Any]], Any]
) -> dict[str, float]:
    """`run` takes a pipeline, and writes `folder/run`. A patch's error is absolute, unless its metric is above 1."""
    keys = model_keys | {"prompts": {"items": [{"text": a, "other": b} for a, b in (TEXTS, TEXTS[::-1])]}}

    def sweep(more: dict[str, Any], key: str, values: list[Any]) -> list[Path]:
        run(keys | more | {"sweep": {key: values}})
        return [folder / "run" / it["dir"] for it in json.loads((folder / "run/sweep.json").read_text())["points"]]

    model, ids = family_reference.load(source, is_encoder=False), family_reference.token_ids(source, TEXTS)
    rows = [rows_of(model, it) for it in ids]
    shifts = [steerings(rows[0], shift) for shift in range(len(MODES))]
    for steer in shifts[0]:
        np.save(folder / f"{steer.point}.npy", steer.vector.numpy())
    capture = {"capture": {"x": {"tensor": "result_output", "tokens": "prompt"}}}
    runs = sweep(capture, "steer", [{steer.point: steer.keys() for steer in steers} for steers in shifts])
    logits = [np.load(it / "x.npy")[: len(ids[0]), 0] for it in runs]
    steered = [steering_error(model, ids[0], rows[1], *pair) for pair in zip(shifts, logits, strict=True)]
    # At this shift, a point has the mode `set`.
    for steer in shifts[0]:
        shift = (MODES.index("set") - POINTS.index(steer.point)) % len(MODES)
        others = [it for it in shifts[shift] if it.point != steer.point]
        if steering_error(model, ids[0], rows[1], others, logits[shift]) <= steered[shift]:
            raise MismatchError(f"the logits are as near to those without the steering at {steer.point}")

    patched = []
    for patch, it in zip(patches(rows[0]), sweep({}, "patch", patches(rows[0])), strict=True):
        expected = patch_grid(model, ids[0], rows, patch)
        patched.append(
            np.abs(np.load(it / "patch.npy")[: len(expected)] - expected).max() / max(1, abs(expected).max())
        )
    return {"steer": float(np.max(steered)), "patch": float(np.max(patched))}

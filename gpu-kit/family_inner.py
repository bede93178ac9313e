"""The part of families.py that compares the points inside attention and the MLP, the read-outs and the scores."""

from pathlib import Path
from typing import Any

import numpy as np
from family_errors import MismatchError, errors

# The tokens whose logits are read out.
NAMED = list(range(10, 330, 20))


def captures(expected: Any, tokens: str) -> dict[str, Any]:
    """A capture for each of the reference's arrays, whose names are `WHAT-LAYER`."""

    def capture(what: str, layer: str) -> dict[str, Any]:
        keys: dict[str, dict[str, Any]] = {
            "lens": {"readout": {"logits": {"of": NAMED}}},
            "attribution": {"point": "head_out", "readout": {"attribution": {"of": NAMED}}},
        }
        return keys.get(what, {"point": what}) | {"layers": int(layer), "tokens": tokens, "index": False}

    return {name: capture(*name.split("-")) for name in expected if "-" in name}


def compare(run: Path, expected: Any, bound: float) -> dict[str, float]:
    """The worst error of each point and read-out."""
    worst: dict[str, float] = {}
    earlier: dict[str, Any] = {}
    for name in (name for name in expected if "-" in name):
        what, right = name.split("-")[0], expected[name]
        found = np.load(run / f"{name}.npy").reshape(*right.shape[:2], -1)
        if what == "attn_pattern":
            # tapline leaves room for `max_tokens`, even if the answers end sooner.
            right = np.pad(right, [(0, 0), (0, 0), (0, found.shape[2] - right.shape[2])])
        worst[what] = np.max([worst.get(what, 0), errors(flat(found), flat(right)).max()])
        controls = {"token": np.roll(right, 1, 0), "head": np.roll(right, 1, 1), "key or unit": np.roll(right, 1, 2)}
        for control, wrong in (controls | {"layer": earlier.get(what, right)}).items():
            is_other = wrong.shape == right.shape and not np.array_equal(wrong, right)
            if is_other and errors(flat(found), flat(wrong)).max() <= bound:
                raise MismatchError(f"{name}: the rows of the neighbouring {control} would pass too")
        earlier[what] = right
    return worst


def flat(values: Any) -> Any:
    return values.reshape(len(values), -1)


def score_error(results: list[dict[str, Any]], logits: Any) -> float:
    """The worst error of a prompt's log-probabilities, taken as one row."""
    worst, start = [], 0
    for result in results:
        ids = result["prompt_token_ids"]
        rows = logits[start : start + len(ids) - 1, 0].astype(np.float64)
        right = rows[range(len(rows)), ids[1:]] - np.logaddexp.reduce(rows, axis=1)
        worst.append(errors(np.array(result["score"]["prompt_logprobs"][1:]), right))
        start += len(ids) + len(result["token_ids"])
    return float(np.max(worst))

"""What the kit runs: prompts as token ids, and the keys of a pipeline for each."""

import random
from dataclasses import dataclass
from typing import Any

from checkpoints import BEGIN, END

POINTS = ["embed", "resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post", "final_norm"]
# The tokens whose logit difference patching measures.
PATCH_NAMED = [40, 41]


@dataclass
class Workload:
    prompts: list[list[int]]
    keys: dict[str, Any]
    # How many prompts `--verify` runs again.
    verify: int = 0
    # Sampling slows a run down, so no timed one does.
    samples_memory: bool = False
    # Instead of `prompts`: rows for templates.
    rows: list[dict[str, str]] | None = None


def some_layers(shape: dict[str, Any]) -> list[int]:
    count = shape["num_hidden_layers"]
    return [0, count // 2, count - 1]


def middle_layer(shape: dict[str, Any]) -> int:
    return int(shape["num_hidden_layers"]) // 2 - 1


def generating(tokens: int) -> dict[str, Any]:
    # No answer may end early, or the batch would thin out.
    sampler = [{"logit_bias": {"<|begin|>": "-.inf", "<|end|>": "-.inf"}}, "greedy"]
    return {
        "generate": {"max_tokens": tokens, "sampler": sampler},
        "capture": {"x": {"layers": "all", "tokens": "generated"}},
    }


def patching(each: str) -> Workload:
    """Eight pairs of 15 tokens that differ in the 11th. Each row's source is its neighbour's prompt."""
    texts = [f"{first}QZQZQZQZ{name}ZQZQ" for first in "JKVX" for name in "JK"]
    rows = [{"text": text, "other": texts[number ^ 1]} for number, text in enumerate(texts)]
    patch = {"from": {"template": "{{ other }}"}, "each": each, "metric": {"logit_diff": PATCH_NAMED}}
    return Workload([], {"patch": patch}, rows=rows)


def all_for(shape: dict[str, Any], scale: float) -> dict[str, Workload]:
    """The first three check values. The next seven are as in `make bench`, with `scale` times the prompts to read."""
    numbers = random.Random(0)

    def text(length: int) -> list[int]:
        return [numbers.randrange(END + 1, shape["vocab_size"]) for _ in range(length)]

    # Like "The town of X lies in Y.", twice for each town.
    opening, verb, countries, stop = text(3), text(2), [text(1 + it % 2) for it in range(7)], text(1)
    towns = [text(numbers.randint(2, 4)) for _ in range(max(1, round(750 * scale)))]
    statements = [opening + town + verb + numbers.choice(countries) + stop for town in towns for _ in range(2)]
    instruction, request = text(55), text(30)
    short = [[BEGIN, *opening, *text(length)] for length in (1, 9, 30)]

    layers = some_layers(shape)
    points = {
        point: {"point": point, "tokens": "prompt"} | ({} if point in ("embed", "final_norm") else {"layers": layers})
        for point in POINTS
    }
    steer = {"s": {"vector": "vector.npy", "layers": middle_layer(shape)}}
    last, every = ({"capture": {"x": {"layers": middle_layer(shape), "tokens": it}}} for it in ("last", "prompt"))
    streams = [[BEGIN, *request, *text(8)] for _ in range(16)]
    return {
        "points": Workload([*short, [BEGIN, *text(999)]], {"capture": points}, verify=4),
        "steering": Workload(short, {"steer": steer, "capture": {"x": {"layers": -1, "tokens": "prompt"}}}),
        "generation": Workload(short, generating(32), verify=3),
        "statements": Workload([[BEGIN, *it] for it in statements], last),
        "instruction": Workload([[BEGIN, *instruction, *it] for it in statements], last),
        "windows": Workload([text(256) for _ in range(max(1, round(32 * scale)))], every),
        "streams": Workload(streams, generating(64)),
        "one-stream": Workload([[BEGIN, *request]], generating(128)),
        "patch-by-token": patching("token"),
        "patch-by-head": patching("head"),
        "start": Workload(short[:1], last),
        "memory": Workload(streams, generating(64), samples_memory=True),
    }

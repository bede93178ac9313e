"""Times Transformers at the work of the benchmarks, on any device. The GPU kit uses this too."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

BATCH = 32

# From a padded batch to one layer's states.
Forward = Callable[..., Any]


def usual(model: Any, layer: int) -> Forward:
    return lambda **batch: model.model(**batch, output_hidden_states=True).hidden_states[layer + 1]


@contextmanager
def cut_above(model: Any, layer: int) -> Iterator[None]:
    body = model.model
    layers, norm = body.layers, body.norm
    body.layers, body.norm = layers[: layer + 1], torch.nn.Identity()
    try:
        yield
    finally:
        body.layers, body.norm = layers, norm


def tuned(model: Any, layer: int) -> Forward:
    def forward(input_ids: Any, attention_mask: Any) -> Any:
        # Padding is on the right, so causal attention needs no mask, and is faster without.
        with cut_above(model, layer):
            return model.model(input_ids, use_cache=False).last_hidden_state

    return forward


def padded(prompts: list[list[int]], side: str, device: Any) -> dict[str, Any]:
    rows = [torch.tensor(prompt) for prompt in prompts]
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
    return {"input_ids": pad(rows).to(device), "attention_mask": pad([torch.ones_like(it) for it in rows]).to(device)}


def batches_of(prompts: list[list[int]], by_length: bool, size: int = BATCH) -> list[list[int]]:
    """The prompts' numbers, a batch at a time."""
    order = list(range(len(prompts)))
    if by_length:
        order.sort(key=lambda number: len(prompts[number]))
    return [order[start : start + size] for start in range(0, len(order), size)]


def capture(
    forward: Forward, device: Any, prompts: list[list[int]], batches: list[list[int]], whole: bool
) -> tuple[float, Any]:
    """The seconds until the host has the row of each last token, or of all tokens, and those rows."""
    forward(**padded(prompts[:1], "right", device)).cpu()
    clock, rows = time.perf_counter(), []
    for batch in batches:
        states = forward(**padded([prompts[number] for number in batch], "right", device))
        lengths = [len(prompts[number]) for number in batch]
        rows.append(torch.cat([row[0 if whole else end - 1 : end] for row, end in zip(states, lengths, strict=True)]))
    array = torch.cat(rows).cpu().float().numpy()
    return time.perf_counter() - clock, array


def generate(model: Any, prompts: list[list[int]], tokens: int, banned: list[int]) -> tuple[float, Any, Any]:
    """The seconds that greedy answers take, those answers, and every block's output at each token but the last."""
    settings = {"do_sample": False, "suppress_tokens": banned, "pad_token_id": 0, "return_dict_in_generate": True}
    model.generate(**padded(prompts[:1], "left", model.device), max_new_tokens=2, **settings)

    clock, batch = time.perf_counter(), padded(prompts, "left", model.device)
    made = model.generate(**batch, max_new_tokens=tokens, output_hidden_states=True, **settings)
    states = torch.stack([torch.cat(step[1:], dim=1) for step in made.hidden_states[1:]], dim=1).cpu().float().numpy()
    return time.perf_counter() - clock, made.sequences[:, -tokens:].tolist(), states


def patch(model: Any, pairs: Any, named: Any, each: str, layers: list[int]) -> tuple[float, Any]:
    """The seconds that some layers of a grid take with hooks, and its logit differences as (prompts, layers, cells).

    `pairs` has the ids of the prompts and of their sources, as (2, prompts, tokens). All prompts and cells of a layer
    go in one batch, and only the last token gets logits. The sources' pass is not timed.
    """
    body = model.base_model
    blocks, heads = getattr(body, "h", None) or body.layers, model.config.num_attention_heads
    pairs, named = (torch.as_tensor(it, device=model.device) for it in (pairs, named))
    count, grid = pairs.shape[2] if each == "token" else heads, []
    saved: dict[Any, Any] = {}
    cells = torch.arange(count, device=model.device)

    def place(layer: int) -> Any:
        block = blocks[layer]
        return block if each == "token" else block.attn.c_proj if hasattr(block, "attn") else block.self_attn.o_proj

    def by_cell(rows: Any) -> Any:
        return rows if each == "token" else rows.unflatten(-1, (heads, -1)).transpose(-2, -3)

    def replace(module: Any, inputs: Any) -> None:
        rows = by_cell(inputs[0].unflatten(0, (count, -1)))
        rows[cells, :, cells] = by_cell(saved[module]).transpose(0, 1)

    with ExitStack() as undo:
        for layer in layers:
            undo.enter_context(place(layer).register_forward_pre_hook(lambda it, inputs: saved.update({it: inputs[0]})))
        model(pairs[1], logits_to_keep=1, use_cache=False).logits.cpu()
    clock = time.perf_counter()
    for layer in layers:
        with place(layer).register_forward_pre_hook(replace):
            logits = model(pairs[0].repeat(count, 1), logits_to_keep=1, use_cache=False).logits[:, 0]
        chosen = logits.float().gather(1, named.repeat(count, 1))
        grid.append((chosen[:, 0] - chosen[:, 1]).view(count, -1).T)
    array = torch.stack(grid, dim=1).cpu().numpy()
    return time.perf_counter() - clock, array

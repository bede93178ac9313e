"""The points inside attention and the MLP, and the read-outs, from a Transformers model. The GPU kit uses this too."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from points import blocks_of, body_of, first_of, points


def frozen(norm: Any, whole: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
    """What a norm makes of a share of its input, at the scale of the whole input and without its bias."""
    signs = torch.tensor([1.0, -1.0]).repeat(whole.shape[-1] // 2).to(whole)
    gain = (norm.forward(1e4 * signs) - norm.forward(0 * signs)) * signs
    if isinstance(norm, torch.nn.LayerNorm):
        whole, share = whole - whole.mean(-1, keepdim=True), share - share.mean(-1, keepdim=True)
    return gain * share / (whole.square().mean(-1, keepdim=True) + first_of(norm, "eps", "variance_epsilon")).sqrt()


def head_shares(block: Any, projection: Any, results: torch.Tensor) -> torch.Tensor:
    """From the heads' results as (tokens, heads, head size), to (tokens, heads, width)."""
    matrix = projection.weight.T if isinstance(projection, torch.nn.Linear) else projection.weight
    shares = torch.einsum("thd,hdw->thw", results, matrix.reshape(*results.shape[1:], -1))
    if hasattr(block, "post_feedforward_layernorm"):
        shares = frozen(block.post_attention_layernorm, projection.forward(results.flatten(1))[:, None], shares)
    return shares * getattr(block, "residual_multiplier", 1)


def watch_block(block: Any, keep: Callable[[str, torch.Tensor], None], undo: ExitStack) -> None:
    """Has `keep` called with each of the block's inner points, as a view of (tokens, heads or 1, width)."""

    def on_input(module: Any, use: Callable[..., None]) -> None:
        undo.enter_context(module.register_forward_pre_hook(lambda _, inputs: use(*inputs)))

    def rows(values: torch.Tensor) -> torch.Tensor:
        return values.reshape(-1, 1, values.shape[-1])

    if attention := first_of(block, "self_attn", "attn", "attention"):
        is_encoder = hasattr(attention, "self")
        projection = attention.output.dense if is_encoder else first_of(attention, "o_proj", "c_proj", "dense")
        attention, heads = attention.self if is_encoder else attention, []
        source = sys.modules[type(attention).__module__]
        attend = source.eager_attention_forward

        def watched(module: Any, query: Any, key: Any, value: Any, *more: Any, **options: Any) -> Any:
            if module is attention:
                heads.append(query.shape[1])
                own = {} if getattr(module, "is_kv_shared_layer", False) else {"attn_k": key, "attn_v": value}
                for point, values in (own | {"attn_q": query}).items():
                    keep(point, values[0].transpose(0, 1))
            result, pattern = attend(module, query, key, value, *more, **options)
            if module is attention:
                keep("attn_pattern", pattern[0].transpose(0, 1))
            return result, pattern

        def project(results: torch.Tensor) -> None:
            keep("attn_z", results := results[0].unflatten(-1, (heads[0], -1)))
            if not is_encoder:
                keep("head_out", head_shares(block, projection, results))

        undo.enter_context(mock.patch.object(source, "eager_attention_forward", watched))
        on_input(projection, project)

    mlp = first_of(block, "mlp", "output")
    if down := first_of(mlp, "down_proj", "c_proj", "dense_4h_to_h", "dense"):
        on_input(down, lambda neurons: keep("mlp_act", rows(neurons)))
    mixture = block if hasattr(block, "experts") else mlp
    if experts := first_of(mixture, "experts"):
        router = first_of(mixture, "router", "gate")
        scorer, linear = getattr(router, "proj", router), torch.nn.functional.linear

        def score(states: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
            product = linear(states, weight, bias)
            if weight is scorer.weight:
                keep("router_logits", rows(product))
            return product

        def route(_states: Any, chosen: torch.Tensor, weights: torch.Tensor) -> None:
            dense = weights.new_zeros(len(chosen), len(scorer.weight)).scatter(1, chosen, weights)
            keep("router", rows(dense / getattr(router, "per_expert_scale", 1)))

        undo.enter_context(mock.patch.object(torch.nn.functional, "linear", score))
        on_input(experts, route)


def read_outs(model: Any, outer: dict[str, torch.Tensor], named: list[int]) -> dict[str, Callable[..., torch.Tensor]]:
    """Functions from rows, as (tokens, heads or 1, width), to their logits and to their shares of the named ones."""
    settings, head = model.config.get_text_config(), model.get_output_embeddings()
    norm = first_of(body_of(model), "norm", "ln_f", "final_layer_norm")
    divisor, cap = getattr(settings, "logits_scaling", 1), getattr(settings, "final_logit_softcapping", None)

    def lens(rows: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = head(norm(rows)) / divisor
        return cap * (logits / cap).tanh() if cap else logits

    def attribution(rows: torch.Tensor) -> torch.Tensor:
        return frozen(norm, outer["resid_post"][:, -1:], rows) @ head.weight[named].T / divisor

    return {"lens": lens, "attribution": attribution}


@torch.no_grad()
def inner_points(model: Any, ids: list[int], layers: list[int], named: list[int]) -> dict[tuple[str, int], Any]:
    """By name and layer, as (tokens, heads or 1, width): each inner point, the `lens` of `resid_post`, and the
    `attribution` of `head_out`. The read-outs are of the `named` tokens. The model must have eager attention."""
    seen: dict[tuple[str, int], torch.Tensor] = {}

    def keeper(layer: int) -> Callable[[str, torch.Tensor], None]:
        return lambda point, values: seen.update({(point, layer): values})

    with ExitStack() as undo:
        for layer in layers:
            watch_block(blocks_of(model)[layer], keeper(layer), undo)
        outer = points(model, ids)
    if "logits" in outer:
        read = read_outs(model, outer, named)
        for layer in layers:
            seen["lens", layer] = read["lens"](outer["resid_post"][:, [layer]])[..., named]
            if ("head_out", layer) in seen and not hasattr(blocks_of(model)[layer], "layer_scalar"):
                seen["attribution", layer] = read["attribution"](seen["head_out", layer])
    return seen

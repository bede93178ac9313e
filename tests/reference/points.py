"""tapline's points, read from a Transformers model with hooks. The GPU kit uses this too."""

from collections.abc import Callable
from typing import Any

import torch


def first_of(module: Any, *names: str) -> Any:
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


def body_of(model: Any) -> Any:
    return getattr(model.base_model, "language_model", model.base_model)


def blocks_of(model: Any) -> Any:
    body = body_of(model)
    return body.encoder.layer if hasattr(body, "encoder") else first_of(body, "layers", "h")


def places(block: Any) -> dict[str, tuple[Any, bool]]:
    """For each point of a block, the module at which it is, and whether it is that module's input."""
    found = {"resid_pre": (block, True), "resid_post": (block, False)}
    if not hasattr(block, "mlp"):
        # An encoder, whose norms are on the residual stream itself.
        return found
    if hasattr(block, "post_feedforward_layernorm"):
        attention, mlp = block.post_attention_layernorm, block.post_feedforward_layernorm
        after_attention = first_of(block, "pre_feedforward_layernorm", "mlp")
    else:
        attention, mlp = first_of(block, "self_attn", "linear_attn", "attn", "attention"), block.mlp
        after_attention = first_of(block, "post_attention_layernorm", "ln_2")
    found |= {"attn_out": (attention, False), "mlp_out": (mlp, False)}
    return found if getattr(block, "use_parallel_residual", False) else found | {"resid_mid": (after_attention, True)}


def points(model: Any, ids: list[int]) -> dict[str, torch.Tensor]:
    """Each point that the model has, and the `logits` if it has a head, as (tokens, layers, width)."""
    seen: dict[str, list[torch.Tensor]] = {}

    def keep(point: str, is_input: bool, multiplier: float = 1) -> Callable[[Any, Any, Any], None]:
        def hook(_module: Any, inputs: Any, output: Any) -> None:
            value = inputs if is_input else output
            value = value[0] if isinstance(value, tuple) else value
            seen.setdefault(point, []).append(value.reshape(len(ids), -1) * multiplier)

        return hook

    hooks = []
    for block in blocks_of(model):
        for point, (module, is_input) in places(block).items():
            multiplier = getattr(block, "residual_multiplier", 1) if point.endswith("_out") else 1
            hooks.append(module.register_forward_hook(keep(point, is_input, multiplier)))
    if norm := first_of(body_of(model), "norm", "ln_f", "final_layer_norm"):
        hooks.append(norm.register_forward_hook(keep("final_norm", False)))
    with torch.no_grad():
        output = model(torch.tensor([ids], device=model.device))
    for hook in hooks:
        hook.remove()
    seen["embed"] = seen["resid_pre"][:1]
    if "logits" in output:
        seen["logits"] = [output.logits[0]]
    return {point: torch.stack(layers, dim=1) for point, layers in seen.items()}

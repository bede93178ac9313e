"""tapline's points, read from a Transformers model with hooks. The GPU kit uses this too."""

from collections.abc import Callable
from typing import Any

import torch


def points(model: Any, ids: list[int]) -> dict[str, torch.Tensor]:
    """Each point as (tokens, layers, width)."""
    body = model.base_model
    is_gpt2 = hasattr(body, "h")
    seen: dict[str, list[torch.Tensor]] = {}

    def keep(point: str, is_input: bool) -> Callable[[Any, Any, Any], None]:
        def hook(_module: Any, inputs: Any, output: Any) -> None:
            value = inputs if is_input else output
            value = value[0] if isinstance(value, tuple) else value
            seen.setdefault(point, []).append(value[0].clone())

        return hook

    hooks = []
    for block in body.h if is_gpt2 else body.layers:
        attention = block.attn if is_gpt2 else block.self_attn
        second_norm = block.ln_2 if is_gpt2 else block.post_attention_layernorm
        hooks += [
            attention.register_forward_hook(keep("attn_out", False)),
            second_norm.register_forward_hook(keep("resid_mid", True)),
            block.mlp.register_forward_hook(keep("mlp_out", False)),
            block.register_forward_hook(keep("resid_post", False)),
        ]
    with torch.no_grad():
        states = model(torch.tensor([ids], device=model.device), output_hidden_states=True).hidden_states
    for hook in hooks:
        hook.remove()
    seen |= {"embed": [states[0][0]], "final_norm": [states[-1][0]]}
    return {point: torch.stack(layers, dim=1) for point, layers in seen.items()}

"""Changes a Transformers model's rows at tapline's points, with hooks. The GPU kit uses this too."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from inner_points import watch_block
from points import blocks_of, body_of, first_of, places

# It gets a point, its layer or None, and its rows as (tokens, heads or 1, width), which it may overwrite.
Change = Callable[[str, int | None, torch.Tensor], None]


@torch.no_grad()
def changed_logits(model: Any, ids: list[int], change: Change) -> torch.Tensor:
    """The logits at every token. Rows are changed in place, so that the residual stream sees that too."""
    body = body_of(model)

    def watch(module: Any, is_input: bool, point: str, layer: int | None, multiplier: float = 1) -> None:
        def hook(_module: Any, inputs: Any, output: Any = None) -> None:
            values = inputs if is_input else output
            rows = (values[0] if isinstance(values, tuple) else values).view(len(ids), 1, -1)
            change(point, layer, rows.mul_(multiplier))
            rows.div_(multiplier)

        undo.enter_context(module.register_forward_pre_hook(hook) if is_input else module.register_forward_hook(hook))

    def inside(layer: int) -> Callable[[str, torch.Tensor], None]:
        return lambda point, rows: change(point, layer, rows)

    with ExitStack() as undo:
        # The smaller Gemma 4 computes each layer's own embedding from this one.
        is_reused = hasattr(body, "per_layer_model_projection")
        watch(body.embed_tokens if is_reused else blocks_of(model)[0], not is_reused, "embed", None)
        for layer, block in enumerate(blocks_of(model)):
            for point, (module, is_input) in places(block).items():
                multiplier = getattr(block, "residual_multiplier", 1) if point.endswith("_out") else 1
                watch(module, is_input, point, layer, multiplier)
            watch_block(block, inside(layer), undo)
        watch(first_of(body, "norm", "ln_f", "final_layer_norm"), False, "final_norm", None)
        logits: torch.Tensor = model(torch.tensor([ids]), use_cache=False).logits[0]
    return logits

"""`steer.NAME.call`: a Python function in the middle of the model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._arrays import as_floats
from .errors import PipelineError


@dataclass(frozen=True, eq=False)
class At:
    """Where the rows that a `call` is given are from. Each array has an entry for each row."""

    point: str
    layer: int | None
    """None at a point that has no layers."""
    prompt: NDArray[np.int64]
    """The `prompt` of its result, in which each variant and each window counts. One call can have rows of many."""
    position: NDArray[np.int64]
    """The token's position in its prompt, counted on through the answer."""
    token_id: NDArray[np.int64]
    """-1 for media."""
    generated: NDArray[np.bool_]


def answer(functions: Mapping[str, Callable[..., Any]], message: Any) -> bytes:
    """Calls the function that a `call` message names, and returns the bytes of its rows."""
    name, point, layer, tokens, buffer = message
    prompt, position, token_id, generated = np.frombuffer(tokens, np.int64).reshape(-1, 4).T.copy()
    rows = np.asarray(buffer)
    shape, place = rows.shape, f"the result of the function `{name}`"
    result = functions[name](rows, At(point, layer, prompt, position, token_id, generated != 0))
    if result is None:
        raise PipelineError(f"{place} is None; return the rows, even if they were changed in place")
    result = as_floats(result, place)
    if result.shape != shape:
        raise PipelineError(f"{place} has the shape {result.shape}, and its rows have {shape}")
    return result.tobytes()

"""Generation, token by token."""

import json
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._run import Run


@dataclass(frozen=True, eq=False)
class Step:
    """One step of one prompt's answer. The `text` of a prompt's steps adds up to its answer."""

    prompt: int
    """The `prompt` of its result. The steps of several prompts are interleaved."""
    token_id: int | None
    """None in a last step that only says that the answer has ended."""
    text: str
    """What can now be shown of the answer. Part of a character or of a stop string comes later, or never."""
    thoughts: str
    """The same for what is inside thought blocks."""
    is_thought: bool
    logprob: dict[str, Any] | None
    """With `generate.logprobs`, the token's entry of a result's `logprobs`."""
    finish: str | None
    """In a prompt's last step, why its answer ended."""
    frames: dict[str, NDArray[np.float32]]
    """The token's `(layers, width)` frame of each capture that selects it and does not pool."""
    ids: dict[str, NDArray[np.int32]]
    """For those of them whose read-out has `top`, the id of each value."""


def step(message: Any) -> Step:
    fields, frames = message
    arrays = {name: np.asarray(buffer) for name, buffer, _ in frames}
    ids = {name: np.asarray(buffer) for name, _, buffer in frames if buffer is not None}
    return Step(**json.loads(fields), frames=arrays, ids=ids)


class TokenStream:
    """An iterator of each `Step`. To end generation early, close it or drop it."""

    run: Run | None = None
    """The whole run, once the last step has been taken."""

    def __init__(self, steps: Generator[Step, None, Run]) -> None:
        self._steps = steps

    def __iter__(self) -> "TokenStream":
        return self

    def __next__(self) -> Step:
        try:
            return next(self._steps)
        except StopIteration as end:
            self.run = end.value or self.run
            raise

    def close(self) -> None:
        """Ends generation."""
        self._steps.close()

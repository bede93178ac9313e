"""Shuffled batches of more frames than fit in memory."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Frames are read in blocks of at most this size, which a disk gives about as fast as a whole file.
BLOCK_BYTES = 256 << 10
# The fewest blocks that are mixed together.
BLOCKS = 1024


class Batch(NamedTuple):
    """Some of a capture's frames."""

    values: NDArray[np.float32]
    """`(frames, layers, width)`, or `(frames, width)` if one layer was asked for."""
    frames: NDArray[np.intp]
    """Each frame's index in the capture's array."""
    prompts: NDArray[np.intp]
    """The index of each frame's prompt in the run's `results`."""


def batches(
    array: Any, row: int | None, ends: NDArray[np.intp], size: int, random: np.random.Generator | None, memory: int
) -> Iterator[Batch]:
    """Gives each frame once. `ends` has the index after each prompt's last frame.

    It fills `memory` with blocks from random places, and shuffles the frames of those.
    """
    count, within = len(array), slice(None) if row is None else row
    frame_bytes = 4 * array.shape[2] * (array.shape[1] if row is None else 1)
    held = max(memory // frame_bytes, size)
    block = max(1, min(BLOCK_BYTES // frame_bytes, held // BLOCKS))
    starts = np.arange(0, count, block)
    if random:
        random.shuffle(starts)
    left = np.empty(0, np.intp)
    for first in range(0, len(starts), held // block):
        chosen = (starts[first : first + held // block, None] + np.arange(block)).ravel()
        frames = np.sort(np.concatenate([left, chosen[chosen < count]]))
        order = random.permutation(len(frames)) if random else np.arange(len(frames))
        # Frames that fill no batch wait for the next blocks, unless there are none.
        used = len(order) if first + held // block >= len(starts) else len(order) // size * size
        values, left = array[frames, within], frames[order[used:]]
        for start in range(0, used, size):
            picks = order[start : start + size]
            picked = np.asarray(values[picks], np.float32)
            yield Batch(picked, frames[picks], np.searchsorted(ends, frames[picks], side="right"))
        del values

"""Arrays on their way in and out."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike, NDArray

from .errors import PipelineError

Floats = NDArray[np.floating[Any]]


def as_floats(value: Any, place: str) -> NDArray[np.float32]:
    """Converts an array, a PyTorch tensor on any device, or a list of numbers or of those."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    elif isinstance(value, (list, tuple)) and any(hasattr(item, "detach") for item in value[:1]):
        value = [as_floats(item, place) for item in value]
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise PipelineError(f"{place}: its rows are not equally long") from error
    if not np.can_cast(array.dtype, np.float32, "same_kind"):
        found = f"one of {array.dtype}" if hasattr(value, "dtype") else type(value).__name__
        raise PipelineError(f"{place}: expected an array of real numbers, not {found}")
    return array.astype(np.float32, copy=False)


def widened(stored: NDArray[Any]) -> Floats:
    """NumPy has no bf16, so a run stores its bits as integers. They are the upper half of the same value in f32."""
    return (stored.astype(np.uint32) << 16).view(np.float32) if stored.dtype == np.uint16 else stored


class LazyArray(NDArrayOperatorsMixin):
    """A capture that no one memory map can show, because it is in several shards or in bf16.

    Index it like a NumPy array to read those frames. Arithmetic, methods and `numpy.asarray` read all of them.
    """

    ndim = 3

    def __init__(self, parts: Sequence[NDArray[Any]]) -> None:
        self._parts = parts
        self._ends = np.cumsum([len(part) for part in parts])
        self.shape: tuple[int, ...] = (int(self._ends[-1]), *parts[0].shape[1:])
        self.dtype = widened(parts[0][:0]).dtype
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Floats]:
        return (widened(frame) for part in self._parts for frame in part)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Floats:
        if copy is False:
            raise ValueError("the frames cannot be made one array without a copy")
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(out, LazyArray) for out in options.get("out", ())):
            raise ValueError("a run's array is read-only")
        return getattr(ufunc, method)(*(it[:] if isinstance(it, LazyArray) else it for it in inputs), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'LazyArray' object has no attribute {name!r}")
        whole = self[:]
        whole.flags.writeable = False
        return getattr(whole, name)

    def __getitem__(self, key: Any) -> Any:
        first, *rest = (key if isinstance(key, tuple) else (key,)) or (slice(None),)
        if first is None or first is Ellipsis or np.ndim(first) > 1:
            return self[:][key]
        frames = np.arange(*first.indices(len(self))) if isinstance(first, slice) else self._numbers(first)
        if all(isinstance(index, (int, np.integer, slice)) for index in rest):
            values = self._read(frames.ravel(), rest)
            return values if frames.ndim else values[0]
        # Arrays among the other indices broadcast with the first, so they are applied together.
        renumbered = slice(None) if isinstance(first, slice) else np.arange(frames.size).reshape(frames.shape)
        return self._read(frames.ravel(), [])[(renumbered, *rest)]

    def __repr__(self) -> str:
        return f"<tapline.LazyArray {self.shape} {self.dtype}>"

    def _numbers(self, index: Any) -> NDArray[np.intp]:
        """The frames that an integer, some integers or a mask choose."""
        chosen = np.asarray(index)
        if chosen.dtype == bool and chosen.shape == self.shape[:1]:
            return np.flatnonzero(chosen)
        if chosen.size and (chosen.dtype.kind not in "iu" or chosen.min() < -len(self) or chosen.max() >= len(self)):
            raise IndexError(f"expected integers within the {len(self)} frames, a slice, or a mask of that length")
        return np.asarray(chosen.astype(np.intp) % max(len(self), 1))

    def _read(self, frames: NDArray[np.intp], within: list[Any]) -> Floats:
        views = [part[(slice(None), *within)] for part in self._parts]
        values = np.empty((len(frames), *views[0].shape[1:]), self.dtype)
        owners = np.searchsorted(self._ends, frames, side="right")
        for owner in np.unique(owners):
            view, chosen = views[owner], owners == owner
            values[chosen] = widened(view[frames[chosen] - (self._ends[owner] - len(view))])
        return values

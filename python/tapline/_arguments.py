"""A pipeline's keys, from Python's values. Arrays become files and functions become names, so that the command's own
loader can check all of them."""

import hashlib
import io
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np

from . import _native
from ._arrays import as_floats
from ._values import MAX_DEPTH, is_list, simpler, to_json
from .errors import SCRATCH_PREFIX, PipelineError

_FILE_KEY = re.compile(r"steer\..+\.vector|capture\.[^.]+\.readout\.project|plugins\.[^.]+\.files\.[^.]+")
_CALL_KEY = re.compile(r"steer\..+\.call")


class SavedFile:
    """Something that is given to a pipeline as the file that saves it."""

    def __init__(self, content: bytes | None) -> None:
        self._content = content

    def _file(self) -> bytes:
        if self._content is None:
            raise PipelineError("a saved probe names a layer, and this one's capture has none")
        return self._content

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the `.npz` that the command would, which must not exist, and returns its path."""
        path, content = Path(path), self._file()
        if path.suffix.lower() != ".npz":
            raise PipelineError(f"{path} must end in .npz; for a control vector, give `tapline.direction` its `out`")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(content)
        return path


class Arguments:
    """Converts the values of one call. Its files last until its `with` statement ends."""

    def __init__(self, *, keeps_arrays: bool = False) -> None:
        """With `keeps_arrays`, an array's file stays in the cache, where the same array always has the same path."""
        self._keeps_arrays = keeps_arrays
        self.functions: dict[str, Callable[..., Any]] = {}
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def __enter__(self) -> "Arguments":
        return self

    def __exit__(self, *_: object) -> None:
        if self._scratch:
            self._scratch.cleanup()

    def pipeline(self, source: Any, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Describes a pipeline to the extension module. `source` is a path or the keys."""
        # An override's value is YAML, of which JSON is a part.
        sets = [f"{key}={to_json(self.convert(value, key)).decode()}" for key, value in (overrides or {}).items()]
        return {"source": self.convert(source, ""), "overrides": sets, "functions": list(self.functions)}

    def convert(self, value: Any, place: str, depth: int = 0) -> Any:
        """Returns the value of the dotted key `place` in JSON's types."""
        if value is None or type(value) in (str, int, bool):
            return value
        if _FILE_KEY.fullmatch(place) and not (isinstance(value, Mapping) and "sae" in value):
            return self.file(value, place)
        if callable(value) and _CALL_KEY.fullmatch(place):
            return self._function(value)
        if depth > MAX_DEPTH:
            raise PipelineError(f"{place[:200]}: the values are nested more than {MAX_DEPTH} levels deep")
        if isinstance(value, float):
            return value if math.isfinite(value) else str(value).replace("inf", ".inf")
        prefix = f"{place}." if place else ""
        if isinstance(value, Mapping) and place == "sweep":
            return {str(key): self._swept(values, str(key)) for key, values in value.items()}
        if isinstance(value, Mapping):
            return {str(key): self.convert(item, f"{prefix}{key}", depth + 1) for key, item in value.items()}
        if is_list(value):
            return [self.convert(item, f"{prefix}{index}", depth + 1) for index, item in enumerate(value)]
        return value if isinstance(value, (str, int)) else self.convert(simpler(value, place), place, depth + 1)

    def file(self, value: Any, place: str) -> str:
        """Returns a path as it is, and writes anything else to a file that is named after `place`."""
        if isinstance(value, (str, os.PathLike)):
            return os.fsdecode(value)
        content, scratch = _file_content(value, place), self.scratch(re.sub(r"[^\w.-]", "_", place)[:120])
        if not self._keeps_arrays:
            scratch.write_bytes(content)
            return str(scratch)
        path = _native.array_folder() / hashlib.sha256(content).hexdigest()[:24]
        if not path.exists():
            # Shards that start together must not see a part of it.
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(content)
            os.replace(file.name, path)
        return str(path)

    def scratch(self, name: str) -> Path:
        """A path that nothing has yet."""
        self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, ignore_cleanup_errors=True)
        path = Path(self._scratch.name, name)
        return self.scratch(f"{name}_") if path.exists() else path

    def _swept(self, values: Any, key: str) -> Any:
        if not isinstance(values, Iterable) or isinstance(values, (str, bytes, Mapping, Set)):
            return self.convert(values, f"sweep.{key}", 1)
        return [self.convert(value, key, 1) for value in values]

    def _function(self, function: Callable[..., Any]) -> str:
        name = str(getattr(function, "__name__", type(function).__name__))
        name = f"{name} {len(self.functions)}" if name in self.functions else name
        self.functions[name] = function
        return name


def _file_content(value: Any, place: str) -> bytes:
    if isinstance(value, SavedFile):
        return value._file()
    file = io.BytesIO()
    if not isinstance(value, Mapping):
        np.save(file, as_floats(value, place))
    elif all(isinstance(key, (int, np.integer)) for key in value):
        np.savez(file, vectors=as_floats(list(value.values()), place), layers=list(value))
    else:
        arrays: dict[str, Any] = {str(key): as_floats(array, f"{place}.{key}") for key, array in value.items()}
        np.savez(file, **arrays)
    return file.getvalue()

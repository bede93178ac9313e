"""A run's arrays and results, in memory or in a folder."""

import functools
import itertools
import json
import operator
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from . import _native, _report
from ._arguments import Arguments
from ._arrays import Floats, LazyArray, widened
from ._batches import Batch, batches
from ._jobs import analyse
from ._values import plain, to_json
from .errors import PipelineError, RunError, without_scratch

if TYPE_CHECKING:
    import pandas


class Run(_report.Reportable):
    """What a pipeline gave: an array for each capture, and a result for each prompt.

    `run[name]` is a capture's array of `(frames, layers, width)`. A frame is one captured token, or one pooled prompt.
    """

    manifest: dict[str, Any]
    """What ran, and what each array's rows are, as in a run folder's `manifest.json`."""
    path: Path | None = None
    """The run's folder. None if the run is in memory."""
    sink_dir: Path | None = None
    """For a run in memory, the folder that its sink plugins wrote to, if it has any."""
    _labels: "pandas.Index | None" = None
    """The index of the table that the prompts came from."""

    def __getitem__(self, name: str) -> Floats:
        return cast(Floats, self._array(self._checked(name)))

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def keys(self) -> list[str]:
        """The names of the captures that have arrays."""
        return [name for name, info in self.manifest["captures"].items() if info["file"]]

    @functools.cached_property
    def results(self) -> list[dict[str, Any]]:
        """A dict for each prompt, in input order, as in `results.jsonl`."""
        return _lines(self._results())

    @property
    def metrics(self) -> dict[str, float]:
        """What follows from the scores, such as `accuracy`, and each SAE's `NAME.l0` and `NAME.explained_variance`."""
        return dict(self.manifest.get("metrics", {}))

    def ids(self, name: str) -> NDArray[np.int32]:
        """For a capture whose read-out has `top`, the token or the feature of each of its values."""
        if "top" not in self.manifest["captures"][self._checked(name)]:
            raise PipelineError(f"`{name}` has no ids, since its read-out has no `top`")
        return cast(NDArray[np.int32], self._array(f"{name}.ids"))

    def index(self, name: str) -> list[dict[str, Any]]:
        """For each frame of a capture, its `prompt`, `position`, `token_id`, `text` and `phase`."""
        info = self.manifest["captures"].get(name) or self.manifest["captures"][self._checked(name)]
        if not info["index"]:
            raise PipelineError(f"`{name}` was captured without its index")
        try:
            index = _lines(self._index(name))
        except ValueError as error:
            raise PipelineError(f"cannot read the index of `{name}`: {error}") from None
        if len(index) != info["shape"][0]:
            raise PipelineError(f"the index of `{name}` has {len(index)} lines for {info['shape'][0]} frames")
        if any(line["prompt"] > following["prompt"] for line, following in itertools.pairwise(index)):
            raise PipelineError(f"the index of `{name}` is not in the order of its frames; was it edited?")
        return index

    def split(self, name: str) -> list[Floats]:
        """A capture's frames for each prompt. A prompt that failed has none."""
        array, ends = self[name], self._ends(name).tolist()
        return [array[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def batches(
        self,
        name: str,
        size: int,
        *,
        layer: int | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        memory: int = 512 << 20,
    ) -> Iterator[Batch]:
        """Goes through a capture's frames once, `size` at a time, with about `memory` bytes of them held at once.

        The frames that are held are shuffled together, and come from a thousand or more random places of the run. With
        `layer`, which is one of the model's, only that layer is read. The same `seed` gives the same order again.
        """
        if operator.index(size) < 1 or operator.index(memory) < 1:
            raise PipelineError("`size` and `memory` must be at least 1")
        array, row = self[name], None if layer is None else self._row(name, layer)
        return batches(array, row, self._ends(name), size, np.random.default_rng(seed) if shuffle else None, memory)

    def to_pandas(self, name: str | None = None) -> "pandas.DataFrame":
        """A table with a row for each prompt or, given a capture's name, for each of its frames.

        The input's columns come first. An answer is in `generated_text`, and a frame's token in `token`. Any other of
        tapline's columns whose name the input has taken ends in `_tapline`. If each row of a pandas table was one
        prompt, the table of prompts has its index.
        """
        import pandas

        numbers = pandas.Index([result["prompt"] for result in self.results], name="prompt_number")
        inputs = pandas.DataFrame([result["columns"] for result in self.results], numbers)
        if name is None:
            names = {key: f"generated_{key}" for key in ("text", "token_ids", "tokens")}
            ours = pandas.DataFrame(self.results, numbers).rename(columns=names)
            table = _side_by_side(inputs, ours.drop(columns=["prompt", "columns", "id"]))
            return table if self._labels is None else table.set_axis(self._labels[numbers])
        index = self.index(name)
        ours = pandas.DataFrame(index).rename(columns={"text": "token", "prompt": "prompt_number"})
        return _side_by_side(inputs.loc[[line["prompt"] for line in index]].reset_index(drop=True), ours)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes a run folder, which must not exist, and returns its path. Shards are merged."""
        folder = _native.NewFolder(path)
        try:
            self._write(folder.path)
            return folder.finish(to_json(self.manifest))
        except OSError as error:
            raise RunError(f"cannot write {folder.path}: {error}") from error
        finally:
            folder.discard()

    def __repr__(self) -> str:
        counts, model = self.manifest["counts"], self.manifest["model"]["source"]
        facts = [f"{counts['prompts']:,} prompt{'s' * (counts['prompts'] != 1)} on {model}"]
        facts += [f"{counts['failed']:,} failed"] * bool(counts["failed"])
        facts += [f"{counts['usage']['generated']:,} tokens generated"] * bool(counts["usage"]["generated"])
        captures = self.manifest["captures"]
        facts += [f"{name!r} {tuple(captures[name]['shape'])} {captures[name]['dtype']}" for name in self]
        facts += [f"{name} {value:.4g}" for name, value in self.metrics.items()]
        facts += [f"in {self.path}"] * bool(self.path)
        return f"<tapline.Run of {', '.join(facts)}>"

    def _checked(self, name: str) -> str:
        if name not in self.keys():
            raise KeyError(f"the run saved no capture {name!r}; it has {self.keys()}")
        return name

    def _has_edited_results(self) -> bool:
        return "results" in self.__dict__ and self.results != _lines(self._results())

    def _row(self, name: str, layer: int) -> int:
        layers = [row["layer"] for row in self.manifest["captures"][name]["rows"]]
        wanted = layer + self.manifest["model"]["layers"] if layer < 0 else layer
        if layers.count(wanted) != 1:
            raise PipelineError(f"`{name}` has {layers.count(wanted)} rows of layer {layer}; its layers are {layers}")
        return layers.index(wanted)

    def _ends(self, name: str) -> NDArray[np.intp]:
        """For each prompt, the index after its last frame."""
        return np.cumsum([result["frames"][name][1] for result in self.results], dtype=np.intp)

    def _array(self, name: str) -> Any:
        """A capture's array, or with `NAME.ids` its ids."""
        raise NotImplementedError

    def _results(self) -> bytes:
        raise NotImplementedError

    def _index(self, name: str) -> bytes:
        raise NotImplementedError

    def _write(self, folder: Path) -> None:
        """Writes all files but the manifest."""
        raise NotImplementedError


class MemoryRun(Run):
    def __init__(self, collected: Any, sink_dir: Path | None, labels: Any) -> None:
        (manifest, self._result_lines, captures), self._labels = collected, labels
        self.manifest, self.sink_dir = json.loads(without_scratch(manifest)), sink_dir
        self._arrays = {name: widened(np.asarray(buffer)) for name, buffer, _, _ in captures}
        self._arrays |= {f"{name}.ids": np.asarray(ids) for name, _, ids, _ in captures if ids is not None}
        self._indexes = {name: index for name, _, _, index in captures}

    def _array(self, name: str) -> Any:
        return self._arrays[name]

    def _results(self) -> bytes:
        return bytes(self._result_lines)

    def _index(self, name: str) -> bytes:
        return bytes(self._indexes[name])

    def _write(self, folder: Path) -> None:
        files: dict[str, Any] = {"results.jsonl": self._result_lines}
        if self._has_edited_results():
            files["results.jsonl"] = b"".join(to_json(plain(it, "results")) + b"\n" for it in self.results)
        for name in self:
            info, array = self.manifest["captures"][name], self._arrays[name]
            files |= {_ids_file(info): self.ids(name)} if "top" in info else {}
            is_bf16 = info["dtype"] == "bf16"
            files[info["file"]] = (array.view(np.uint32) >> 16).astype(np.uint16) if is_bf16 else array
            files |= {info["index"]: self._indexes[name]} if info["index"] else {}
        for name, content in files.items():
            with (folder / name).open("xb") as file:
                np.save(file, content) if isinstance(content, np.ndarray) else file.write(content)
                file.flush()
                os.fsync(file.fileno())
        if self.sink_dir and (self.sink_dir / "plugins").is_dir():
            shutil.copytree(self.sink_dir / "plugins", folder / "plugins")

    def _folder(self, arguments: Arguments) -> str:
        return str(self.save(arguments.scratch("the run")))


class FolderRun(Run):
    def __init__(self, description: Mapping[str, Any]) -> None:
        self.manifest, self._folders = description["manifest"], [Path(it) for it in description["folders"]]
        self.path = self._folders[0] if len(self._folders) == 1 else Path(os.path.commonpath(self._folders))
        self._maps: dict[str, Any] = {}
        self._stamps = _stamps(self._folders)

    def __getstate__(self) -> dict[str, Any]:
        # Another process maps the files itself, where a pickled map would be a copy of all the values.
        return self.__dict__ | {"_maps": {}}

    def save(self, path: str | os.PathLike[str]) -> Path:
        if len(self._folders) == 1:
            return super().save(path)
        analyse("merge", {"shards": list(map(str, self._unedited())), "out": os.fspath(path)})
        return Path(path)

    def _array(self, name: str) -> Any:
        if name not in self._maps:
            info = self.manifest["captures"][name.removesuffix(".ids")]
            file = _ids_file(info) if name.endswith(".ids") else info["file"]
            parts = [_map(folder / file) for folder in self._opened()]
            self._maps[name] = parts[0] if len(parts) == 1 and parts[0].dtype != np.uint16 else LazyArray(parts)
        return self._maps[name]

    def _ends(self, name: str) -> NDArray[np.intp]:
        # The results of a corpus hold all of its tokens, which is too much to keep.
        return np.cumsum(_native.count_frames(self._opened(), name), dtype=np.intp)

    def _results(self) -> bytes:
        return _native.read_results(self._opened())

    def _index(self, name: str) -> bytes:
        return b"\n".join((folder / self.manifest["captures"][name]["index"]).read_bytes() for folder in self._opened())

    def _write(self, folder: Path) -> None:
        if folder.resolve().is_relative_to(self._folders[0].resolve()):
            raise PipelineError(f"a run cannot be saved inside its own folder, {self.path}")
        shutil.copytree(self._unedited()[0], folder, ignore=shutil.ignore_patterns(".resume"), dirs_exist_ok=True)

    def _folder(self, arguments: Arguments) -> str:
        if len(self._folders) > 1:
            raise PipelineError(f"{self.path} holds shards; join them with `save`, and open the new folder")
        return str(self._unedited()[0])

    def _opened(self) -> list[Path]:
        """Its folders, which are read only when needed and so must still be those that were opened."""
        if _stamps(self._folders) != self._stamps:
            raise PipelineError(f"{self.path} has been removed or replaced since it was opened; open it again")
        return self._folders

    def _unedited(self) -> list[Path]:
        if self._has_edited_results():
            raise PipelineError(f"`results` was edited, which does not change {self.path}; put new labels in a file")
        return self._opened()


def _ids_file(info: Mapping[str, Any]) -> str:
    return f"{info['file'].removesuffix('.npy')}.ids.npy"


def _stamps(folders: list[Path]) -> list[int | None]:
    manifests = [folder / "manifest.json" for folder in folders]
    return [manifest.stat().st_mtime_ns if manifest.exists() else None for manifest in manifests]


def _side_by_side(inputs: "pandas.DataFrame", ours: "pandas.DataFrame") -> "pandas.DataFrame":
    return inputs.join(ours.rename(columns={name: f"{name}_tapline" for name in inputs.columns}))


def _map(path: Path) -> NDArray[Any]:
    try:
        return cast(NDArray[Any], np.load(path, mmap_mode="r"))
    except ValueError as error:
        raise PipelineError(f"cannot read {path}, which may be cut short: {error}") from None


def _lines(lines: bytes) -> list[dict[str, Any]]:
    return [json.loads(line) for line in lines.splitlines() if line.strip()]

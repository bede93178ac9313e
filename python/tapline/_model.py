"""A loaded model."""

import difflib
import itertools
import json
import operator
import os
from collections.abc import Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from . import _folders, _native, _tokens
from . import keys as schema
from ._arguments import Arguments
from ._jobs import Job, close_at_exit
from ._progress import Bar
from ._prompts import Prompts
from ._run import MemoryRun, Run
from ._values import is_list, to_json
from .errors import PipelineError, RunError, warn

if TYPE_CHECKING:
    from typing_extensions import Unpack

_T = TypeVar("_T", bound=Generator[Any, None, Any])
_TOP_KEYS = list(schema.Pipeline.__annotations__)
_PROMPT_KEYS = list(schema.Prompts.__annotations__)


def load(
    source: str | os.PathLike[str],
    *,
    session: schema.Session | None = None,
    progress: bool = True,
    **keys: "Unpack[schema.LoadKeys]",
) -> "Model":
    """Loads a model, after downloading and importing it if need be.

    `source` is `ORG/REPO`, `ORG/REPO:Q4_K_M` or a URL on the Hugging Face hub, `ollama:NAME`, a GGUF file or a
    checkpoint's folder. The other arguments are a pipeline's keys under `model`, such as `weights` and `device`, and
    its `session`.
    """
    described = Arguments().convert({"model": {"source": source, **keys}, "session": session or {}}, "")
    return Model(Job(_native.load(to_json(described)), Bar(None) if progress else None).result())


class Model:
    """A model in memory, which `tapline.load` gives. Any number of threads can use it.

    Its methods take `prompts` as a text, a chat, a list of token ids, any iterable of those or of rows, a DataFrame
    or a `datasets` Dataset. Their other keywords are a pipeline's keys, such as `capture`, `generate` and `steer`, or
    the keys under its `prompts`, such as `template`, `chat` and `file`.
    """

    info: dict[str, Any]
    """Its `layers`, `width`, `vocab`, `context`, `architecture`, `device`, `sha256` and more."""

    def __init__(self, native: _native.Model) -> None:
        self._native, self._keys, self.info = native, json.loads(native.keys), json.loads(native.info)
        close_at_exit(self)

    @overload
    def run(
        self,
        prompts: Any = None,
        *,
        sweep: None = None,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        verify: int = 0,
        progress: bool = True,
        **keys: "Unpack[schema.RunKeys]",
    ) -> Run: ...

    @overload
    def run(
        self,
        prompts: Any = None,
        *,
        sweep: Mapping[str, Iterable[Any]],
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        verify: int = 0,
        progress: bool = True,
        **keys: "Unpack[schema.RunKeys]",
    ) -> _folders.Sweep: ...

    def run(
        self,
        prompts: Any = None,
        *,
        sweep: Mapping[str, Iterable[Any]] | None = None,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        verify: int = 0,
        progress: bool = True,
        **keys: "Unpack[schema.RunKeys]",
    ) -> Any:
        """Runs the prompts, and returns their arrays and results.

            run = model.run(["One prompt", "Another"], capture={"h": {"layers": "all"}})

        The run stays in memory. With `out`, `output.dir`, `resume`, `verify` or `sweep`, it is written to a folder as
        `tapline run` would write it, and that folder is opened.
        """
        pipeline, rows = self._pipeline(prompts, keys)
        output = pipeline.get("output")
        is_written = out or resume or verify or sweep is not None or isinstance(output, Mapping) and output.get("dir")
        given = rows
        if rows and (is_written or _needs_whole_input(pipeline)):
            if pipeline["prompts"].get("items") is not None:
                raise PipelineError("prompts.items: `items` cannot be used when the prompts are given")
            pipeline["prompts"]["items"], given = list(itertools.islice(rows.rows, _limit(pipeline, sweep))), None
        if is_written:
            flags = {"out": out, "resume": resume, "shard": None, "verify": verify}
            written = _folders.write(self._native, pipeline | {"sweep": sweep}, None, flags, progress)
            if rows and not _sweeps_prompts(sweep):
                for run in [written] if isinstance(written, Run) else written:
                    run._labels = rows.labels
            return written
        with Arguments() as arguments, self._start(arguments, arguments.pipeline(pipeline), given, progress) as job:
            kind, payload = job.receive()
            if kind == "done":
                return _finished(rows, *payload)
            # Only a job that has failed sends a batch, and its error is next.
            try:
                return job.receive()
            except RunError as error:
                error.partial = MemoryRun(payload, None, rows and rows.labels)
                raise

    def stream(
        self, prompts: Any = None, *, batch_size: int = 256, progress: bool = True, **keys: "Unpack[schema.RunKeys]"
    ) -> Generator[Run, None, None]:
        """Runs any number of prompts in bounded memory, and yields a small `Run` for each batch of them, in order.

        A batch has `batch_size` prompts, or fewer if its arrays reach 64 MiB. Prompts are read up to 2,304 ahead,
        and keep their numbers in the whole input. To end early, close the generator or drop it.
        """
        if operator.index(batch_size) < 1:
            raise PipelineError("`batch_size` must be at least 1")
        return _begun(self._batches(*self._pipeline(prompts, keys), batch_size, progress))

    def stream_tokens(self, prompts: Any = None, **keys: "Unpack[schema.RunKeys]") -> _tokens.TokenStream:
        """Generates, and yields a `Step` for each token as it is chosen, with that token's frames.

        for step in model.stream_tokens("Hello", chat=True, generate={"max_tokens": 40}):
            print(step.text, end="")
        """
        pipeline, rows = self._pipeline(prompts, keys)
        if pipeline.get("generate") is None:
            pipeline["generate"] = {}
        return _tokens.TokenStream(_begun(self._steps(pipeline, rows)))

    def tokenize(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """The ids that a text has as a prompt. `add_special` adds what the model expects around it, such as BOS."""
        return self._native.tokenize(text, add_special, parse_special)

    def tokens(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[str]:
        """Like `tokenize`, but gives each token's text. A character that spans tokens belongs to the last of them."""
        return self._native.pieces(self.tokenize(text, add_special=add_special, parse_special=parse_special))

    def decode(self, ids: int | Iterable[int]) -> str:
        """The text of one token or of several. Control tokens are spelled out."""
        return self._native.decode([operator.index(it) for it in np.atleast_1d(_listed(ids)).tolist()])

    def weight(self, name: str) -> NDArray[np.float32]:
        """A tensor of the GGUF by llama.cpp's name, dequantised. A matrix is `(outputs, inputs)`.

        It is as the file has it: no LoRA is added, and the rows of Llama's `attn_q` and `attn_k` are permuted.
        """
        return np.asarray(self._native.weight(name))

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The name and the shape of each tensor that `weight` can give."""
        return {name: tuple(shape) for name, shape in self._native.weight_shapes()}

    def close(self) -> None:
        """Frees the model's memory without waiting for the garbage collector. Its runs stay usable."""
        self._native.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a tapline.Model cannot be pickled or copied; call tapline.load in each process")

    def __repr__(self) -> str:
        return "<tapline.Model {source}: {architecture}, {layers} layers of width {width}, on {device}>".format_map(
            self.info
        )

    def _pipeline(self, prompts: Any, keys: Mapping[str, Any]) -> tuple[dict[str, Any], Prompts | None]:
        """Puts each keyword where a pipeline has it."""
        pipeline: dict[str, Any] = self._keys | {"prompts": {}}
        for key, value in keys.items():
            # The loader refuses an unknown key, and can suggest the right one if that stands beside it.
            known = key in _TOP_KEYS or key in _PROMPT_KEYS
            meant = key if known else next(iter(difflib.get_close_matches(key, _TOP_KEYS + _PROMPT_KEYS, 1)), key)
            if key == "model":
                raise PipelineError("model: its keys are given to `tapline.load`")
            if meant not in _TOP_KEYS + _PROMPT_KEYS:
                allowed = ", ".join(f"`{it}`" for it in schema.RunKeys.__annotations__)
                raise PipelineError(f"unknown key `{key}`; beside this method's own arguments, there are {allowed}")
            if key == "session" and isinstance(value, Mapping | None):
                pipeline[key] = pipeline[key] | dict(value or {})
            else:
                (pipeline["prompts"] if meant in _PROMPT_KEYS else pipeline)[key] = value
        return pipeline, None if prompts is None else Prompts(prompts, pipeline)

    def _start(self, arguments: Arguments, pipeline: Any, rows: Prompts | None, progress: bool, **how: Any) -> Job:
        bar = Bar(rows.count if rows else None) if progress else None
        described = {"pipeline": pipeline, "batch_size": None, "steps": False, "rows": rows and rows.take()} | how
        return Job(_native.stream(self._native, to_json(described)), bar, arguments.functions, rows)

    def _batches(self, keys: Any, rows: Prompts | None, size: int, progress: bool) -> Generator[Any, None, None]:
        with Arguments() as arguments:
            pipeline = arguments.pipeline(keys)
            yield None
            with self._start(arguments, pipeline, rows, progress, batch_size=operator.index(size)) as job:
                while (message := job.receive())[0] == "batch":
                    yield _finished(rows, message[1])
        last = _finished(rows, *message[1])
        if last.manifest["counts"]["prompts"]:
            yield last

    def _steps(self, keys: Any, rows: Prompts | None) -> Generator[Any, None, Run]:
        with Arguments() as arguments:
            pipeline = arguments.pipeline(keys)
            yield None
            with self._start(arguments, pipeline, rows, progress=False, steps=True) as job:
                while (message := job.receive())[0] != "done":
                    if message[0] == "step":
                        yield _tokens.step(message[1])
        return _finished(rows, *message[1])


def _begun(stream: _T) -> _T:
    """Runs a stream to its first `yield`, so that it has copied its arguments before their owner can change them."""
    next(stream)
    return stream


def _needs_whole_input(pipeline: Mapping[str, Any]) -> bool:
    """Whether all the prompts must be seen first: for a patch from their mean, or a pattern with the default `keys`."""
    patch = pipeline.get("patch")
    if isinstance(patch, Mapping) and isinstance(patch.get("from"), str) and patch["from"] == "mean":
        return True

    def mappings(values: Any) -> list[Any]:
        return [it for it in values if isinstance(it, Mapping)] if is_list(values) else []

    captures = pipeline.get("capture")
    captures = mappings(list(captures.values())) if isinstance(captures, Mapping) else []
    places = [place for it in captures if it.get("keys") is None for place in [it, *mappings(it.get("rows"))]]
    return any(isinstance(place.get("point"), str) and place["point"] == "attn_pattern" for place in places)


def _sweeps_prompts(sweep: Mapping[str, Any] | None) -> bool:
    return isinstance(sweep, Mapping) and any(str(key).startswith("prompts") for key in sweep)


def _limit(pipeline: Mapping[str, Any], sweep: Mapping[str, Any] | None) -> int | None:
    """The most rows that a run can use. The loader refuses a limit that is no count."""
    limit = pipeline["prompts"].get("limit")
    return int(limit) if isinstance(limit, (int, np.integer)) and limit > 0 and not _sweeps_prompts(sweep) else None


def _finished(rows: Prompts | None, collected: Any, sink_dir: Any = None) -> Run:
    run = MemoryRun(collected, sink_dir, rows and rows.labels)
    if failed := run.manifest["counts"]["failed"]:
        warn(f"{failed} of the prompts failed, and have no frames; see `error` in `run.results`")
    return run


def _listed(ids: Any) -> Any:
    return ids.tolist() if hasattr(ids, "tolist") else list(ids) if isinstance(ids, Iterable) else ids

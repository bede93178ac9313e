"""Running a pipeline into a folder, and opening folders."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _native
from ._arguments import Arguments
from ._jobs import Job
from ._progress import Bar
from ._report import Reportable
from ._run import FolderRun, Run
from ._values import to_json
from .errors import PipelineError, warn

if TYPE_CHECKING:
    import pandas

    from .keys import Pipeline

StrPath = str | os.PathLike[str]


class Sweep(Reportable):
    """The runs of a pipeline that has a `sweep`. Index it or iterate over it like a list."""

    points: list[dict[str, Any]]
    """For each run, the swept keys' `values`, its `dir` and its counts, as in `sweep.json`."""
    path: Path
    """The folder that holds the runs' folders."""

    def __init__(self, path: Path, points: list[dict[str, Any]], runs: list[Run]) -> None:
        self.path, self.points, self._runs = path, points, runs

    def __len__(self) -> int:
        return len(self._runs)

    def __getitem__(self, index: int) -> Run:
        return self._runs[index]

    def __iter__(self) -> Iterator[Run]:
        return iter(self._runs)

    def to_pandas(self) -> "pandas.DataFrame":
        """The tables of all the runs, one below the other, with a column for each swept key."""
        import pandas

        tables = [run.to_pandas() for run in self]
        for point, table in zip(self.points, tables, strict=True):
            for place, (key, value) in enumerate(point["values"].items()):
                table.insert(place, key, [value] * len(table), allow_duplicates=True)
        return pandas.concat(tables)

    def __repr__(self) -> str:
        return f"<tapline.Sweep of {len(self)} runs over {', '.join(self.points[0]['values'])}, in {self.path}>"

    def _folder(self, arguments: Arguments) -> str:
        return str(self.path)


def open(path: StrPath | Sequence[StrPath]) -> Any:
    """Opens a run folder, a folder of shards or a list of shards as a `Run`, or a sweep's folder as a `Sweep`.

    Arrays are memory-mapped and read-only, so opening reads none of their values.
    """
    paths = [Path(it).absolute() for it in ([path] if isinstance(path, (str, os.PathLike)) else path)]
    for it in paths:
        if not it.exists() and Path(f"{it}.partial").exists():
            raise PipelineError(f"{it} is unfinished; carry it on with resume=True, or open {it}.partial")
    found = json.loads(_native.describe_folder(paths))
    for warning in found["warnings"]:
        warn(warning)
    for described in found.get("runs", [found]):
        for caveat in described["caveats"]:
            warn(caveat)
    if "runs" not in found:
        return FolderRun(found)
    return Sweep(Path(os.path.commonpath(paths)), found["points"], [FolderRun(it) for it in found["runs"]])


def run(
    pipeline: "StrPath | Pipeline",
    *,
    out: StrPath | None = None,
    set: Mapping[str, Any] | None = None,
    resume: bool = False,
    shard: str | None = None,
    verify: int = 0,
    progress: bool = True,
) -> Any:
    """Does what `tapline run` does, and opens the folder: a `Run`, or a `Sweep` if the pipeline has a `sweep`.

    `pipeline` is a YAML file, or the same keys as a dict. `set` overrides keys by their dotted names, as in
    `{"capture.h.layers": [3]}`, and None removes one. `out`, `resume`, `shard` and `verify` are the command's flags.
    """
    return write(None, pipeline, set, {"out": out, "resume": resume, "shard": shard, "verify": verify}, progress)


def write(
    model: _native.Model | None, source: Any, overrides: Mapping[str, Any] | None, flags: dict[str, Any], progress: bool
) -> Any:
    with Arguments(keeps_arrays=True) as arguments:
        described = {"pipeline": arguments.pipeline(source, overrides)} | arguments.convert(flags, "")
        if flags["resume"] and arguments.functions:
            warn("resume=True cannot tell whether a `call` has changed, and keeps the rows that the earlier one gave")
        job = Job(_native.write(model, to_json(described)), Bar(None) if progress else None, arguments.functions)
        return open(job.result())

"""Linear probes and steering directions."""

import io
import os
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ._arguments import Arguments, SavedFile
from ._folders import StrPath
from ._jobs import analyse
from ._report import labelling
from ._run import Run
from .errors import PipelineError


class Probe(SavedFile):
    """A logistic probe of the best layer, trained on all frames: `sigmoid(weights @ row + bias)`.

    It can stand wherever a probe's file does: as a `vector` to steer with, as a plugin's file, and in a report.
    """

    layer: int | None
    weights: NDArray[np.float32]
    bias: float
    accuracy: float
    """That layer's, on held-out frames."""
    auc: float | None
    """The same for the area under the ROC curve. None if the test run has one class."""
    scores: list[dict[str, Any]]
    """For each layer, its `layer`, `accuracy`, `auc`, and the same with shuffled labels as `baseline`."""
    summary: dict[str, Any]
    """All that `tapline probe --json` prints."""

    def __init__(self, result: Any, content: bytes | None) -> None:
        super().__init__(content)
        self.summary, best, (weights, self.bias) = result
        self.scores, self.weights = self.summary["layers"], np.array(weights, np.float32)
        self.layer, self.accuracy, self.auc = (self.scores[best][key] for key in ("layer", "accuracy", "auc"))

    def predict(self, run: Run | StrPath, *, capture: str | None = None) -> list[dict[str, Any]]:
        """A dict for each prompt, with the `probability` of the positive class and the rest of `tapline predict`."""
        with Arguments() as arguments:
            request = {"run": _folder(run, arguments), "probe": arguments.file(self, "the probe"), "capture": capture}
            return list(analyse("predict", request))

    def __repr__(self) -> str:
        place = self.summary["capture"] + ("" if self.layer is None else f", layer {self.layer}")
        return f"<tapline.Probe for {self.summary['positive']!r} on {place}, with an accuracy of {self.accuracy:.3f}>"


class Direction(SavedFile):
    """A vector for each layer, pointing to the positive class. It can stand wherever a `vector` file does."""

    layers: list[int]
    vectors: NDArray[np.float32]
    """`(layers, width)`."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        with np.load(io.BytesIO(content)) as saved:
            self.layers, self.vectors = saved["layers"].tolist(), saved["vectors"]

    def __repr__(self) -> str:
        return f"<tapline.Direction of width {self.vectors.shape[1]} at the layers {self.layers}>"


def probe(
    run: Run | StrPath,
    label: str,
    *,
    capture: str | None = None,
    positive: str | float | bool | None = None,
    group: str | None = None,
    labels: StrPath | None = None,
    test: Run | StrPath | None = None,
    test_labels: StrPath | None = None,
    layer: int | None = None,
    folds: int = 5,
    l2: float = 1.0,
    seed: int = 0,
    out: StrPath | None = None,
) -> Probe:
    """Trains a logistic probe on each layer of a capture, and scores it by cross-validation or on a `test` run.

    `label` is the column of classes, and `positive` its positive value if that is not obvious. Prompts with the same
    value in the column `group` stay in one fold. These and the others are the flags of `tapline probe`.
    """
    if test_labels is not None and test is None:
        raise PipelineError("`test_labels` cannot be used without `test`")
    with Arguments() as arguments:
        saved = arguments.scratch("the probe")
        request = {
            "run": _folder(run, arguments),
            "capture": capture,
            "labelling": labelling(arguments, label, positive, group, labels),
            "test": None if test is None else _folder(test, arguments),
            "test_labels": test_labels,
            "options": {"layer": layer, "folds": folds, "l2": l2, "seed": seed},
            "out": out,
            "scratch": saved,
        }
        return Probe(analyse("probe", arguments.convert(request, "")), saved.read_bytes() if saved.exists() else None)


def direction(
    runs: Run | StrPath | Sequence[Run | StrPath],
    label: str | None = None,
    *,
    capture: str | None = None,
    positive: str | float | bool | None = None,
    group: str | None = None,
    labels: StrPath | None = None,
    method: Literal["mean", "pca"] = "mean",
    out: StrPath | None = None,
) -> Direction:
    """Finds the direction in which two classes differ at each layer: the difference of their means, or with `pca` the
    first principal component of the differences within each `group`.

    Without `label`, the classes are the prompts' `variants`, or else two runs: the positive and the negative one. `out`
    also writes an `.npz`, or a `.gguf` control vector. These are the flags of `tapline direction`.
    """
    with Arguments() as arguments:
        saved = arguments.scratch("direction.npz")
        request = {
            "runs": [_folder(it, arguments) for it in ([runs] if isinstance(runs, (Run, str, os.PathLike)) else runs)],
            "capture": capture,
            "labelling": labelling(arguments, "" if label is None else label, positive, group, labels),
            "method": method,
            "out": [saved] if out is None else [saved, out],
        }
        analyse("direction", arguments.convert(request, ""))
        return Direction(saved.read_bytes())


def _folder(run: Run | StrPath, arguments: Arguments) -> str:
    return run._folder(arguments) if hasattr(run, "_folder") else os.fspath(run)

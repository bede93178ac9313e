"""The HTML report of a run or a sweep."""

import html
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from ._arguments import Arguments
from ._jobs import analyse
from .errors import PipelineError

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._analysis import Probe


class ReportOptions(TypedDict, total=False):
    label: str
    positive: str | float | bool
    group: str
    labels: str | os.PathLike[str]
    capture: str
    probe: "Probe | str | os.PathLike[str]"


class Reportable:
    def report(self, path: str | os.PathLike[str], **options: "Unpack[ReportOptions]") -> Path:
        """Writes the page of `tapline report`, which must not exist, and returns its path.

        `label` is the column that colours the scatter plot, and is probed if it has two classes. `positive`, `group`
        and `labels` go with it, as in `tapline.probe`. `capture` shows only that one. `probe` shades tokens by its
        score.
        """
        label, probe = options.get("label"), options.get("probe")
        for key, value in options.items():
            if key not in ReportOptions.__annotations__:
                raise TypeError(f"unexpected keyword argument {key!r}; there are {list(ReportOptions.__annotations__)}")
            if key in ("positive", "group", "labels") and value is not None and label is None:
                raise PipelineError(f"`{key}` cannot be used without `label`")

        with Arguments() as arguments:
            labels = [options.get(key) for key in ("label", "positive", "group", "labels")]
            request = {
                "run": self._folder(arguments),
                "capture": options.get("capture"),
                "labelling": None if label is None else labelling(arguments, *labels),
                "probe": None if probe is None else arguments.file(probe, "the probe"),
                "out": os.fspath(path),
            }
            analyse("report", request)
        return Path(path)

    def show(self, *, height: int = 800, **options: "Unpack[ReportOptions]") -> None:
        """Draws the report in a notebook, `height` pixels high. The options are those of `report`."""
        from IPython.display import display

        with Arguments() as arguments:
            page = self.report(arguments.scratch("report.html"), **options).read_text(encoding="utf-8")
        # The frame keeps the page's styles and its script apart from the notebook's.
        style = f"width: 100%; height: {int(height)}px; border: 0"
        frame = f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
        display({"text/html": frame, "text/plain": f"{self!r}\nA notebook shows its report here."}, raw=True)

    def _folder(self, arguments: Arguments) -> str:
        """A folder that holds it, at least as long as the files of `arguments` last."""
        raise NotImplementedError


def labelling(arguments: Arguments, label: Any = "", positive: Any = None, group: Any = None, file: Any = None) -> Any:
    """The arguments that say which class and which group each prompt is in."""
    for key, column in (("label", label), ("group", group)):
        if not isinstance(column, str | None):
            raise PipelineError(f"`{key}` is the name of a column; give the prompts as rows that have it")
    if not isinstance(file, str | os.PathLike | None):
        raise PipelineError("`labels` is a file of labels; to label prompts in Python, give them as rows with a column")
    positive = None if positive is None else str(positive)
    return {"label": label, "positive": positive, "group": group, "file": arguments.convert(file, "labels")}

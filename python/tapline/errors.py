"""tapline's exceptions and warnings. Their messages are the command's, with Python's arguments in place of flags."""

import os
import re
import sys
import tempfile
import warnings
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._run import Run

# The folders of files that stand in for arrays and for runs in memory begin with this. Messages leave them out.
SCRATCH_PREFIX = "tapline-scratch-"

_PYTHON_TERMS = [
    # The place of a problem in a pipeline that has no file. With a file, it is as in `pipeline.yaml:7: `.
    (r"^pipeline(\.(?!\S*:\d+: )|: )", ""),
    (r"^--set:\d+: ", "set: "),
    (r"add: --out (.*) --resume --set on_error=skip$", r"pass out='\1', resume=True, with `on_error` set to 'skip'"),
    (r"add: --out (.*) --resume$", r"pass out='\1', resume=True"),
    (r"--method pca", "method='pca'"),
    (r"`?--resume\b`?", "resume=True"),
    (
        r"(?<![\w-])`?--(capture|folds|group|l2|labels?|layer|out|positive|probe|set|shard|test|verify)(?![\w-])`?",
        r"`\1`",
    ),
    (r"`tapline merge`", "`tapline.open(SHARDS).save(FOLDER)`"),
]


class PipelineError(ValueError):
    """The pipeline or the call is wrong."""


class RunError(RuntimeError):
    """A run failed, as on a prompt that is too long, a download that broke off or a full disk."""

    partial: "Run | None" = None
    """If `Model.run` failed, the prompts before the first unfinished one, or None if there were none."""


class TaplineWarning(UserWarning):
    """A result may mislead, as when some prompts failed, or a probe is used on another model than its own."""


def without_scratch(text: str) -> str:
    """Shortens the path of each file that stands in for an argument to that argument's name."""
    if SCRATCH_PREFIX not in text:
        return text
    return re.sub(re.escape(os.path.join(tempfile.gettempdir(), SCRATCH_PREFIX)) + r"\w+/", "", text)


def in_python_terms(message: str) -> str:
    for pattern, replacement in _PYTHON_TERMS:
        message = re.sub(pattern, replacement, message)
    return without_scratch(message)


def exception(message: str, is_usage: bool) -> Exception:
    """The extension module calls this for each of its errors."""
    return (PipelineError if is_usage else RunError)(in_python_terms(message))


def warn(message: str) -> None:
    """Warns, in the name of the user's line that called tapline."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(in_python_terms(message), TaplineWarning, stacklevel=level)

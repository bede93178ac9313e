"""Python's end of a job: it answers the job's questions on the calling thread, and stops the job when it is left."""

import atexit
import json
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from . import _backends, _call, _native
from ._progress import Bar
from ._prompts import Prompts
from ._values import to_json
from .errors import PipelineError, RunError, warn

# The longest wait without a look at Ctrl-C, in seconds.
_POLL = 0.05
# How long a job is given to end. One that takes longer, such as the loading of a large model, ends in the background.
_PATIENCE = 0.7
_PATIENCE_AT_EXIT = 30.0

# A job that is dropped ends by itself. One that has been told to end, and is slow to, is kept for the wait at exit.
_unfinished: "weakref.WeakSet[_native.Job]" = weakref.WeakSet()
_ending: list[_native.Job] = []
_models: "weakref.WeakSet[Any]" = weakref.WeakSet()

_backends.register()


class Job:
    """Use it in a `with` statement."""

    def __init__(
        self,
        job: _native.Job,
        bar: Bar | None = None,
        functions: Mapping[str, Callable[..., Any]] | None = None,
        prompts: Prompts | None = None,
    ) -> None:
        self._job, self._bar, self._functions, self._prompts = job, bar, functions or {}, prompts
        self._is_done = False
        # Until when it may take to end, once it has been told to.
        self._deadline: float | None = None
        _unfinished.add(job)

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        patience = _PATIENCE if self._deadline is None else max(0.0, self._deadline - time.monotonic())
        if self._is_done or self._job.stop(patience):
            _unfinished.discard(self._job)
        else:
            _ending[:] = [*(job for job in _ending if not job.stop(0)), self._job]
        if self._bar:
            self._bar.close()

    def receive(self) -> tuple[str, Any]:
        """Waits for a `batch`, a `step`, or the result, whose kind is `done`."""
        while True:
            try:
                kind, payload = self._job.receive(_POLL) or ("", None)
                self._is_done = kind == "done"
            finally:
                for warning in self._job.take_warnings():
                    warn(warning)
            if self._bar and self._bar.is_due() and (activity := self._job.activity()):
                self._bar.show(*activity)
            if kind == "call":
                self._job.reply(_call.answer(self._functions, payload))
            elif kind == "rows" and self._prompts:
                self._job.reply(to_json(self._prompts.take()))
            elif kind:
                if self._bar:
                    self._bar.clear_line()
                return kind, payload

    def result(self) -> Any:
        """Waits for a job that has nothing to tell but its result."""
        with self:
            try:
                return self.receive()[1]
            except KeyboardInterrupt as interrupt:
                interrupt.args = self._last_words()
                raise

    def _last_words(self) -> tuple[str, ...]:
        """Ends the job, and returns its error, which says where an interrupted run is and how to resume it."""
        self._deadline = time.monotonic() + _PATIENCE
        try:
            while not self._is_done and time.monotonic() < self._deadline:
                self._job.abort()
                self._is_done = (self._job.receive(_POLL) or ("",))[0] == "done"
        except (PipelineError, RunError) as error:
            return error.args
        return ()


def analyse(kind: str, request: Mapping[str, Any]) -> Any:
    """Does one of the jobs that need no model."""
    return json.loads(Job(_native.analyse(to_json({kind: request}))).result())


def close_at_exit(model: Any) -> None:
    _models.add(model)


@atexit.register
def _end_all() -> None:
    """Ends the jobs and frees the models while llama.cpp and the GPU's driver are still whole."""
    for job in list(_unfinished):
        job.stop(_PATIENCE_AT_EXIT)
    for model in list(_models):
        model.close()

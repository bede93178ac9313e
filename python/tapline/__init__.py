"""Exact hidden states from language models running on llama.cpp.

    model = tapline.load("hf:openai-community/gpt2")
    run = model.run(["One prompt", "Another"], capture={"h": {"layers": "all"}})
    run["h"]  # (frames, layers, width)

The manual's page on Python has the rest.
"""

import importlib
from typing import TYPE_CHECKING

from ._native import VERSION as __version__
from .errors import PipelineError, RunError, TaplineWarning

if TYPE_CHECKING:
    from . import keys as keys
    from ._analysis import Direction as Direction
    from ._analysis import Probe as Probe
    from ._analysis import direction as direction
    from ._analysis import probe as probe
    from ._arrays import LazyArray as LazyArray
    from ._batches import Batch as Batch
    from ._call import At as At
    from ._folders import Sweep as Sweep
    from ._folders import open as open
    from ._folders import run as run
    from ._model import Model as Model
    from ._model import load as load
    from ._run import Run as Run
    from ._tokens import Step as Step
    from ._tokens import TokenStream as TokenStream
else:
    # These are imported when first used, so that the `tapline` command starts without NumPy.
    _MODULES = {
        "_analysis": ["Direction", "Probe", "direction", "probe"],
        "_arrays": ["LazyArray"],
        "_batches": ["Batch"],
        "_call": ["At"],
        "_folders": ["Sweep", "open", "run"],
        "_model": ["Model", "load"],
        "_run": ["Run"],
        "_tokens": ["Step", "TokenStream"],
    }

    def __getattr__(name: str) -> object:
        if name == "keys":
            return importlib.import_module(".keys", __name__)
        for module, names in _MODULES.items():
            if name in names:
                return globals().setdefault(name, getattr(importlib.import_module(f".{module}", __name__), name))
        raise AttributeError(f"module 'tapline' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "open"]


# `open` is left out, so that `from tapline import *` does not hide Python's own.
__all__ = [
    "At",
    "Batch",
    "Direction",
    "LazyArray",
    "Model",
    "PipelineError",
    "Probe",
    "Run",
    "RunError",
    "Step",
    "Sweep",
    "TaplineWarning",
    "TokenStream",
    "__version__",
    "direction",
    "keys",
    "load",
    "probe",
    "run",
]

"""Finds the GPU backends, each of which is a wheel of its own."""

import importlib.machinery
import os
import sys

from . import _native


def register() -> None:
    """Tells tapline where the installed backends are. It loads them with its first model."""
    # Python searches the working folder too, from which tapline never loads a library.
    folders = [folder for folder in sys.path if os.path.isabs(folder) and not _is_working_folder(folder)]
    for package in ("tapline_cuda", "tapline_vulkan"):
        found = importlib.machinery.PathFinder.find_spec(package, folders)
        for folder in (found and found.submodule_search_locations) or []:
            _native.add_backend_folder(os.path.join(folder, "lib"))


def _is_working_folder(folder: str) -> bool:
    return os.path.isdir(folder) and os.path.samefile(folder, ".")

"""How families.py measures a difference, and reports one that has no measure."""

from typing import Any

import numpy as np


class MismatchError(Exception):
    """tapline refused the case, or got something other than a row wrong."""


def errors(found: Any, expected: Any) -> Any:
    if found.shape != expected.shape:
        raise MismatchError(f"an array has the shape {found.shape} instead of {expected.shape}")
    return np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)

"""Python's values as JSON."""

import dataclasses
import datetime
import decimal
import enum
import json
import math
import os
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from .errors import PipelineError

# A value that contains itself gets here too.
MAX_DEPTH = 64


def plain(value: Any, place: str, depth: int = 0) -> Any:
    """Converts a value of a row to JSON's types. NaN and pandas's missing values become None."""
    if value is None or isinstance(value, (str, int)) and not isinstance(value, enum.Enum):
        return value
    if isinstance(value, float):
        if math.isinf(value):
            raise PipelineError(f"{place}: {value} cannot be stored in a result; give it as text")
        return None if math.isnan(value) else value
    if depth > MAX_DEPTH:
        raise PipelineError(f"{place[:200]}: the values are nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, Mapping):
        return {str(key): plain(item, f"{place}.{key}", depth + 1) for key, item in value.items()}
    if is_list(value):
        return [plain(item, place, depth + 1) for item in value]
    return plain(simpler(value, place), place, depth + 1)


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes, bytearray))


def simpler(value: Any, place: str) -> Any:
    """Takes a value of none of JSON's types one step closer to them."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, (datetime.timedelta, decimal.Decimal, uuid.UUID)):
        return str(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    # Arrow's scalars.
    if hasattr(value, "as_py"):
        return value.as_py()
    # Arrays, tensors and their scalars.
    if hasattr(value, "tolist"):
        return value.tolist()
    raise PipelineError(f"{place}: a value of the type {type(value).__name__} cannot be used here")


def to_json(value: Any) -> bytes:
    """Writes a value that has only JSON's types."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except UnicodeEncodeError as error:
        around = error.object[max(0, error.start - 30) : error.end + 10]
        raise PipelineError(f"a text has a lone surrogate, which is no character: {around!r}") from None

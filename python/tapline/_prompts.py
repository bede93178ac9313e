"""Prompts in any of Python's forms, as rows."""

import itertools
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from typing import Any

from ._values import is_list, plain
from .errors import PipelineError

# So many rows go to a job at a time.
_ROWS = 256
# With one of these keys, a list of dicts is a list of rows, even if they look like messages.
_KEYS_OF_ROWS = ("template", "variants", "messages", "id")
_KEYS_OF_MESSAGES = {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content", "thinking"}


class Prompts:
    """Reads prompts only as they are needed."""

    def __init__(self, prompts: Any, pipeline: Mapping[str, Any]) -> None:
        keys, generate = pipeline["prompts"], pipeline.get("generate")
        items = _items(prompts, any(keys.get(key) is not None for key in _KEYS_OF_ROWS))
        has_samples = isinstance(generate, Mapping) and generate.get("samples") is not None
        is_one_to_one = keys.get("variants") is None and keys.get("window") is None and not has_samples
        # A pandas table's labels, by which its owner's assignments will be aligned.
        self.labels = prompts.index if hasattr(prompts, "iloc") and is_one_to_one else None
        # The number of prompts, if that is the number of rows.
        self.count = len(items) if isinstance(items, Sized) and is_one_to_one and keys.get("limit") is None else None
        self.rows = (_row(item, number) for number, item in enumerate(_each(items)))

    def take(self) -> dict[str, Any]:
        """The next rows, as the extension module takes them."""
        rows = list(itertools.islice(self.rows, _ROWS))
        return {"rows": rows, "is_last": len(rows) < _ROWS}


def _items(prompts: Any, are_rows: bool) -> Iterable[Any]:
    """Puts a single prompt into a list, and refuses what could mean several things."""
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, os.PathLike):
        raise PipelineError("prompts: to read a file, pass it as `file=`")
    if isinstance(prompts, Mapping):
        advice = "put one row in a list, make a DataFrame of columns, or choose one of a data set's splits"
        raise PipelineError(f"prompts: a mapping could mean several things; {advice}")
    if isinstance(prompts, Set):
        raise PipelineError("prompts: a set has no order, so its rows could not be told apart; pass a list")
    if isinstance(prompts, (bytes, bytearray)) or not (hasattr(prompts, "__iter__") or hasattr(prompts, "__getitem__")):
        raise PipelineError(f"prompts: expected a text, or any number of texts, rows or chats, not {_kind(prompts)}")
    if hasattr(prompts, "with_format") and getattr(prompts, "format", {}).get("type") in ("pandas", "arrow", "polars"):
        prompts = prompts.with_format(None, prompts.format["columns"])
    if getattr(prompts, "ndim", None) == 1 and not hasattr(prompts, "iloc"):
        prompts = prompts.tolist()
    if isinstance(prompts, (list, tuple)) and prompts and not are_rows:
        is_chat = all(_is_message(item) for item in prompts)
        if is_chat or all(_is_id(item) for item in prompts):
            return [prompts]
    items: Iterable[Any] = prompts
    return items


def _each(items: Any) -> Iterator[Any]:
    """Tables would give their columns if they were iterated over."""
    if hasattr(items, "iloc") and hasattr(items, "columns"):
        if not items.columns.is_unique:
            raise PipelineError(f"prompts: two columns are named `{items.columns[items.columns.duplicated()][0]}`")
        for start in range(0, len(items), _ROWS):
            yield from items.iloc[start : start + _ROWS].to_dict("records")
    elif hasattr(items, "iter_rows"):
        yield from items.iter_rows(named=True)
    elif hasattr(items, "to_batches"):
        for batch in items.to_batches(_ROWS):
            yield from batch.to_pylist()
    elif hasattr(items, "to_pylist"):
        yield from items.to_pylist()
    else:
        yield from items


def _row(item: Any, number: int) -> Any:
    if isinstance(item, str):
        return {"text": item}
    place = f"prompts.{number}"
    if hasattr(item, "_asdict"):
        item = item._asdict()
    row = plain(item, place)
    if isinstance(row, dict):
        return row
    if is_list(row) and all(_is_id(value) for value in row):
        return {"token_ids": row}
    if is_list(row) and all(isinstance(value, dict) for value in row):
        return {"messages": row}
    if row is None:
        # It fails as an empty cell of a file does, so `on_error` applies.
        return {"text": None}
    raise PipelineError(
        f"{place}: expected a text, a row, a list of messages or a list of token ids, not {_kind(item)}"
    )


def _is_message(item: Any) -> bool:
    return isinstance(item, Mapping) and "role" in item and item.keys() <= _KEYS_OF_MESSAGES


def _is_id(item: Any) -> bool:
    return isinstance(item, numbers.Integral) and not isinstance(item, bool)


def _kind(value: Any) -> str:
    return f"this {type(value).__name__}"

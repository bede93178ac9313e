"""Reads the pipeline's JSON Schema, and prints python/tapline/keys.py. `make python-keys` runs it."""

import json
import keyword
import subprocess
import sys
import textwrap
from typing import Any

HEADER = '''"""A pipeline's keys as types, for editors and type checkers.

`make python-keys` generates this file from `tapline schema`, and a test fails if it is out of date.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypedDict

if TYPE_CHECKING:
    from numpy import float32
    from numpy.typing import ArrayLike, NDArray
    from typing_extensions import Required

    from ._analysis import Direction, Probe
    from ._call import At

    # A file's path, or what would be saved in it.
    File = str | PathLike[str] | ArrayLike | Direction | Probe | Mapping[Any, Any]
'''

# The keys for which Python has more to give than YAML does.
PYTHON_TYPES = {
    ("Steer", "vector"): "File",
    ("ReadoutProject", "project"): "File",
    ("Plugin", "files"): "Mapping[str, File]",
    ("StageLogitBias", "logit_bias"): "Mapping[Any, float | str]",
    ("Output", "checkpoint"): "str | Literal[False]",
}
PATH_KEYS = {"source", "sae", "file", "dir", "projector", "lora"}
CALL = {
    "python": "Callable[[NDArray[float32], At], Any]",
    "description": "Instead of `vector`: a function from `(tokens, width)` rows and their place to new rows.",
}
SCALARS = {"integer": "int", "number": "float", "boolean": "bool", "null": "None"}


class Writer:
    def __init__(self, schema: dict[str, Any]) -> None:
        self.definitions: dict[str, Any] = schema["definitions"]
        self.classes: dict[str, str] = {}

    def types(self, schema: Any, name: str) -> list[str]:
        """The alternatives that a schema allows. `name` is for a class that it may need."""
        if schema is True:
            return ["Any"]
        if "python" in schema:
            return [schema["python"]]
        if "$ref" in schema:
            target = schema["$ref"].rpartition("/")[2]
            return self.types(self.definitions[target], target.removesuffix("Spec"))
        if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            # Each mapping among an enum's choices has one key.
            suffixes = ["".join(it.get("properties", "")).title().replace("_", "") for it in choices]
            return [
                it for choice, suffix in zip(choices, suffixes, strict=True) for it in self.types(choice, name + suffix)
            ]
        if "const" in schema or "enum" in schema:
            return [json.dumps(word) for word in schema.get("enum") or [schema["const"]]]
        kinds = schema.get("type", [])
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if "string" in kinds:
            # The schema lets text be a number too, which only YAML needs.
            return ["str", "None"] if "null" in kinds else ["str"]
        return [self.of_kind(kind, schema, name) for kind in kinds] or ["Any"]

    def of_kind(self, kind: str, schema: Any, name: str) -> str:
        if kind == "array":
            return f"Sequence[{self.union(schema['items'], name)}]"
        if kind == "object" and "properties" in schema:
            return self.define(name, schema)
        if kind == "object":
            return f"Mapping[str, {self.union(schema['additionalProperties'], name)}]"
        return SCALARS[kind]

    def union(self, schema: Any, name: str) -> str:
        types = list(dict.fromkeys(self.types(schema, name)))
        words = [it for it in types if it.startswith('"')]
        others = sorted((it for it in types if it not in words), key=lambda it: it == "None")
        return " | ".join([f"Literal[{', '.join(words)}]"] * bool(words) + others)

    def define(self, name: str, schema: Any) -> str:
        fields = {}
        for key, value in schema["properties"].items():
            annotation = PYTHON_TYPES.get((name, key)) or self.union(value, name + key.title())
            if key in PATH_KEYS or (name, key) == ("Chat", "template"):
                annotation = annotation.replace("str", "str | PathLike[str]")
            is_required = key in schema.get("required", [])
            fields[key] = (f"Required[{annotation}]" if is_required else annotation, value.get("description"))
        # A class cannot have a key that is one of Python's keywords, but its base can.
        keywords = {key: fields.pop(key)[0] for key in list(fields) if keyword.iskeyword(key)}
        if keywords:
            self.classes[f"_{name}"] = f'_{name} = TypedDict("_{name}", {keywords!r}, total=False)'
        lines = [
            f"class {name}({f'_{name}' if keywords else 'TypedDict'}, total=False):",
            *docstring(schema.get("description")),
        ]
        for key, (annotation, description) in fields.items():
            lines += [f"    {key}: {annotation}", *docstring(description)]
        self.classes[name] = "\n".join(lines)
        return name


def docstring(text: str | None) -> list[str]:
    return textwrap.wrap(f'"""{text}"""', 120, initial_indent=" " * 4, subsequent_indent=" " * 4) if text else []


def main() -> None:
    schema = json.load(sys.stdin)
    schema["definitions"]["SteerSpec"]["properties"]["call"] = CALL
    writer = Writer(schema)
    writer.define("Pipeline", schema)

    def without(keys: dict[str, Any], *left_out: str) -> dict[str, Any]:
        return {key: value for key, value in keys.items() if key not in left_out}

    model, prompts = (schema["definitions"][it]["properties"] for it in ("ModelSpec", "PromptsSpec"))
    top = without(schema["properties"], "model", "prompts", "sweep")
    writer.define(
        "LoadKeys", {"description": "The keywords of `tapline.load`.", "properties": without(model, "source")}
    )
    writer.define("RunKeys", {"description": "The keywords of `Model.run`.", "properties": top | prompts})
    source = "\n\n\n".join([HEADER, *writer.classes.values()])
    subprocess.run(["ruff", "format", "--no-cache", "--stdin-filename", __file__], input=source, text=True, check=True)


if __name__ == "__main__":
    main()

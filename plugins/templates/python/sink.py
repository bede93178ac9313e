"""A tapline sink: writes the norm of each frame's rows. wit/plugin.wit explains each call."""

import json
import math
from array import array
from typing import TextIO

from componentize_py_types import Err
from wit_world import exports
from wit_world.imports import host

# Each call gets a new `self`, so state lives here.
settings = {"file": "norms.jsonl"}
rows: dict[str, int] = {}
files: dict[str, TextIO] = {}


class Sink(exports.Sink):
    def open(self, config: str) -> None:
        given = json.loads(config)
        if unknown := given.keys() - settings.keys():
            raise Err(f"unknown keys: {sorted(unknown)}")
        settings.update(given)
        rows.update({capture.name: len(capture.layers) for capture in host.captures()})
        files["norms"] = open(f"/output/{settings['file']}", "w")

    def write(self, prompt: host.Prompt, frame: host.Frame) -> None:
        name = frame.capture()
        # Bytes cross into Python in one copy, and floats one by one.
        norms = [math.hypot(*array("f", frame.row_bytes(row))) for row in range(rows[name])]
        line = {"prompt": prompt.number(), "capture": name, "text": frame.text(), "norms": norms}
        print(json.dumps(line), file=files["norms"])

    def finish(self, prompt: host.Prompt) -> None:
        pass

    def close(self) -> None:
        files["norms"].close()

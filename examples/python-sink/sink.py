"""Attaches to each prompt's result the feature with the largest magnitude in each capture.

Build it with `tapline plugin build examples/python-sink`.
"""

import json
from array import array

from componentize_py_types import Err
from wit_world import exports
from wit_world.imports import host

# Each call gets a new `self`, so state lives here.
captures: dict[str, host.CaptureInfo] = {}
largest: dict[str, tuple[float, int, int | None]] = {}


class Sink(exports.Sink):
    def open(self, config: str) -> None:
        if json.loads(config):
            raise Err("this plugin takes no configuration")
        captures.update({capture.name: capture for capture in host.captures()})

    def write(self, prompt: host.Prompt, frame: host.Frame) -> None:
        name = frame.capture()
        magnitudes = list(map(abs, array("f", frame.values_bytes())))
        magnitude = max(magnitudes)
        if name not in largest or magnitude > largest[name][0]:
            largest[name] = (magnitude, magnitudes.index(magnitude), frame.position())

    def finish(self, prompt: host.Prompt) -> None:
        for name, (magnitude, index, position) in largest.items():
            row, feature = divmod(index, captures[name].width)
            layer = captures[name].layers[row]
            found = {"layer": layer, "feature": feature, "position": position, "magnitude": magnitude}
            prompt.attach(json.dumps({name: found}))
        largest.clear()

    def close(self) -> None:
        pass

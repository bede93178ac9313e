"""A tapline selector: picks the tokens that contain a text. wit/plugin.wit explains each call."""

import json

from componentize_py_types import Err
from wit_world import exports
from wit_world.exports.selector import Options
from wit_world.imports import host

# Each call gets a new `self`, so state lives here.
settings = {"contains": "."}


class Selector(exports.Selector):
    def open(self, config: str) -> Options:
        given = json.loads(config)
        if unknown := given.keys() - settings.keys():
            raise Err(f"unknown keys: {sorted(unknown)}")
        settings.update(given)
        return Options(generated=False, reads_frames=False)

    def select(self, prompt: host.Prompt) -> list[int]:
        return [position for position, text in enumerate(prompt.tokens()) if settings["contains"] in text]

    # With `reads_frames=True`, these two can drop frames by their values.
    def keep(self, prompt: host.Prompt, frame: host.Frame) -> bool:
        return True

    def retain(self, prompt: host.Prompt) -> list[int] | None:
        return None

    def finish(self, prompt: host.Prompt) -> None:
        pass

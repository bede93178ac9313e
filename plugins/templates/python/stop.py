"""A tapline stop condition: halts after a number of words. wit/plugin.wit explains each call.

To judge by hidden states, call `host.watch` in `open`, and in `check` use `token.frame` in a `with`.
"""

import json
from collections import Counter

from componentize_py_types import Err
from wit_world import exports
from wit_world.imports import host

# Each call gets a new `self`, so state lives here.
settings = {"words": 3}
# Several prompts generate at once, so state is kept by the prompt's number.
checked: Counter[int] = Counter()


class Stop(exports.Stop):
    def open(self, config: str) -> None:
        given = json.loads(config)
        if unknown := given.keys() - settings.keys():
            raise Err(f"unknown keys: {sorted(unknown)}")
        settings.update(given)

    def check(self, prompt: host.Prompt, token: host.Token) -> str | None:
        checked[prompt.number()] += 1
        most = settings["words"]
        return f"more than {most} words" if len(token.answer().split()) > most else None

    def finish(self, prompt: host.Prompt) -> None:
        prompt.attach(json.dumps({"checked": checked.pop(prompt.number())}))

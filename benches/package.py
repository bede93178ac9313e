"""Times the Python package for python.rs: one run if the request has prompts, and else many small ones."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import tapline

request = json.loads(Path(sys.argv[1]).read_text())
model = tapline.load(request["source"], gpu_layers=0, session={"threads": request["threads"]})


def timed(prompts: Any, keys: Any) -> tuple[float, Any]:
    clock = time.perf_counter()
    array = model.run(prompts, **keys)["x"]
    return time.perf_counter() - clock, array


if "prompts" in request:
    seconds, array = timed(request["prompts"], request["keys"])
    np.save(request["out"], array)
    print(json.dumps({"once": seconds}))
else:
    steerings = {
        "plain": {},
        "with a function": {"s": {"layers": 0, "call": lambda rows, _: rows * 2}},
        "with a vector": {"s": {"layers": 0, "vector": np.ones(model.info["width"])}},
    }
    # The session that a large job leaves behind must not slow the small ones down.
    model.run([[1000 + it] * 2000 for it in range(4)], capture={"x": {"layers": 0}})
    calls = {name: {"capture": {"x": {"layers": 0}}, "steer": steer} for name, steer in steerings.items()}
    print(json.dumps({name: [timed("Hello", keys)[0] for _ in range(300)] for name, keys in calls.items()}))

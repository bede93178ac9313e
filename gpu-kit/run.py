#!/usr/bin/env python3
"""Measures tapline on this machine's GPU against Transformers, and prints one table. See README.md."""

import argparse
import functools
import gc
import json
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import checkpoints
import families
import family_cases
import numpy as np
import ours
import table
import theirs
import torch
import transformers
import workloads


class OutOfTimeError(Exception):
    pass


class Steps:
    """Runs each step once, and keeps its result on disk so that a later call goes on from there."""

    def __init__(self, work: Path, minutes: float, report: Callable[[dict[str, Any]], Any]) -> None:
        self.report = report
        self.file = work / "results.json"
        earlier = json.loads(self.file.read_text()) if self.file.exists() else {}
        self.results: dict[str, Any] = {name: it for name, it in earlier.items() if "failure" not in it}
        self.deadline = time.monotonic() + 60 * minutes

    def run(self, name: str, step: Callable[[], Any]) -> bool:
        """Returns whether the step has succeeded. A failure is recorded, and does not stop the steps after it."""
        if name not in self.results:
            if time.monotonic() > self.deadline:
                raise OutOfTimeError
            print(name, file=sys.stderr, flush=True)
            try:
                self.results[name] = step() or {}
            except Exception as error:
                traceback.print_exc()
                self.results[name] = {"failure": f"{type(error).__name__}: {error}"}
            self.file.with_suffix(".new").write_text(json.dumps(self.results, indent=1))
            self.file.with_suffix(".new").replace(self.file)
            self.report(self.results)
        return "failure" not in self.results[name]


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def make_checkpoint(name: str, arguments: argparse.Namespace, steps: Steps) -> bool:
    folder, tokenizer = arguments.work / name / "checkpoint", ours.KIT / "tokenizer"
    return steps.run(f"{name}/checkpoint", lambda: checkpoints.make(name, folder, tokenizer, arguments.torch_device))


def inspect(arguments: argparse.Namespace) -> Any:
    return json.loads(ours.ask("inspect", "checkpoint", "--json", folder=arguments.work / checkpoints.SMALLEST))


def check_variants(arguments: argparse.Namespace, steps: Steps) -> None:
    """Servers have instruction sets that our machines lack. This also shows, before the build, that both sides run."""
    folder = arguments.work / checkpoints.SMALLEST
    workload = workloads.all_for(checkpoints.SHAPES[checkpoints.SMALLEST], 0)["points"]

    def check(variant: str, weights: str) -> Any:
        settings = {"model": {"source": "checkpoint", "weights": weights, "device": "cpu"}}
        ours.run("variant", workloads.Workload(workload.prompts, workload.keys), settings, folder, variant)
        model = checkpoints.load(folder / "checkpoint", torch.float32, "cpu")
        return theirs.check_points(model, workload, folder / "variant")

    for variant in inspect(arguments)["cpu_variants"]:
        for weights in table.BOUNDS:
            steps.run(f"cpu/{variant}/{weights}", functools.partial(check, variant, weights))


def find_device(arguments: argparse.Namespace, builds: Path) -> dict[str, str]:
    """Builds the backend unless it is there. Returns the name of its first GPU, or `cpu`."""
    backend = arguments.backend
    if backend == "cpu":
        return {"name": "cpu"}
    if arguments.cmake or not (ours.KIT / f"libtapline-{backend}.so").exists():
        ours.build_backend(backend, builds, arguments.cmake)
    name = {"cuda": "CUDA0", "vulkan": "Vulkan0"}[backend]
    ours.ask("inspect", "checkpoint", "--device", name, folder=arguments.work / checkpoints.SMALLEST)
    return {"name": name}


def check_families(arguments: argparse.Namespace, steps: Steps) -> None:
    # With `auto`, layers could go to the CPU. No case has so many.
    device = {"device": steps.results["backend"]["name"], "gpu_layers": 0 if arguments.backend == "cpu" else 99}
    for name in arguments.families:
        case, folder, tapline = family_cases.RANDOM[name], arguments.work / "families" / name, ours.KIT / "tapline"
        check = functools.partial(families.check, case, folder, str(tapline), device, table.FAMILY_BOUND)
        steps.run(f"family/{name}", check)


def measure(name: str, arguments: argparse.Namespace, steps: Steps) -> None:
    folder, shape, device = arguments.work / name, checkpoints.SHAPES[name], arguments.torch_device
    checkpoint, all_work = folder / "checkpoint", workloads.all_for(shape, arguments.scale)
    if not make_checkpoint(name, arguments, steps):
        return
    np.save(folder / "vector.npy", np.random.default_rng(0).standard_normal(shape["hidden_size"], dtype=np.float32))

    # tapline goes first and alone, so that it has all of the GPU's memory.
    free_memory()
    model = {"source": "checkpoint", "weights": arguments.weights, "device": steps.results["backend"]["name"]}
    # With `auto`, layers that do not fit would go to the CPU.
    model |= {"gpu_layers": 0 if arguments.backend == "cpu" else shape["num_hidden_layers"] + 1}
    finished = []
    for precision in table.PRECISIONS:
        settings = {"model": model, "session": {"precision": precision}}
        for kind, workload in all_work.items():
            run = f"{precision}-{kind}"
            if steps.run(f"{name}/{run}", functools.partial(ours.run, run, workload, settings, folder)):
                finished.append((kind, run))

    loaded = functools.cache(lambda dtype: checkpoints.load(checkpoint, dtype, device))

    def check(kind: str, run: str) -> Any:
        return theirs.CHECKS[kind](loaded(torch.float32), all_work[kind], folder / run)

    def time_peer(kind: str) -> Any:
        return theirs.rate(loaded(torch.bfloat16), all_work[kind], folder / f"exact-{kind}")

    for kind, run in finished:
        if kind in theirs.CHECKS:
            steps.run(f"{name}/{run}-check", functools.partial(check, kind, run))
    loaded.cache_clear()
    free_memory()
    for kind in table.TIMED:
        steps.run(f"{name}/peer-{kind}", functools.partial(time_peer, kind))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--backend", choices=["cuda", "vulkan", "cpu"], default="cuda", help="what tapline runs on")
    add("--models", nargs="+", choices=checkpoints.SHAPES, default=["llama-1b", "llama-8b"], help="the shapes")
    cases = list(family_cases.RANDOM)
    add("--families", nargs="*", choices=cases, default=cases, metavar="NAME", help="the tiny checkpoints to check")
    add("--weights", choices=table.BOUNDS, default="f16", help="how tapline imports them")
    add("--scale", type=float, default=10, help="the prompts to read, as a multiple of those of `make bench`")
    add("--minutes", type=float, default=float("inf"), help="start no step after this long")
    add("--work", type=Path, default=ours.KIT / "work", help="the folder for builds, checkpoints and results")
    add("--report", type=Path, help="the folder for table.md and results.json, instead of --work")
    add("--cmake", action="append", default=[], metavar="OPTION", help="an option for the backend's build")
    add("--torch-device", default="cuda" if torch.cuda.is_available() else "cpu", help="what Transformers runs on")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    builds, backend = arguments.work.resolve(), arguments.backend
    # Results of other settings must not be taken for these.
    arguments.work = builds / f"{backend}-{arguments.weights}-{arguments.scale:g}-{arguments.torch_device}"
    arguments.work.mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    def report(results: dict[str, Any]) -> str:
        text = table.render(arguments.models, results, table.BOUNDS[arguments.weights])
        versions = f"PyTorch {torch.__version__} on {arguments.torch_device}, Transformers {transformers.__version__}"
        text += f"\n\n{(ours.KIT / 'VERSION').read_text().strip()}, {arguments.weights} weights; {versions}"
        folder = arguments.report or builds
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "table.md").write_text(text + "\n")
        (folder / "results.json").write_text(json.dumps(results, indent=1))
        return text

    steps, is_whole = Steps(arguments.work, arguments.minutes, report), True
    try:
        steps.results.pop("backend", None)
        if make_checkpoint(checkpoints.SMALLEST, arguments, steps):
            check_variants(arguments, steps)
            if steps.run("backend", lambda: find_device(arguments, builds)):
                check_families(arguments, steps)
                for name in arguments.models:
                    measure(name, arguments, steps)
    except OutOfTimeError:
        is_whole = False

    text = report(steps.results)
    print(text)
    if not is_whole:
        print("\nThe time is up. Run the same command again to go on.")
        return 3
    return int("FAILED" in text or any("failure" in result for result in steps.results.values()))


if __name__ == "__main__":
    sys.exit(main())

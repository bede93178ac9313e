#!/usr/bin/env python3
"""Imports a checkpoint of each family with f32 weights, and compares tapline's rows with those of Transformers.

A figure is the worst relative L2 error of any row, at every layer and token, generated tokens included.
"""

import argparse
import hashlib
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import family_inner
import numpy as np
from family_cases import BEGIN, END, RANDOM, TEXTS, TRAINED, VOCABULARY, Case, Random
from family_errors import MismatchError, errors

BOUND = 1e-4
GENERATED = 4
# In a near-tie either token is right. This is how near, as a multiple of the bound.
TIE = 20
ENCODER_POINTS = ["embed", "resid_pre", "resid_post"]
POINTS = ["embed", "resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post", "final_norm", "logits"]
# The points inside attention and the MLP, the read-outs and the scores.
INNER = "inner"
# Steering and patching.
CHANGES = "changes"
EVERYTHING = [*POINTS, INNER, CHANGES]
MARKERS = "<!-- make model-table: begin -->", "<!-- make model-table: end -->"


def reference() -> Any:
    """PyTorch takes seconds to load, and is not needed once the work folder is filled."""
    import family_reference

    return family_reference


def kept(folder: Path, name: str, key: Any, make: Callable[[Path], Any]) -> Path:
    """A folder that `make` has filled, now or in an earlier call with the same key."""
    done = folder / f"{name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:8]}"
    if not done.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            (new := Path(scratch) / name).mkdir()
            make(new)
            new.rename(done)
    return done


def source_and_prompts(case: Case, folder: Path) -> tuple[str, list[list[int]]]:
    if isinstance(case, Random):
        numbers = random.Random(0)
        prompts = [[BEGIN, *numbers.choices(range(END + 1, VOCABULARY), k=length - 1)] for length in case.lengths]
        return str(kept(folder, "checkpoint", case, lambda new: reference().save(case, new))), prompts

    def tokenize(new: Path) -> None:
        (new / "ids.json").write_text(json.dumps(reference().token_ids(case.repository, TEXTS)))

    return case.repository, json.loads((kept(folder, "tokens", (case, TEXTS), tokenize) / "ids.json").read_text())


def points_of(case: Case) -> list[str]:
    if case.is_encoder:
        return ENCODER_POINTS
    return [point for point in POINTS if point != "resid_mid" or not case.is_parallel]


def pipeline(case: Case, source: str, prompts: list[list[int]], points: list[str]) -> dict[str, Any]:
    def capture(point: str) -> dict[str, Any]:
        place = {"tensor": "result_output"} if point == "logits" else {"point": point}
        layers = {} if point in ("embed", "final_norm", "logits") else {"layers": "all"}
        return place | layers | {"tokens": "prompt" if case.is_encoder else "all", "index": False}

    is_random = isinstance(case, Random)
    keys: dict[str, Any] = {
        "model": {"source": source if is_random else f"hf:{source}", "weights": "f32"},
        "prompts": {"items": [{"token_ids": ids} for ids in prompts] if is_random else TEXTS},
        "capture": {point: capture(point) for point in points},
    }
    if isinstance(case, Random):
        # The context decides between LongRoPE's short and long factors.
        keys["session"] = {"context": max(case.lengths) + 2 * GENERATED}
    return keys if case.is_encoder else keys | {"generate": {"max_tokens": GENERATED, "sampler": ["greedy"]}}


def run(tapline: str, keys: dict[str, Any], folder: Path) -> list[dict[str, Any]]:
    """Writes `folder/run`, and returns its results. A sweep has none."""
    (folder / "pipeline.yaml").write_text(json.dumps(keys, ensure_ascii=False))
    for earlier in ("run", "run.partial"):
        shutil.rmtree(folder / earlier, ignore_errors=True)
    # With a cache of its own, the run tests today's importer and leaves no large file behind.
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        command = [tapline, "run", str(folder / "pipeline.yaml"), "--out", str(folder / "run")]
        done = subprocess.run(command, env=os.environ | {"TAPLINE_CACHE": cache}, capture_output=True, text=True)
    if done.returncode != 0:
        raise MismatchError(f"exit status {done.returncode}: {' '.join(done.stderr.splitlines()[-6:])}")
    lines = [] if "sweep" in keys else (folder / "run/results.jsonl").read_text().split("\n")[:-1]
    return [json.loads(line) for line in lines]


def check_controls(found: Any, expected: Any, bound: float) -> None:
    neighbours = {"token": (found[1:], expected[:-1]), "layer": (found[:, 1:], expected[:, :-1])}
    for name, pair in neighbours.items():
        if np.median(errors(*pair)) <= bound:
            raise MismatchError(f"the rows of the neighbouring {name} would pass too")


def check_answers(results: list[dict[str, Any]], logits: Any, bound: float) -> None:
    for result in results:
        first = result["frames"]["logits"][0] + result["usage"]["prompt"] - 1
        for row, token in zip(logits[first:, 0], result["token_ids"], strict=False):
            if row.max() - row[token] > TIE * bound:
                raise MismatchError(f"tapline generated the token {token} instead of {row.argmax()}")
    if not any(result["token_ids"] for result in results):
        raise MismatchError("nothing was generated")


def sequences_of(results: list[dict[str, Any]]) -> list[list[int]]:
    return [result["prompt_token_ids"] + result.get("token_ids", []) for result in results]


def check(
    case: Case, folder: Path, tapline: str, device: dict[str, Any], bound: float, wanted: list[str] = EVERYTHING
) -> dict[str, float]:
    """The worst error at each point. `device` has further keys of `model`."""
    source, prompts = source_and_prompts(case, folder)
    points = [point for point in points_of(case) if point in wanted]
    keys = pipeline(case, source, prompts, points)
    keys["model"] |= device
    results = run(tapline, keys, folder)
    for result, ids in zip(results, prompts, strict=True):
        if result["prompt_token_ids"] != ids:
            raise MismatchError(f"a prompt has the tokens {result['prompt_token_ids']} instead of {ids}")

    # Transformers reads tapline's answers, so that one near-tie does not spoil all that follows.
    sequences = sequences_of(results)

    def compute(new: Path) -> None:
        np.savez(new / "rows.npz", **reference().rows(source, case.is_encoder, sequences))

    expected = np.load(kept(folder, "reference", (case, sequences), compute) / "rows.npz")
    found = {point: np.load(folder / f"run/{point}.npy") for point in points}
    worst = {point: float(errors(found[point], expected[point]).max()) for point in points}
    if "resid_post" in points:
        check_controls(found["resid_post"], expected["resid_post"], bound)
    if "logits" in points and worst["logits"] <= bound:
        check_answers(results, expected["logits"], bound)
    if not isinstance(case, Random) and case.is_large:
        return worst
    if INNER in wanted:
        keys["capture"] = family_inner.captures(expected, "prompt" if case.is_encoder else "all")
        results = run(tapline, keys if case.is_encoder else keys | {"score": {"prompt": True}}, folder)
        if sequences_of(results) != sequences:
            raise MismatchError("other captures gave other answers")
        worst |= family_inner.compare(folder / "run", expected, bound)
        if not case.is_encoder:
            worst["score"] = family_inner.score_error(results, expected["logits"])
    # LongRoPE's factors depend on the context here, and on each prompt's length in Transformers.
    if CHANGES in wanted and not case.is_encoder and "longrope" not in repr(case):
        reference()
        import family_changes

        worst |= family_changes.compare(source, {"model": keys["model"]}, folder, lambda it: run(tapline, it, folder))
    return worst


def write_table(page: Path, worst: dict[str, float], cases: dict[str, Case]) -> None:
    lines = ["| Family | Weights | Worst error |", "|---|---|---|"]
    for name, case in cases.items():
        weights = "Random" if isinstance(case, Random) else f"Trained: `{case.repository}`"
        lines.append(f"| {case.family} | {weights} | {worst[name]:.1e} |")
    table = "\n\n".join([MARKERS[0], "\n".join(lines), MARKERS[1]])
    text, count = re.subn(".*".join(MARKERS), lambda _: table, page.read_text(), flags=re.DOTALL)
    if count != 1:
        sys.exit(f"{page} lacks the lines {MARKERS[0]} and {MARKERS[1]}")
    page.write_text(text)


def main() -> int:
    everything: dict[str, Case] = {**RANDOM, **TRAINED}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--tapline", required=True, metavar="PROGRAM")
    add("--only", nargs="+", choices=everything, metavar="NAME", help=f"some of: {', '.join(everything)}")
    add("--trained", action="store_true", help="also check trained checkpoints, which are downloaded")
    add("--points", nargs="+", choices=EVERYTHING, default=EVERYTHING, help="compare only these")
    add("--device", default="cpu", help="what tapline runs on (default: cpu)")
    add("--bound", type=float, default=BOUND, help=f"the largest error that passes (default: {BOUND})")
    add("--work", type=Path, help="a folder in which to keep the checkpoints, references and runs")
    add("--table", type=Path, metavar="PAGE", help="rewrite the table in this Markdown file, if every case ran")
    arguments = parser.parse_args()
    cases = {name: everything[name] for name in arguments.only or (everything if arguments.trained else RANDOM)}

    worst: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as scratch:
        work, device = (arguments.work or Path(scratch)).resolve(), {"device": arguments.device}
        for name, case in cases.items():
            try:
                found = check(case, work / name, arguments.tapline, device, arguments.bound, arguments.points)
            except Exception as error:
                print(f"{name:23} ERROR  {type(error).__name__}: {error}", flush=True)
                continue
            worst[name] = float(np.max(list(found.values())))
            verdict = "ok" if worst[name] <= arguments.bound else "FAILED"
            print(f"{name:23} {verdict:6}", *(f"{point} {error:.1e}" for point, error in found.items()), flush=True)
    passed = sum(error <= arguments.bound for error in worst.values())
    print(f"{passed} of {len(cases)} cases are within {arguments.bound:.0e}")
    if arguments.table and len(worst) == len(cases):
        write_table(arguments.table, worst, cases)
    return int(passed < len(cases))


if __name__ == "__main__":
    sys.exit(main())

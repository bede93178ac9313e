"""The kit's results as one Markdown table."""

from collections.abc import Callable, Iterator
from typing import Any

from checkpoints import SMALLEST
from workloads import POINTS

PRECISIONS = ["exact", "fast"]
# What the exact precision must keep to, as in `--verify`: a bound on a row's error by the weights, and how many
# times that two logits may differ in a near-tie.
BOUNDS = {"f16": 5e-3, "q8_0": 0.15}
TIE = 20
FAMILY_BOUND = 5e-3
CHECKED = {
    "points": POINTS,
    "steering": ["steered rows"],
    "generation": ["generated rows", "greedy logit gap"],
    "patch-by-token": ["patched metric"],
    "patch-by-head": ["patched metric"],
}
TIMED = ["statements", "instruction", "windows", "streams", "one-stream", "patch-by-token", "patch-by-head"]


def amount(count: float) -> str:
    return f"{count / 2**20:,.0f} MiB" if count else ""


def our_rate(manifest: dict[str, Any]) -> float:
    counts = manifest["counts"]
    return float((counts["usage"]["generated"] or counts["prompts"]) / manifest["timings"]["run"])


def rows(model: str, results: dict[str, Any], bound: float) -> Iterator[list[str]]:
    """Each row has a title, a cell for each precision, and one for Transformers."""

    def cell(step: str, show: Callable[[Any], str]) -> str:
        result = results.get(f"{model}/{step}")
        return "not run" if result is None else "ERROR" if "failure" in result else show(result)

    def row(title: str, step: str, show: Callable[[Any, str], str], theirs: str = "") -> list[str]:
        def of(precision: str) -> str:
            return cell(f"{precision}-{step}", lambda result: show(result, precision))

        return [title, *map(of, PRECISIONS), theirs]

    def judged(error: float, passes: bool, precision: str) -> str:
        return f"{error:.1e}" + ("" if passes or precision != "exact" else " FAILED")

    def checked(name: str, key: str) -> list[str]:
        most = bound * (TIE if key == "greedy logit gap" else 1)
        title = f"{key}, {name}" if name.startswith("patch") else key
        return row(title, f"{name}-check", lambda it, precision: judged(it[key], it[key] <= most, precision))

    def timed(name: str) -> list[str]:
        peer = results.get(f"{model}/peer-{name}", {}).get("rate")
        unit = "tokens/s" if "stream" in name else "prompts/s"

        def show(manifest: dict[str, Any], _: str) -> str:
            return f"{our_rate(manifest):,.0f}" + (f" ({our_rate(manifest) / peer:.2f}x)" if peer else "")

        return row(f"{name}, {unit}", name, show, cell(f"peer-{name}", lambda it: f"{it['rate']:,.0f}"))

    yield row("device", "statements", lambda it, _: f"{it['device']}; {it['cpu']}")
    yield row("early exit", "statements", lambda it, _: "yes" if it["fast_paths"]["early_exit"] else "no")
    for name, keys in CHECKED.items():
        yield from (checked(name, key) for key in keys)
    for name in ("points", "generation"):
        yield row(
            f"--verify of {name}", name, lambda it, p: judged(it["verified"]["worst"], it["verified"]["passed"], p)
        )
    yield from map(timed, TIMED)
    yield row("one short prompt, seconds", "start", lambda it, _: f"{it['timings']['run']:.2f}")
    peak = cell("peer-streams", lambda it: amount(it["peak"]))
    yield row("streams, peak on the GPU", "memory", lambda it, _: amount(it["peak"]["GPU"]), peak)
    yield row("streams, peak on the host", "memory", lambda it, _: amount(it["peak"]["host"]))
    yield row("streams, session planned", "memory", lambda it, _: amount(it["memory"]["planned"]))


def worst_of(result: dict[str, Any], bound: float) -> str:
    if "failure" in result:
        return "ERROR"
    return f"{max(result.values()):.1e}" + ("" if all(error <= bound for error in result.values()) else " FAILED")


def small_rows(results: dict[str, Any]) -> Iterator[list[str]]:
    for step, result in results.items():
        if step.startswith("cpu/"):
            _, variant, weights = step.split("/")
            yield [SMALLEST, f"all points, CPU variant {variant}, {weights}", worst_of(result, BOUNDS[weights]), "", ""]
        elif step.startswith("family/"):
            yield [
                step.removeprefix("family/"),
                "points, read-outs and interventions, f32",
                worst_of(result, FAMILY_BOUND),
                "",
                "",
            ]


def render(models: list[str], results: dict[str, Any], bound: float) -> str:
    lines = [["Model", "Measure", *(f"tapline, {it}" for it in PRECISIONS), "Transformers, bf16"], ["---"] * 5]
    lines += [[model, *row] for model in models for row in rows(model, results, bound)]
    lines += small_rows(results)
    widths = [max(len(line[column]) for line in lines) for column in range(5)]
    table = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]
    failures = [f"\n{step}: {result['failure']}" for step, result in results.items() if "failure" in result]
    return "\n".join(table + failures)

"""Building the backend, and running tapline."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

from workloads import Workload

KIT = Path(__file__).resolve().parent


def nvidia(query: str) -> list[str]:
    """One property of each card. Empty without NVIDIA's driver."""
    if shutil.which("nvidia-smi") is None:
        return []
    command = ["nvidia-smi", f"--query-gpu={query}", "--format=csv,noheader,nounits"]
    return [line.strip() for line in subprocess.check_output(command, text=True).splitlines()]


def last_lines(log: Path) -> str:
    return " ".join(log.read_text(errors="replace").splitlines()[-6:])


def build_backend(backend: str, work: Path, options: list[str]) -> None:
    """Puts the backend's library beside tapline. A build that was cut short goes on where it was."""
    build, log = work / f"build-{backend}", work / f"build-{backend}.log"
    settings = [f"-DGGML_SOURCE={KIT / 'ggml'}", f"-DTL_BACKEND={backend}"]
    if backend == "cuda":
        if shutil.which("nvcc") is None:
            os.environ.setdefault("CUDACXX", "/usr/local/cuda/bin/nvcc")
        cards = sorted({f"{capability.replace('.', '')}-real" for capability in nvidia("compute_cap")})
        settings += [f"-DCMAKE_CUDA_ARCHITECTURES={';'.join(cards)}"] if cards else []
    with log.open("w") as output:
        for step in (
            ["-S", str(KIT / "backend"), "-B", str(build), *settings, *options],
            ["--build", str(build), "--parallel", str(len(os.sched_getaffinity(0)))],
        ):
            if subprocess.run(["cmake", *step], stdout=output, stderr=output).returncode != 0:
                raise RuntimeError(f"the backend was not built; see {log}: {last_lines(log)}")
    shutil.copy(build / f"libtapline-{backend}.so", KIT)


def ask(*arguments: str, folder: Path) -> str:
    """What a short command prints."""
    done = subprocess.run(
        [KIT / "tapline", *arguments], cwd=folder, env=environment(folder), capture_output=True, text=True
    )
    if done.returncode != 0:
        raise RuntimeError(f"`tapline {' '.join(arguments)}` has exit status {done.returncode}: {done.stderr.strip()}")
    return done.stdout


def environment(folder: Path) -> dict[str, str]:
    # Imported models take much room, and should go when the kit's folder does.
    return os.environ | {"TAPLINE_CACHE": str(folder / "cache")}


def start(
    arguments: list[str], folder: Path, log: Path, variables: dict[str, str], samples: bool
) -> tuple[int, dict[str, int]]:
    """Runs tapline in a folder. Returns its exit status and, if it samples them, its peaks of memory in bytes."""

    def on_cards() -> int:
        return sum(int(used) for used in nvidia("memory.used") if used.isdigit()) << 20

    before, peak = on_cards(), {"host": 0, "GPU": 0}
    with log.open("w") as output:
        child = subprocess.Popen(
            [KIT / "tapline", *arguments], cwd=folder, env=environment(folder) | variables, stdout=output, stderr=output
        )
        while samples and child.poll() is None:
            # The peak that `wait` reports would include this process's own, from before the child was tapline.
            status = Path(f"/proc/{child.pid}/status").read_text().splitlines()
            sizes = [int(line.split()[1]) << 10 for line in status if line.startswith(("VmHWM", "VmRSS"))]
            peak = {"host": max([peak["host"], *sizes]), "GPU": max(peak["GPU"], on_cards() - before)}
            time.sleep(0.05)
    return child.wait(), peak


def run(name: str, workload: Workload, settings: dict[str, Any], folder: Path, cpu: str = "") -> dict[str, Any]:
    """Writes the run `folder/name`, on the CPU variant `cpu` or the best. Returns its manifest and peak memory."""
    rows: list[Any] = workload.rows or [{"token_ids": ids} for ids in workload.prompts]
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    prompts = {"file": f"{name}.jsonl"}
    (folder / f"{name}.yaml").write_text(json.dumps(settings | workload.keys | {"prompts": prompts}))
    for earlier in (name, f"{name}.partial"):
        shutil.rmtree(folder / earlier, ignore_errors=True)
    verify = ["--verify", str(workload.verify)] if workload.verify else []
    status, peak = start(
        ["run", f"{name}.yaml", "--out", name, *verify],
        folder,
        folder / f"{name}.log",
        {"TAPLINE_CPU": cpu},
        workload.samples_memory,
    )
    # A run that fails only its verification is whole, and the table shows by how much.
    if not (folder / name).exists():
        raise RuntimeError(f"exit status {status}: {last_lines(folder / f'{name}.log')}")
    manifest: dict[str, Any] = json.loads((folder / name / "manifest.json").read_text())
    del manifest["pipeline"]
    return manifest | {"peak": peak}

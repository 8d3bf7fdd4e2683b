"""All the work that needs a GPU, in under ten minutes, offline, from a plain checkout."""

import argparse
import collections
import json
import shutil
import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.gpu.checks import run_graphs, run_offsets, run_parity
from benchmarks.gpu.runner import Part
from benchmarks.gpu.sweep import run_sweep
from benchmarks.machine import describe
from fastatlas_kernels.triton import INTERPRETED


def run_sanitizer(part: Part) -> None:
    program = [sys.executable, "-m", "benchmarks.gpu.sanitized"]
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if part.rehearse:
        part.record("the program alone", part.command([*program, "--rehearse"]))
    elif sanitizer is None:
        part.record("compute-sanitizer", {"status": "skipped", "reason": "it is not on PATH"})
    else:
        halfway = replace(part, deadline=part.deadline - part.seconds_left / 2)
        for tool, turn in (("memcheck", halfway), ("racecheck", part)):
            # Inside the caching allocator's blocks, an overrun would go unseen.
            outcome = turn.command(
                [sanitizer, "--tool", tool, "--error-exitcode", "1", *program],
                PYTORCH_NO_CUDA_MEMORY_CACHING="1",
            )
            if "Device not supported" in outcome.get("reason", ""):
                outcome["status"] = "skipped"
            part.record(tool, outcome)


def run_timings(part: Part) -> None:
    suite = [sys.executable, "-m", "benchmarks.speed", "run", "--device", part.device]
    options = ["--out", str(part.folder / "speed.json"), *["--smoke"] * part.rehearse]
    part.record("speed suite", part.command([*suite, *options]))


# Each part's share of the time. What one leaves unused is shared among those after it.
PARTS = {
    "parity": (run_parity, 8),
    "graphs": (run_graphs, 3),
    "offsets": (run_offsets, 6),
    "sanitizer": (run_sanitizer, 6),
    "sweep": (run_sweep, 15),
    "timings": (run_timings, 18),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a new or empty folder for the results")
    parser.add_argument(
        "--only", nargs="+", choices=list(PARTS), default=list(PARTS), help="the parts to run"
    )
    parser.add_argument("--seconds", type=float, default=560, help="the time for all parts (default 560)")
    parser.add_argument("--rehearse", action="store_true", help="no GPU: tiny shapes in the interpreter")
    arguments = parser.parse_args()
    end = time.monotonic() + arguments.seconds
    folder = arguments.out.resolve()
    if INTERPRETED:
        parser.error("unset TRITON_INTERPRET: --rehearse sets it where it is needed")
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no GPU; pass --rehearse to try the command without one")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"--out must be a new or empty folder, got {folder}")
    folder.mkdir(parents=True, exist_ok=True)
    machine = describe("cpu" if arguments.rehearse else "cuda") | {"rehearsal": arguments.rehearse}
    (folder / "machine.json").write_text(json.dumps(machine, indent=2) + "\n", encoding="utf-8")

    names = [name for name in PARTS if name in arguments.only]
    for index, name in enumerate(names):
        run, share = PARTS[name]
        start = time.monotonic()
        budget = (end - start) * share / sum(PARTS[later][1] for later in names[index:])
        part = Part(name, folder, start + budget, arguments.rehearse)
        try:
            run(part)
        except Exception:  # the other parts still get their time on the GPU
            part.record("the part itself", {"status": "failed", "reason": traceback.format_exc()})
        print(f"{name}: {time.monotonic() - start:.0f} s of {budget:.0f}", flush=True)

    records = map(json.loads, (folder / "checks.jsonl").read_text(encoding="utf-8").splitlines())
    counts = collections.Counter((record["part"], record["status"]) for record in records)
    for (name, status), count in counts.items():
        print(f"{name}: {count} {status}")
    print(f"Results are in {folder}")
    return int(any(status in ("failed", "unfinished") for _, status in counts))


if __name__ == "__main__":
    sys.exit(main())

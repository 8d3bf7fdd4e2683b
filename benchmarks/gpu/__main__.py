"""Check and time fastatlas on a GPU, offline, from a plain checkout. What matters most comes first.

A call stops after --seconds. Run it again with the same --out, and it carries on, failed checks included.
"""

import argparse
import json
import re
import shutil
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu import report, sweep
from benchmarks.gpu.checks import run_offsets, run_parity
from benchmarks.gpu.layer_checks import run_layer, run_uses
from benchmarks.gpu.runner import Part, latest_outcomes
from benchmarks.machine import describe
from fastatlas_kernels.triton import config


def _our_kernels() -> str:
    sources = "".join(path.read_text(encoding="utf-8") for path in config.TABLE_PATH.parent.glob("*.py"))
    return f"^({'|'.join(sorted(re.findall(r'^def (.+_kernel)[(]', sources, re.MULTILINE)))})$"


def run_sanitizer(part: Part) -> None:
    program = [sys.executable, "-m", "benchmarks.gpu.sanitized", *["--rehearse"] * part.rehearse]
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    for tool in ("the program alone",) if part.rehearse else ("memcheck", "racecheck"):
        if tool in part.settled():
            continue
        if part.rehearse:
            outcome = part.command(program)
        elif sanitizer is None:
            outcome = {"status": "skipped", "reason": "compute-sanitizer is not on PATH"}
        else:
            options = ["--tool", tool, "--kernel-name", f"regex={_our_kernels()}", "--error-exitcode", "1"]
            options += ["--report-api-errors", "no"] * (tool == "memcheck")  # the filter lets torch's through
            # Inside the caching allocator's blocks, an overrun would go unseen.
            outcome = part.command([sanitizer, *options, *program], PYTORCH_NO_CUDA_MEMORY_CACHING="1")
            if "Device not supported" in outcome.get("reason", ""):
                outcome["status"] = "skipped"
        part.record(tool, outcome)


def run_timings(only: str | None, part: Part) -> None:
    if "speed suite" not in part.settled():
        suite = [sys.executable, "-m", "benchmarks.speed", "run", "--device", part.device, "--resume"]
        options = ["--out", str(part.folder / "speed.json"), *["--smoke"] * part.rehearse]
        part.record("speed suite", part.command([*suite, *options, *(["--only", only] if only else [])]))


PARTS = {
    "layer": run_layer,
    "headline": partial(run_timings, "layer- and not graph"),
    "uses": run_uses,
    "parity": run_parity,
    "timings": partial(run_timings, None),
    "offsets": run_offsets,
    "sanitizer": run_sanitizer,
    "sweep": sweep.run_sweep,
}


def _open(folder: Path, rehearse: bool) -> None:
    """Begin a folder of results, or make sure that it is this machine's."""
    path, machine = folder / "machine.json", describe("cpu" if rehearse else "cuda") | {"rehearsal": rehearse}
    commits = [machine["commit"]]
    if path.exists():
        earlier = json.loads(path.read_text(encoding="utf-8"))
        for key in ("hardware", "torch", "triton", "rehearsal"):
            if earlier[key] != machine[key]:
                raise ValueError(f"{folder} holds results with {key} {earlier[key]}, not {machine[key]}")
        commits = list(dict.fromkeys(earlier["commits"] + commits))
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"--out must be a new or empty folder, or that of an earlier call, got {folder}")
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({**machine, "commits": commits}, indent=2) + "\n", encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("--out", type=Path, help="the folder for the results")
    job.add_argument(
        "--adopt", type=Path, metavar="OUT", help="make that folder's swept tiles the checkout's"
    )
    parser.add_argument(
        "--only", nargs="+", choices=list(PARTS), default=list(PARTS), help="the parts to run"
    )
    parser.add_argument("--seconds", type=float, default=540, help="the time for this call (default 540)")
    parser.add_argument("--rehearse", action="store_true", help="no GPU: tiny shapes in the interpreter")
    arguments = parser.parse_args()
    end = time.monotonic() + arguments.seconds
    try:
        if arguments.adopt:
            print(sweep.adopt(arguments.adopt, config.TABLE_PATH))
            return 0
        if config.INTERPRETED:
            raise ValueError("unset TRITON_INTERPRET: --rehearse sets it where it is needed")
        if not (arguments.rehearse or torch.cuda.is_available()):
            raise ValueError("torch sees no GPU; pass --rehearse to try the command without one")
        _open(folder := arguments.out.resolve(), arguments.rehearse)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    for name in (name for name in PARTS if name in arguments.only):
        part, start = Part(name, folder, end, arguments.rehearse), time.monotonic()
        try:
            PARTS[name](part)
        except Exception:  # the other parts still get their time on the GPU
            part.record(report.ITSELF, {"status": "failed", "reason": traceback.format_exc()})
        else:
            if (name, report.ITSELF) in latest_outcomes(folder):
                part.record(report.ITSELF, {"status": "passed"})
        print(f"{name}: {time.monotonic() - start:.0f} s", flush=True)

    text = report.summarise(folder)
    (folder / "report.md").write_text(text, encoding="utf-8")
    print(f"\n{text}")
    statuses = {o["status"] for (name, _), o in latest_outcomes(folder).items() if name in arguments.only}
    return 1 if "failed" in statuses else 3 if "unfinished" in statuses else 0


if __name__ == "__main__":
    sys.exit(main())

"""What a result was measured on."""

import datetime
import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results"


def _commit() -> str:
    """The checkout's commit, marked when the library's source differs from it."""
    if not (ROOT / ".git").exists():
        return "unknown"

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout.strip()

    changed = git("status", "--porcelain", "fastatlas", "kernels")
    return git("rev-parse", "--short", "HEAD") + ("-dirty" if changed else "")


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*: (.+)$", listing.read_text(), re.M) if listing.exists() else None
    return found[1] if found else platform.machine()


def describe(device: str = "cpu") -> dict[str, str | int]:
    """Hardware, versions and commit, to be stored beside every figure."""
    triton = next(iter(importlib.metadata.distributions(name="triton")), None)
    return {
        "hardware": torch.cuda.get_device_name(device) if device.startswith("cuda") else _processor(),
        "isa": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count() or 1,
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton.version if triton else "none",
        "commit": _commit(),
        "date": datetime.date.today().isoformat(),
    }

"""What a result was measured on."""

import datetime
import subprocess
from pathlib import Path

from fastatlas.checking import machine

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results"


def _commit() -> str:
    """The last commit that changed the library or a benchmark, marked if the library has changed since."""
    if not (ROOT / ".git").exists():
        return "unknown"

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout.strip()

    changed = git("status", "--porcelain", "fastatlas", "kernels")
    measured = "fastatlas", "kernels", "benchmarks", ":!benchmarks/results"
    return git("log", "-1", "--format=%h", "--", *measured) + ("-dirty" if changed else "")


def describe(device: str = "cpu") -> dict[str, str | int]:
    """Hardware, versions and commit, to be stored beside every figure."""
    return machine.describe(device) | {"commit": _commit(), "date": datetime.date.today().isoformat()}

"""Checks, tuning and timings of the Triton kernels: `python -m benchmarks.gpu --help`."""

import sys
from pathlib import Path

# A borrowed GPU machine has a checkout and nothing installed.
sys.path.append(str(Path(__file__).parents[2] / "kernels"))

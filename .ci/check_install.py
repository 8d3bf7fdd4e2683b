"""Checks an installed fastatlas: the demo must read a torus, on the backend that is named."""

import argparse
import contextlib
import importlib.util
import io
import json
import platform
import sys
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("backend", choices=["cpu", "reference"])
parser.add_argument("--hide", nargs="*", default=[], help="modules that must seem not to be installed")
arguments = parser.parse_args()
sys.modules.update(dict.fromkeys(arguments.hide))

checkout = Path(__file__).resolve().parents[1]
for name in ("fastatlas", "fastatlas_kernels"):
    place = Path(importlib.import_module(name).__file__).resolve()
    assert not place.is_relative_to(checkout), f"{name} came from the checkout: {place}"

if arguments.backend == "cpu":  # a build that fails is left out silently, so look for each one
    builds = ["baseline", "avx2", "avx512"] if platform.machine() == "x86_64" else ["baseline"]
    for build in builds:
        assert importlib.util.find_spec(f"fastatlas_kernels.cpu._{build}"), f"the {build} build is missing"

with contextlib.redirect_stdout(io.StringIO()) as output:
    importlib.import_module("fastatlas.cli").main(["demo", "--json"], standalone_mode=False)  # or it exits
result = json.loads(output.getvalue())
assert (result["betti"], result["backend"]) == ([1, 2, 1], arguments.backend), result
print(f"The demo read a torus on the {arguments.backend} backend.")

"""The backends, and which of them work on this machine. `dispatch.py` chooses among them."""

import functools
import importlib
import importlib.util
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import cast

import torch

from fastatlas._torch import constant_when_compiled
from fastatlas_kernels.cpu.extension import available_isas, why_unusable
from fastatlas_kernels.interface import Kernels

BACKENDS = ("auto", "triton", "cpu", "reference")
REFERENCE_CHUNK = 1 << 24  # elements of [rows, m, ...] at a time, where the reference is run in chunks

# Why each backend is missing, or None, as far as that is quick to find at import.
MISSING = {
    "triton": None if importlib.util.find_spec("triton") else "Triton is not installed",
    "cpu": None if available_isas() else why_unusable("baseline"),
}
_probed: list[bool] = []


@constant_when_compiled
def why_missing(backend: str) -> str | None:
    """Why "triton" or "cpu" cannot run on this machine, or None. Triton is tried out when first asked for."""
    if MISSING[backend] or backend == "cpu" or os.environ.get("TRITON_INTERPRET") == "1":
        return MISSING[backend]
    return _why_triton_cannot_start()


@functools.cache
def _why_triton_cannot_start() -> str | None:
    # The compiler is tried by itself. That names the cure, and a driver from Triton's cache proves nothing.
    if obstacle := _why_c_does_not_compile():
        return f"Triton must build its driver and launchers, and {obstacle}"
    try:
        runtime = importlib.import_module("triton.runtime")
        if torch.cuda.is_available():  # and the tensors are not merely fake ones, as in an export
            runtime.driver.active.get_current_target()
    except Exception as error:  # Triton raises many kinds, AssertionError among them
        return f"Triton fails to start: {type(error).__name__}: {error}"
    return None


def _why_c_does_not_compile() -> str | None:
    """Builds a library against Python's headers, with the compiler that Triton would take."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        return "no C compiler is on PATH (install gcc)"
    headers = sysconfig.get_paths(scheme="posix_prefix")["include"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.c").write_text("#include <Python.h>\n")
        command = [compiler, f"{folder}/probe.c", "-shared", "-fPIC", f"-I{headers}", f"-o{folder}/probe.so"]
        try:
            subprocess.run(command, check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            if not Path(headers, "Python.h").exists():
                return f"Python.h is not in {headers} (install python3-dev)"
            return f"the C compiler {compiler} does not work (set CC to one that does)"
    return None


@functools.cache
def load(backend: str) -> Kernels:
    return cast(Kernels, importlib.import_module(f"fastatlas_kernels.{backend}"))


@constant_when_compiled
def interpreter_has_bfloat16() -> bool:
    """Whether Triton's interpreter gets bfloat16 right. Only a yes is cached, since it may yet be patched."""
    if not _probed and importlib.import_module("fastatlas_kernels.triton.probe").bfloat16_works():
        _probed.append(True)
    return bool(_probed)

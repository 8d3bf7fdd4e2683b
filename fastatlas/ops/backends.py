"""The backends, and which of them are installed. `dispatch.py` chooses among them."""

import functools
import importlib
import importlib.util
import os
import shutil
from typing import cast

from fastatlas._torch import constant_when_compiled
from fastatlas_kernels.cpu.extension import available_isas
from fastatlas_kernels.interface import Kernels

BACKENDS = ("auto", "triton", "cpu", "reference")
REFERENCE_CHUNK = 1 << 24  # elements of [rows, m, ...] at a time, where the reference is run in chunks


def _why_triton_is_missing() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler to build its launchers, and none is on PATH"
    return None


# Why each backend is missing, or None. This is found at import, so that torch.compile sees constants.
MISSING = {
    "triton": _why_triton_is_missing(),
    "cpu": None if available_isas() else "the C++ kernels were not built (reinstall with g++ or clang++)",
}
_probed: list[bool] = []


@functools.cache
def load(backend: str) -> Kernels:
    return cast(Kernels, importlib.import_module(f"fastatlas_kernels.{backend}"))


@constant_when_compiled
def interpreter_has_bfloat16() -> bool:
    """Whether Triton's interpreter gets bfloat16 right. Only a yes is cached, since it may yet be patched."""
    if not _probed and importlib.import_module("fastatlas_kernels.triton.probe").bfloat16_works():
        _probed.append(True)
    return bool(_probed)

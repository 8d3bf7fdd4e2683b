"""Finds the build of the C++ kernels that suits this processor, and lends it torch's thread pool."""

import ctypes
import functools
import importlib
from types import ModuleType

import torch

_ISAS = ("avx512", "avx2", "baseline")  # widest first


@functools.cache
def available_isas() -> tuple[str, ...]:
    """The builds that load and can run here, widest first. Like torch, this obeys ATEN_CPU_CAPABILITY."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    runnable = _ISAS[_ISAS.index(capability) if capability in _ISAS else -1 :]
    return tuple(isa for isa in runnable if why_unusable(isa) is None)


def why_unusable(isa: str) -> str | None:
    """Why a build cannot be loaded, with the cure. None if it can."""
    try:
        _load(isa)
    except ModuleNotFoundError:
        return "the C++ kernels were not built (reinstall with g++ or clang++)"
    except ImportError as error:  # as when it needs a newer libstdc++ than Python runs with
        return f"the C++ kernels do not load (reinstall in this environment): {error}"
    return None


def default_isa() -> str | None:
    return next(iter(available_isas()), None)


def has_amx() -> bool:
    """Whether the build in use can run on the processor's AMX units, which multiply bfloat16 matrices."""
    return default_isa() == "avx512" and _enable_amx()


@functools.cache
def _enable_amx() -> bool:
    return bool(_load("avx512").enable_amx())


@functools.cache
def _load(isa: str) -> ModuleType:
    module = importlib.import_module(f"{__package__}._{isa}")
    # Looking the symbol up through torch's own library finds the OpenMP runtime that it loaded. A second
    # runtime would fight it for the cores. A torch without OpenMP leaves the kernels on one thread.
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
    module.use_openmp(ctypes.cast(parallel, ctypes.c_void_p).value or 0)
    return module


def call(kernel: str, arguments: tuple[object, ...]) -> None:
    """Run a kernel of `csrc/module.cpp` on its struct from `arguments.py`."""
    getattr(_load(available_isas()[0]), kernel)(torch.get_num_threads(), arguments)

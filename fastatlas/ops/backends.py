"""Which backend runs a call, and why another cannot."""

import functools
import importlib
import importlib.util
import os
import shutil
import warnings
from typing import cast

import torch
from torch import Tensor

from fastatlas import _checks
from fastatlas._modes import constant_when_compiled, transforming
from fastatlas._precision import autocast_dtype
from fastatlas_kernels import cpu, interface

BACKENDS = ("auto", "triton", "cpu", "reference")
ADVICE = ' Use backend="reference".'
REFERENCE_CHUNK = 1 << 24  # elements of [rows, m, ...] at a time, where the reference is run in pieces
_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _why_triton_is_missing() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler to build its launchers, and none is on PATH"
    return None


# Settled at import, without loading either backend, so that torch.compile sees constants.
_MISSING = {
    "triton": _why_triton_is_missing(),
    "cpu": None if cpu.available_isas() else "the C++ kernels were not built (reinstall with g++ or clang++)",
}
_warned: set[str] = set()
_probed: list[bool] = []


@functools.cache
def load(backend: str) -> interface.Kernels:
    return cast(interface.Kernels, importlib.import_module(f"fastatlas_kernels.{backend}"))


def _device_obstacle(backend: str, device: torch.device) -> str | None:
    if backend == "cpu":
        return None if device.type == "cpu" else f"it needs CPU tensors, got tensors on {device}"
    if device.type != "cuda":
        if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
            return None
        return f"it needs GPU tensors (or TRITON_INTERPRET=1), got tensors on {device}"
    if torch.cuda.get_device_capability(device)[0] < 8:
        return "it needs compute capability 8.0 or newer"
    return None


def _size_obstacle(n_charts: int, chart_dim: int, dim: int, routed: bool) -> str | None:
    most_charts = interface.MAX_ROUTED_CHARTS if routed else interface.MAX_CHARTS
    if dim > interface.MAX_DIM or n_charts > most_charts or chart_dim > interface.MAX_CHART_DIM:
        return (
            f"it takes up to D = {interface.MAX_DIM}, m = {most_charts} and "
            f"d = {interface.MAX_CHART_DIM}, got D = {dim}, m = {n_charts} and d = {chart_dim}"
        )
    return None


@constant_when_compiled
def _interpreter_has_bfloat16() -> bool:
    """Only a yes is remembered, since the interpreter may yet be repaired."""
    if not _probed and importlib.import_module("fastatlas_kernels.triton.probe").bfloat16_works():
        _probed.append(True)
    return bool(_probed)


def _call_obstacle(backend: str, rows: Tensor) -> str | None:
    if not (backend == "cpu" and rows.is_cpu) and (obstacle := _device_obstacle(backend, rows.device)):
        return obstacle
    if rows.dtype not in _KERNEL_DTYPES:
        return f"it takes float32, float16 or bfloat16, got {rows.dtype}"
    if transforming():
        return "it has no rules for torch.func transforms or forward-mode derivatives"
    interpreted = backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1" and not _MISSING[backend]
    if (
        interpreted
        and torch.bfloat16 in (rows.dtype, autocast_dtype(rows))
        and not _interpreter_has_bfloat16()
    ):
        return "Triton's interpreter computes bfloat16 wrongly"
    return None


@constant_when_compiled
def _warn_once(backend: str, obstacle: str, cost: str) -> None:
    if obstacle not in _warned:
        _warned.add(obstacle)
        warnings.warn(
            f'fastatlas is using its slow reference backend in place of "{backend}": {obstacle}. {cost}',
            stacklevel=6,
        )


def choose(
    backend: str, rows: Tensor, n_charts: int, chart_dim: int = 1, dim: int = 1, *, routed: bool = False
) -> str:
    """Resolve "auto" for `rows`' device and dtype. A named backend is returned, or raises."""
    held = (
        ("[N, m] logits and [N, k, D] outputs", n_charts + dim)
        if routed
        else ("[N, m, D] outputs", n_charts * dim)
    )
    return _choose(backend, rows, _size_obstacle(n_charts, chart_dim, dim, routed), *held)


def choose_for_features(backend: str, rows: Tensor, weight: Tensor) -> str:
    """`choose`, for the features whose encoders are `weight` [F, D]."""
    n_features, dim = weight.shape
    too_large = None
    if (
        dim > interface.MAX_DIM
        or n_features > interface.MAX_FEATURES
        or n_features * dim > interface.MAX_FEATURE_WEIGHTS
    ):
        too_large = (
            f"it takes up to D = {interface.MAX_DIM} and F = {interface.MAX_FEATURES} with F D below 2^31, "
            f"got D = {dim} and F = {n_features}"
        )
    return _choose(backend, more_demanding(rows, weight), too_large, "[N, F] values", n_features)


def more_demanding(rows: Tensor, weight: Tensor) -> Tensor:
    """Of two tensors that need not share a dtype, the one that may rule a backend out."""
    return weight if rows.dtype != torch.float64 and weight.dtype in (torch.float64, torch.bfloat16) else rows


def _choose(backend: str, rows: Tensor, too_large: str | None, held: str, width: int) -> str:
    """The reference would hold `held`, which takes `width` floats a row."""
    _checks.one_of("backend", backend, BACKENDS)
    if backend == "reference":
        return backend
    fused = backend if backend != "auto" else "triton" if rows.is_cuda else "cpu"
    unfit = _call_obstacle(fused, rows)
    obstacle = unfit or too_large or _MISSING[fused]
    if obstacle is None:
        return fused
    if backend != "auto":
        raise RuntimeError(f'backend="{backend}" cannot run this call: {obstacle}.{ADVICE}')
    if not unfit:  # the caller chose the device and the dtype, but cannot see this coming
        cost = f"That holds {held} in memory, at least {4 * width / 1e3:,.1f} MB for each 1,000 rows."
        _warn_once(fused, obstacle, cost)
    return "reference"


def explain() -> dict[str, dict[str, str]]:
    """For people: each backend's state here, and what "auto" takes on each device and why."""
    devices = {"cpu": "cpu", "cuda": "triton"} if torch.cuda.is_available() else {"cpu": "cpu"}
    obstacles = {"triton": _MISSING["triton"] or "PyTorch sees no GPU"} | {
        backend: _MISSING[backend] or _device_obstacle(backend, torch.device(device))
        for device, backend in devices.items()
    }
    ready = {
        "triton": "available: fused GPU kernels",
        "cpu": f"available: C++ {cpu.default_isa()} kernels on {torch.get_num_threads()} thread(s)",
    }
    states = {name: f"unavailable: {why}" if why else ready[name] for name, why in obstacles.items()}
    choices = {
        device: f"reference, because {obstacles[backend]}"
        if obstacles[backend]
        else f"{backend}, the fastest for float32, float16 and bfloat16"
        for device, backend in devices.items()
    }
    return {"backends": states | {"reference": "available: plain PyTorch"}, "auto": choices}

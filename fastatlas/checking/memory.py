"""Peak memory of a call, counted wherever it is allocated: by torch, by a compiler's code or by C++."""

import ctypes
import gc
import math
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path

import torch

_RESET_PEAK = Path("/proc/self/clear_refs")


def _listed_bytes(path: str, field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path(path).read_text())
    assert found is not None
    return 1024 * int(found[1])


def available_bytes() -> float:
    """What this process can still take of the CPU's memory. Infinite but on Linux: the others swap."""
    if platform.system() != "Linux":
        return math.inf
    available = _listed_bytes("/proc/meminfo", "MemAvailable")
    # A container's limit, in version 2 and in version 1 of Linux's control groups.
    for path in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            available = min(available, int(limit) - _listed_bytes("/proc/self/status", "VmRSS"))
    return available


def ran_out(error: Exception) -> bool:
    """Whether `error` says that memory ran out. On a CPU, torch raises a plain RuntimeError for that."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def can_measure(device: torch.device) -> bool:
    """Whether `peak_bytes` works: on a GPU, and on a CPU under Linux with glibc."""
    if device.type == "cpu":
        return platform.libc_ver()[0] == "glibc" and os.access(_RESET_PEAK, os.W_OK)
    return device.type == "cuda"


def peak_bytes(call: Callable[[], object], device: str | torch.device) -> int:
    """The most that `call` holds at once beyond what was held before it, its results included.

    On a GPU this is the caching allocator's peak. On a CPU it is the resident set's.
    """
    gc.collect()
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages unseen
    _RESET_PEAK.write_text("5")
    before = _listed_bytes("/proc/self/status", "VmRSS")
    call()
    return max(0, _listed_bytes("/proc/self/status", "VmHWM") - before)

"""Peak memory of a call, counted wherever it is allocated: by torch, by a compiler's code or by C++."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path

import torch


def _status_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return 1024 * int(found[1])


def peak_bytes(call: Callable[[], object], device: str | torch.device) -> int:
    """The most that `call` holds at once beyond what was held before it, its results included.

    On a GPU this is the caching allocator's peak. On a CPU it is the resident set's, on Linux with glibc.
    """
    gc.collect()
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_bytes("VmRSS")
    call()
    return max(0, _status_bytes("VmHWM") - before)

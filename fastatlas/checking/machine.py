"""What a result was measured on."""

import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path

import torch

import fastatlas


def _processor() -> str:
    if platform.system() == "Darwin":
        return subprocess.check_output(
            ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True
        ).strip()
    listing = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*: (.+)$", listing.read_text(), re.M) if listing.exists() else None
    return found[1] if found else platform.machine()


def describe(device: str | torch.device) -> dict[str, str | int]:
    """The hardware and the versions. On a GPU, "hardware" is the card."""
    device = torch.device(device)
    triton = next(iter(importlib.metadata.distributions(name="triton")), None)
    return {
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "device": device.type,
        "isa": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count() or 1,
        "threads": torch.get_num_threads(),
        "fastatlas": fastatlas.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton.version if triton else "none",
    }

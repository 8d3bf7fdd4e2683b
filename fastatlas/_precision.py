"""Which dtype a computation runs in."""

import contextlib

import torch
from torch import Tensor


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which `nn.Linear` would read this tensor: autocast's, when that is on and applies."""
    device = tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()

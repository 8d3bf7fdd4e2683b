"""What PyTorch is doing around the current call."""

import torch
from torch.autograd import forward_ad


def recomputing() -> bool:
    """Whether this forward pass runs inside a backward pass, as when activation checkpointing repeats it."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is on."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether this is a DTensor, told without importing its package."""
    return hasattr(tensor, "to_local")

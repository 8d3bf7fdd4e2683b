"""What PyTorch is doing around the current call."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PLAIN = {torch.Tensor, torch.nn.Parameter, type(None), bool, int, float, str, torch.dtype}


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import the compiler: it runs once, in tracing."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def recomputing() -> bool:
    """Whether this forward pass runs inside a backward pass, as when activation checkpointing repeats it."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def exporting() -> bool:
    """`torch.compiler.is_exporting()`, which torch 2.11 folds to True in every compiled graph."""
    return torch.compiler._is_exporting_flag


def transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is on."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def traced(arguments: Iterable[object]) -> bool:
    """Whether a compiler, tracer, transform, mode or subclass stands between us and the tensors' values."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or not _PLAIN.issuperset(map(type, arguments))
    )


def intercepted(arguments: Iterable[object]) -> bool:
    """Whether one of those, or a profiler, needs to see an operator."""
    return bool(
        traced(arguments)
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._autograd._profiler_enabled()
    )


def is_sharded(tensor: object) -> bool:
    """Whether this is a DTensor, told without importing its package."""
    return hasattr(tensor, "to_local")


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Eval mode for the block; afterwards each submodule is back in its own mode."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True

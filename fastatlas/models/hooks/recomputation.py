"""Finding the activation checkpoints around the current call, which will run it again during backward.

torch has no public way to ask this, so this file reads its internals. The tests cover each of them.
"""

import inspect
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from fastatlas.models.hooks.interception import Wrapper

_AUTOGRAD: Any = torch._C._autograd


def enclosing_checkpoints() -> list[Any]:
    """An object for each checkpoint that the current call is inside. It lives as long as the graph does."""
    return _reentrant_checkpoints() + _non_reentrant_checkpoints()


def wrap_recomputation(checkpoint: Any, wrapper: Wrapper) -> None:
    """Make the checkpoint repeat its forward pass through `wrapper`."""
    name = "apply" if isinstance(checkpoint, BackwardCFunction) else "recompute_fn"
    recompute: Callable[..., Any] | None = vars(checkpoint).get(name)
    # A strong reference would be a cycle, and keep the checkpoint's inputs until the next garbage collection.
    reference = weakref.ref(checkpoint)

    def wrapped(*args: Any) -> Any:
        node = reference()
        return wrapper(recompute or getattr(type(node), name).__get__(node), args, {})

    setattr(checkpoint, name, wrapped)


def set_even_in_checkpoint(owner: object, name: str, value: object) -> None:
    """`setattr`, for a change that a checkpoint's repeat does not need.

    Inside a checkpoint, `torch.compile` refuses any plain change to a Python object, since the compiled
    backward pass would not repeat it.
    """
    if torch.compiler.is_compiling():
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
            setattr, owner, name, value
        )
    else:
        setattr(owner, name, value)


def _reentrant_checkpoints() -> list[BackwardCFunction]:
    """The autograd Functions whose forward is running. DeepSpeed and Megatron checkpoint this way too."""
    # A Function's forward turns forward-mode gradients off, which spares other calls the walk up the stack.
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return []
    nodes = []
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount:
            first_argument = frame.f_locals.get(code.co_varnames[0])
            if isinstance(first_argument, BackwardCFunction):
                nodes.append(first_argument)
    return nodes


def _non_reentrant_checkpoints() -> list[Any]:
    """Each has a pair of saved-tensor hooks that refers to it. Only the top of that stack can be read."""
    stack = []
    while (hooks := _AUTOGRAD._top_saved_tensors_default_hooks(False)) is not None:
        stack.append(hooks)
        _AUTOGRAD._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        _AUTOGRAD._push_saved_tensors_default_hooks(*hooks)
    return [
        cell.cell_contents
        for pack, _ in stack
        if getattr(pack, "__module__", None) == "torch.utils.checkpoint"
        for cell in pack.__closure__ or ()
        if hasattr(cell.cell_contents, "recompute_fn")
    ]

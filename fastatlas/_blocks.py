"""Runs a formula of the reference on a block of rows at a time, so that its memory does not grow with N.

Autograd would keep every block's intermediate tensors, so the backward pass computes each block again.
`torch.utils.checkpoint` does that too, but it would add up the weights' gradients in their own 16 bits.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastatlas._torch import at_least_float32, autocast_dtype, transforming, without_autocast

# The elements of a block's largest tensor. More takes memory. Fewer takes more launches, which a GPU minds.
CPU_BLOCK = 1 << 21
DEVICE_BLOCK = 1 << 24

Formula = Callable[..., tuple[Any, ...]]


class _Plan(NamedTuple):
    formula: Formula
    n_row_arguments: int  # the formula's first arguments have one entry for each row; the others are weights
    block_rows: int


def in_blocks(
    formula: Formula, rows: Sequence[Tensor | None], weights: Sequence[Tensor | None], held_per_row: int
) -> tuple[Any, ...]:
    """`formula(*rows, *weights)`, for a formula that treats each row on its own.

    Args:
        formula: returns a tuple. Each item is None, or a tensor with the rows' leading dimensions.
        rows: the first is [..., width]. The others have the same leading dimensions, or are None.
        weights: what all rows share.
        held_per_row: the elements that each row adds to the formula's largest tensor.
    """
    first = rows[0]
    assert first is not None
    # A traced graph must serve any number of rows, so it cannot loop over them.
    if torch.compiler.is_compiling() or first.is_meta:
        return formula(*rows, *weights)
    leading = first.shape[:-1]
    n_rows = math.prod(leading)
    if not isinstance(n_rows, int):
        return formula(*rows, *weights)

    # Each block reads all the weights, so one that is smaller than they are would only waste time.
    weight_sizes = [weight.numel() for weight in weights if weight is not None]
    block_size = max([CPU_BLOCK if first.is_cpu else DEVICE_BLOCK, *weight_sizes])
    plan = _Plan(formula, len(rows), block_rows=max(1, block_size // max(1, held_per_row)))
    if n_rows <= plan.block_rows:
        return formula(*rows, *weights)

    flat_rows = [None if tensor is None else tensor.flatten(0, len(leading) - 1) for tensor in rows]
    if transforming():  # torch.func differentiates the loop itself
        outputs = _forward(plan, [*flat_rows, *weights])
    else:
        outputs = _Recomputed.apply(plan, *flat_rows, *weights)
    if len(leading) == 1:
        return tuple(outputs)
    return tuple(None if output is None else output.unflatten(0, leading) for output in outputs)


def _blocks(plan: _Plan, arguments: Sequence[Any]) -> list[slice]:
    return [slice(start, start + plan.block_rows) for start in range(0, len(arguments[0]), plan.block_rows)]


def _block_arguments(plan: _Plan, arguments: Sequence[Any], block: slice) -> list[Any]:
    """Each is a new view, so that its gradient is its own even if one argument was computed from another."""
    rows, weights = arguments[: plan.n_row_arguments], arguments[plan.n_row_arguments :]
    block_rows = [None if tensor is None else tensor[block] for tensor in rows]
    return block_rows + [None if weight is None else weight.view_as(weight) for weight in weights]


def _put(whole: Tensor | None, n_rows: int, block: slice, part: Tensor) -> Tensor:
    """Write a block's result. Keeping the parts for `torch.cat` would fragment the heap between blocks."""
    if whole is None:
        whole = part.new_empty((n_rows, *part.shape[1:]))
    whole[block] = part
    return whole


def _forward(plan: _Plan, arguments: Sequence[Any]) -> tuple[Tensor | None, ...]:
    outputs: dict[int, Tensor | None] = {}
    for block in _blocks(plan, arguments):
        for place, part in enumerate(plan.formula(*_block_arguments(plan, arguments, block))):
            outputs[place] = (
                None if part is None else _put(outputs.get(place), len(arguments[0]), block, part)
            )
    return tuple(outputs.values())


def _autocast_as_now(device: torch.device) -> Callable[[], contextlib.AbstractContextManager[object]]:
    """Makes contexts that restore the present setting of autocast."""
    dtype = autocast_dtype(torch.empty(0, dtype=torch.float32, device=device))
    if dtype == torch.float32:
        return lambda: without_autocast(device)
    return lambda: torch.autocast(device.type, dtype)


class _Recomputed(torch.autograd.Function):
    """`_forward`, which keeps only its arguments. Its backward pass can itself be differentiated."""

    @staticmethod
    def forward(ctx: Any, plan: _Plan, *arguments: Any) -> tuple[Tensor | None, ...]:
        ctx.plan, ctx.autocast = plan, _autocast_as_now(arguments[0].device)
        ctx.save_for_backward(*arguments)
        ctx.set_materialize_grads(False)
        return _forward(plan, arguments)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, arguments = ctx.plan, ctx.saved_tensors
        wanted = [place for place, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        totals: list[Any] = [None] * len(arguments)
        for block in _blocks(plan, arguments):
            with torch.enable_grad(), ctx.autocast():
                inputs = _block_arguments(plan, arguments, block)
                outputs = plan.formula(*inputs)
            used = [i for i, grad in enumerate(upstream) if grad is not None and outputs[i].requires_grad]
            grads = torch.autograd.grad(
                outputs=[outputs[i] for i in used],
                inputs=[inputs[place] for place in wanted],
                grad_outputs=[upstream[i][block] for i in used],  # type: ignore[index]
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
            for place, grad in zip(wanted, grads, strict=True):
                if grad is None:
                    continue
                if place < plan.n_row_arguments:
                    totals[place] = _put(totals[place], len(arguments[0]), block, grad)
                else:
                    totals[place] = at_least_float32(grad) if totals[place] is None else totals[place] + grad
        return None, *totals  # autograd rounds each to its argument's dtype

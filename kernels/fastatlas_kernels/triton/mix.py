"""Which kernels compute the mix and its gradients.

form      forward                                      backward
dense     forward; or, if few rows, encode + decode    backward_codes + backward_decoder + two matmuls
small D   small_forward                                small_backward + two matmuls
routed    a sort + encode + expand + combine           backward_codes + routed_weights + expand + combine

With a frame, `enter` runs before each of those, and `leave` runs after backward. Forward needs no `leave`,
because its last kernel converts x_hat to the data's units as it stores it.

With given codes, the same kernels run without those of the encoders: see `given_codes.py`.
"""

from collections.abc import Iterator

import torch

from fastatlas_kernels.interface import MixBackwardCall, MixCall, MixGradients, MixOutputs, mix_gradients
from fastatlas_kernels.triton.blocks import OutputFrame
from fastatlas_kernels.triton.config import (
    FEW_ROWS,
    Problem,
    cdiv,
    dot_precision,
    dot_side,
    on_device_of,
    tile_for,
)
from fastatlas_kernels.triton.decode import decode
from fastatlas_kernels.triton.dense import dense_backward, dense_forward
from fastatlas_kernels.triton.frame_enter import enter
from fastatlas_kernels.triton.frame_leave import leave
from fastatlas_kernels.triton.given_codes import backward_to_given_codes, enter_with_codes
from fastatlas_kernels.triton.routed import routed_backward, routed_forward
from fastatlas_kernels.triton.routing import make_plan
from fastatlas_kernels.triton.small_forward import is_small

# With no backward to follow, rows go in chunks whose codes take this much memory, or twice x's if that is
# more. A larger chunk saves launches.
CHUNK_BYTES = 128 << 20


def _problem(call: MixCall, with_error: bool) -> Problem:
    n_charts, dim, chart_dim = call.dec_weight.shape
    return Problem(
        dim=dim,
        n_charts=n_charts,
        chart_dim=chart_dim,
        padded_chart_dim=dot_side(chart_dim),
        width=call.alpha.shape[1],
        routed=call.charts is not None,
        relu=call.relu,
        with_error=with_error,
        half=call.dtype != torch.float32,
        precision=dot_precision(call.dtype),
        given_codes=call.given_codes is not None,
    )


def _stores_codes(call: MixCall) -> bool:
    """Given codes are stored already, and the small-D kernels keep theirs in registers."""
    _, dim, chart_dim = call.dec_weight.shape
    return call.given_codes is None and (call.charts is not None or not is_small(dim, chart_dim))


def mix_outputs(call: MixCall) -> MixOutputs:
    n_rows, width = call.alpha.shape
    n_charts, dim, chart_dim = call.dec_weight.shape
    empty, save = call.alpha.new_empty, call.save
    plan_size = 0 if call.charts is None else n_charts + 1 + n_rows * width
    return MixOutputs(
        x_hat=empty((n_rows, dim), dtype=call.dtype),
        error=empty(n_rows if call.with_error else 0),
        codes=empty((n_rows, width, chart_dim) if save and _stores_codes(call) else 0, dtype=call.dtype),
        residual=empty((n_rows, dim) if save and call.with_error else 0, dtype=call.dtype),
        plan=empty(plan_size if save else 0, dtype=torch.int64),
    )


def _row_chunks(call: MixCall, outputs: MixOutputs, problem: Problem) -> Iterator[tuple[MixCall, MixOutputs]]:
    """The call and its outputs, cut by rows if the codes of all rows would take too much memory."""
    n_rows = len(call.alpha)
    budget = max(CHUNK_BYTES // call.dtype.itemsize, 2 * n_rows * problem.dim)
    step = cdiv(budget, 128 * problem.width * problem.chart_dim) * 128  # whole tiles of up to 128 rows
    if call.save or step >= n_rows or not _stores_codes(call):
        yield call, outputs
        return
    for first in range(0, n_rows, step):
        rows = slice(first, first + step)
        chunk = call._replace(
            x=call.x[rows],
            alpha=call.alpha[rows],
            charts=None if call.charts is None else call.charts[rows],
            mask=None if call.mask is None else call.mask[rows],
        )
        yield chunk, outputs._replace(x_hat=outputs.x_hat[rows], error=outputs.error[rows])


def mix_forward(call: MixCall) -> MixOutputs:
    outputs = mix_outputs(call)
    if len(call.alpha) == 0:
        outputs.plan.zero_()
        return outputs
    with on_device_of(call.alpha):
        problem = _problem(call, call.with_error)
        for chunk, chunk_outputs in _row_chunks(call, outputs, problem):
            plan = None
            if chunk.charts is not None:
                plan = make_plan(
                    chunk.charts, problem.n_charts, chunk.mask, out=outputs.plan if call.save else None
                )
            frame = OutputFrame()
            if chunk.scale is not None:
                frame = OutputFrame(chunk.x, chunk.mask, chunk.shift, chunk.scale)
            if problem.given_codes:
                chunk = enter_with_codes(chunk, problem)
            elif chunk.scale is not None:
                chunk, _ = enter(chunk, None, plan, problem)

            if plan is not None:
                routed_forward(chunk, plan, chunk_outputs, frame, problem)
            elif chunk.given_codes is not None:
                tile = tile_for("few_decode" if len(chunk.alpha) <= FEW_ROWS else "decode", problem)
                decode(chunk, chunk.given_codes, chunk_outputs, frame, problem, tile)
            else:
                dense_forward(chunk, chunk_outputs, frame, problem)
    return outputs


def mix_backward(call: MixBackwardCall) -> MixGradients:
    forward = call.forward
    if len(forward.alpha) == 0:
        grads = mix_gradients(call)
        for grad in grads:
            if grad is not None:
                grad.zero_()
        return grads
    with on_device_of(forward.alpha):
        problem = _problem(forward, with_error=call.grad_error is not None)
        grad_error = call.grad_error
        if grad_error is not None and forward.scale is not None:
            grad_error = grad_error * forward.scale
            if forward.mask is not None:
                grad_error = grad_error.where(forward.mask, 0)
        if problem.given_codes:
            return backward_to_given_codes(call, grad_error, problem)

        backward = routed_backward if problem.routed else dense_backward
        if forward.scale is None:
            grads = backward(call, problem)
            if call.need_grad_x and call.grad_error is not None:  # the chart error also depends on x directly
                grads.x.addcmul_(call.residual, call.grad_error[:, None], value=-2)
            return grads

        framed, masked_grad = enter(forward, call.grad_x_hat, call.plan if problem.routed else None, problem)
        grad_x_hat = call.grad_x_hat if masked_grad is None else masked_grad
        grads = backward(call._replace(forward=framed, grad_x_hat=grad_x_hat, grad_error=grad_error), problem)
        grads.alpha.mul_(forward.scale)
        return leave(call, grad_error, grads, problem)

"""The routed form: the order of its kernels.

Different programs compute a row's k outputs. Without atomics, those must be stored before they can be added
up. A whole [N, k, D] tensor would be too large, so they go through a buffer, a chunk of columns at a time.
"""

import torch
from torch import Tensor

from fastatlas_kernels.interface import MixBackwardCall, MixCall, MixGradients, MixOutputs
from fastatlas_kernels.triton.backward_codes import backward_codes
from fastatlas_kernels.triton.blocks import OutputFrame
from fastatlas_kernels.triton.config import Problem, cdiv, tile_for
from fastatlas_kernels.triton.encode import codes_buffer, encode
from fastatlas_kernels.triton.routed_combine import combine_gradients, combine_outputs
from fastatlas_kernels.triton.routed_expand import ColumnChunk, expand
from fastatlas_kernels.triton.routed_weights import routed_weights

# The buffer may take this much memory, or twice x's if that is more. A larger one saves launches.
BUFFER_BYTES = 64 << 20


def _column_chunks(call: MixCall, problem: Problem) -> list[ColumnChunk]:
    """Chunks that cover D. They share one buffer."""
    n_rows, tile = len(call.alpha), tile_for("routed_expand", problem)
    blocks = range(cdiv(problem.dim, tile.cols))
    block_size = n_rows * problem.width * tile.cols
    budget = max(BUFFER_BYTES // call.dtype.itemsize, 2 * n_rows * problem.dim)
    step = max(1, min(budget // block_size, len(blocks)))
    buffer = call.alpha.new_empty(step * block_size, dtype=call.dtype)
    combine_tile = tile_for("routed_combine", problem)._replace(cols=tile.cols)
    return [ColumnChunk(buffer, blocks[first : first + step], tile, combine_tile) for first in blocks[::step]]


def routed_forward(
    call: MixCall, plan: Tensor, outputs: MixOutputs, frame: OutputFrame, problem: Problem
) -> None:
    codes = call.given_codes
    if codes is None:
        codes = codes_buffer(call, outputs, problem)
        encode(call, plan, codes, problem, tile_for("routed_encode", problem))
    chunks = _column_chunks(call, problem)
    n_blocks = chunks[-1].blocks.stop
    errors = call.alpha.new_empty(len(call.alpha), n_blocks) if problem.with_error else None
    for chunk in chunks:
        expand(codes, call.dec_weight, call.dec_bias, call.charts, plan, chunk, problem)
        combine_outputs(call, chunk, outputs, errors, frame, problem)
    if errors is not None:
        torch.sum(errors, 1, out=outputs.error)


def routed_backward(call: MixBackwardCall, problem: Problem) -> MixGradients:
    """x's gradient lacks the chart error's direct term, which the caller adds."""
    forward = call.forward
    grad_alpha, grad_codes = backward_codes(call, problem)
    grads = routed_weights(call, grad_codes, problem)
    grad_x = forward.x.new_empty(forward.x.shape if call.need_grad_x else 0)
    if call.need_grad_x:
        for chunk in _column_chunks(forward, problem):
            expand(grad_codes, forward.enc_weight, None, forward.charts, call.plan, chunk, problem)
            combine_gradients(forward, chunk, grad_x, problem)
    return MixGradients(grad_x, grad_alpha, *grads, given_codes=grad_codes if problem.given_codes else None)

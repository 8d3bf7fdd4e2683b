"""The routed backward's sums over rows: all four weight gradients, for one run and one tile of columns.
With given codes there are only the decoders' two.

A chart with at most one run, an empty one included, is written straight to the gradient. Any other chart's
runs go to float32 partial sums for `routed_finish`, so even one chart fills the GPU.

On sm_90 the 16-bit tiles need one stage. Two loads here feed both a wgmma and elementwise code, and Triton
then gives them no spare buffer: the next copy overwrites what the wgmma still reads.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastatlas_kernels.interface import MixBackwardCall, Weights
from fastatlas_kernels.triton.backward_decoder import add_decoder_grads, load_transposed, store_decoder_grads
from fastatlas_kernels.triton.blocks import dot, load_codes, load_decoder, only_if, span, store_tile
from fastatlas_kernels.triton.config import Problem, cdiv, slice_rows, tile_for
from fastatlas_kernels.triton.routed_finish import finish, partial_slot
from fastatlas_kernels.triton.routing import count_runs, find_run, load_pairs


@triton.jit
def _store_grads(
    grads: tl.tuple, slot: tl.tensor, cols: tl.tensor, col_valid: tl.tensor, sums: tl.tuple, P: tl.constexpr
) -> None:
    encoder_sum, code_sum, weight_sum, bias_sum = sums
    if not P.given_codes:
        axes, axis_valid = span(0, P.padded_chart_dim, P.chart_dim)
        units = slot * P.chart_dim + axes
        store_tile(grads.enc_weight, P.dim, units, axis_valid, cols, col_valid, tl.trans(encoder_sum))
        tl.store(grads.enc_bias + units, code_sum, only_if(tl.program_id(1) == 0, axis_valid))
    store_decoder_grads(grads.dec_weight, grads.dec_bias, slot, cols, col_valid, weight_sum, bias_sum, P)


@triton.jit(do_not_specialize=["length"])
def routed_weights_kernel(
    grad_x_hat: tl.tensor,  # [N, D]
    grad_error: tl.tensor,  # [N], or None
    x: tl.tensor,  # [N, D]
    alpha: tl.tensor,  # [N, k]
    charts: tl.tensor,  # [N, k]
    plan: tl.tensor,
    codes: tl.tensor,  # [N, k, d]
    grad_codes: tl.tensor,  # [N, k, d]
    dec_weight: tl.tensor,  # [m, D, d]
    dec_bias: tl.tensor,  # [m, D]
    grads: tl.tuple,  # out: `Weights`
    parts: tl.tuple,  # out: `Weights` of partial sums, with slots in place of charts
    length: tl.tensor,  # pairs in a run
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    chart, start, stop, begin = find_run(plan, charts, tl.program_id(0), length, P)
    if (begin >= stop) & (tl.program_id(0) >= P.n_charts):
        return
    cols, col_valid = span(tl.program_id(1) * T.cols, T.cols, P.dim)
    decoder = load_decoder(dec_weight, chart, cols, col_valid, P)
    bias = tl.load(dec_bias + chart * P.dim + cols, col_valid, 0.0).to(tl.float32)
    encoder_sum = tl.full((T.cols, P.padded_chart_dim), 0, tl.float32)
    code_sum = tl.full((T.rows, P.padded_chart_dim), 0, tl.float32)
    weight_sum = tl.full((T.cols, P.padded_chart_dim), 0, tl.float32)
    bias_sum = tl.full((T.cols, 16 if T.bias_by_dot else 1), 0, tl.float32)

    # An empty chart skips the loop, so that its gradients are zero whatever its weights hold.
    count = tl.minimum(stop - begin, length).to(tl.int32)
    if count > 0:
        for done in range(0, count, T.rows):
            pairs, rows, row_valid = load_pairs(plan, begin + done, stop, P, T)
            g = load_transposed(grad_x_hat, rows, row_valid, cols, col_valid, P).to(tl.float32)
            if P.given_codes and not P.with_error:  # then there may be no x
                x_tile = tl.zeros_like(g)
            else:
                x_tile = load_transposed(x, rows, row_valid, cols, col_valid, P)
            g_error = tl.load(grad_error + rows, row_valid, 0.0)[None, :] if P.with_error else 0.0
            code = load_codes(codes, pairs, row_valid, P)
            weight = tl.load(alpha + pairs, row_valid, 0.0)
            weight_sum, bias_sum = add_decoder_grads(
                weight_sum, bias_sum, decoder, bias, code, weight, g, x_tile.to(tl.float32), g_error, P, T
            )
            if not P.given_codes:
                grad_code = load_codes(grad_codes, pairs, row_valid, P)
                encoder_sum = dot(x_tile, grad_code, encoder_sum, P, T)
                code_sum += grad_code.to(tl.float32)

    sums = (encoder_sum, tl.sum(code_sum, 0), weight_sum, bias_sum)
    if stop - start <= length:
        _store_grads(grads, chart, cols, col_valid, sums, P)
    else:
        _store_grads(parts, partial_slot(start, begin, length), cols, col_valid, sums, P)


def routed_weights(call: MixBackwardCall, grad_codes: Tensor, problem: Problem) -> Weights:
    forward, tile = call.forward, tile_for("routed_weights", problem)
    n_pairs, blocks = forward.alpha.numel(), cdiv(problem.dim, tile.cols)
    length = slice_rows(n_pairs, blocks, tile, tile.rows)
    n_slots = 2 * cdiv(n_pairs, length)  # see `partial_slot`
    grads = Weights._make(weight.new_empty(weight.shape) for weight in forward.weights)
    parts = Weights._make(forward.alpha.new_empty((n_slots, *weight.shape[1:])) for weight in forward.weights)
    routed_weights_kernel[count_runs(len(forward.alpha), length, problem), blocks](
        call.grad_x_hat,
        call.grad_error,
        forward.x,
        forward.alpha,
        forward.charts,
        call.plan,
        call.codes,
        grad_codes,
        forward.dec_weight,
        forward.dec_bias,
        grads,
        parts,
        length,
        problem,
        tile,
        **tile.options,
    )
    finish(call, parts, grads, length, problem)
    return grads

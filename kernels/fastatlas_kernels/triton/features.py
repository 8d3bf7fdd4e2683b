"""Top-k features, on the routed gate's kernels. Only `pulls_kernel` is their own.

y = sum_j v_j Wd_j and dx = sum_j dv_j We_j are the sum that gives a gate its dx. The gradients of Wd and We
are the sum that gives a gate its dw, and share one plan.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastatlas_kernels.interface import Features, Gate, feature_gradients, feature_outputs
from fastatlas_kernels.triton.blocks import load_tile, relu_backward, row_span, span
from fastatlas_kernels.triton.config import cdiv, on_device_of, tile_for
from fastatlas_kernels.triton.gate import gate_problem, logits_tile, sum_by_chart, sum_by_row
from fastatlas_kernels.triton.gate_routed import routed_gate
from fastatlas_kernels.triton.routing import make_plan


@triton.jit(do_not_specialize=["n_pairs"])
def pulls_kernel(
    grad_y: tl.tensor,  # [N, D]
    grad_values: tl.tensor,  # [N, k], or None
    dec_weight: tl.tensor,  # [F, D]
    values: tl.tensor,  # [N, k]
    indices: tl.tensor,  # [N, k]
    pulls: tl.tensor,  # out: [N, k], dv_j = dy . Wd_j where v_j > 0
    n_pairs: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    pairs, live = row_span(tl.program_id(0), n_pairs, T.rows)
    rows, chosen = pairs // P.width, tl.load(indices + pairs, live, 0)
    products = tl.full((T.rows, T.cols), 0, tl.float32)
    for first in range(0, P.dim, T.cols):
        cols, inside = span(first, T.cols, P.dim)
        decoders = load_tile(dec_weight, P.dim, chosen, live, cols, inside).to(tl.float32)
        products += load_tile(grad_y, P.dim, rows, live, cols, inside) * decoders
    total = tl.sum(products, 1)
    if grad_values is not None:
        total += tl.load(grad_values + pairs, live, 0.0)
    tl.store(pulls + pairs, relu_backward(total, tl.load(values + pairs, live, 0.0)), live)


def features_forward(x: Tensor, weights: Features, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    y, values, indices = feature_outputs(x, top_k)
    if x.shape[0] == 0:
        return y, values, indices
    with on_device_of(x):
        encoder = Gate(weights.enc_weight, weights.enc_bias)
        problem = gate_problem(encoder, top_k, routed=True)._replace(relu=True)
        routed_gate(x, encoder, values, indices, None, None, problem, logits_tile(x, problem))
        sum_by_row(values, indices, Gate(weights.dec_weight), y, problem)
    return y, values, indices


def features_backward(
    grad_y: Tensor,
    grad_values: Tensor | None,
    x: Tensor,
    weights: Features,
    values: Tensor,
    indices: Tensor,
    need_grad_x: bool,
) -> tuple[Tensor, Features]:
    grad_x, grads = feature_gradients(x, weights, need_grad_x)
    if x.shape[0] == 0:
        return grad_x, Features(*(grad.zero_() for grad in grads))
    with on_device_of(x):
        encoder, decoder = Gate(weights.enc_weight), Gate(weights.dec_weight)
        problem = gate_problem(encoder, values.shape[1], routed=True)._replace(relu=True)
        pulls, tile = values.new_empty(values.shape), tile_for("feature_pulls", problem)
        pulls_kernel[(cdiv(pulls.numel(), tile.rows),)](
            grad_y,
            grad_values,
            decoder.weight,
            values,
            indices,
            pulls,
            pulls.numel(),
            problem,
            tile,
            **tile.options,
        )
        if need_grad_x:
            sum_by_row(pulls, indices, encoder, grad_x, problem)
        plan = make_plan(indices, problem.n_charts)
        # The decoder has no bias. The sum for one goes where the encoder's then overwrites it.
        sum_by_chart(values, indices, plan, grad_y, decoder, grads.dec_weight, grads.enc_bias, problem)
        sum_by_chart(pulls, indices, plan, x, encoder, grads.enc_weight, grads.enc_bias, problem)
    return grad_x, grads

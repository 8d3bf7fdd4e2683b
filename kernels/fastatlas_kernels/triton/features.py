"""Top-k features, on the routed gate's kernels. Only `feature_grad_kernel` is their own.

y = sum_j v_j Wd_j and dx = sum_j dv_j We_j have the form of a gate's dx, so `sum_by_row` computes them.
The gradients of Wd and We have the form of a gate's dw, so `sum_by_chosen_chart` computes those.
"""

import triton
import triton.language as tl

from fastatlas_kernels.interface import (
    FeaturesBackwardCall,
    FeaturesCall,
    FeaturesGradients,
    FeaturesOutputs,
    Gate,
    features_gradients,
    features_outputs,
)
from fastatlas_kernels.triton.blocks import load_tile, relu_backward, row_span, span
from fastatlas_kernels.triton.config import cdiv, on_device_of, tile_for
from fastatlas_kernels.triton.gate import gate_problem, sum_by_row
from fastatlas_kernels.triton.gate_routed import rank, select
from fastatlas_kernels.triton.gate_weight import sum_by_chosen_chart
from fastatlas_kernels.triton.routing import make_plan


@triton.jit(do_not_specialize=["n_pairs"])
def feature_grad_kernel(
    grad_y: tl.tensor,  # [N, D]
    grad_values: tl.tensor,  # [N, k], or None
    dec_weight: tl.tensor,  # [F, D]
    values: tl.tensor,  # [N, k]
    indices: tl.tensor,  # [N, k]
    grad_logits: tl.tensor,  # out: [N, k], dv_j = dy . Wd_j where v_j > 0
    n_pairs: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    pairs, row_valid = row_span(tl.program_id(0), n_pairs, T.rows)
    rows, chosen = pairs // P.width, tl.load(indices + pairs, row_valid, 0)
    products = tl.full((T.rows, T.cols), 0, tl.float32)
    for first in range(0, P.dim, T.cols):
        cols, col_valid = span(first, T.cols, P.dim)
        decoders = load_tile(dec_weight, P.dim, chosen, row_valid, cols, col_valid).to(tl.float32)
        products += load_tile(grad_y, P.dim, rows, row_valid, cols, col_valid) * decoders
    total = tl.sum(products, 1)
    if grad_values is not None:
        total += tl.load(grad_values + pairs, row_valid, 0.0)
    tl.store(grad_logits + pairs, relu_backward(total, tl.load(values + pairs, row_valid, 0.0)), row_valid)


def features_forward(call: FeaturesCall) -> FeaturesOutputs:
    x, outputs = call.x, features_outputs(call)
    if len(x) == 0:
        return outputs
    with on_device_of(x):
        encoder, decoder = Gate(call.enc_weight, call.enc_bias), Gate(call.dec_weight)
        problem = gate_problem(encoder, call.top_k, routed=True)._replace(relu=True)
        candidates = select(x, encoder, problem)
        rank(candidates, None, outputs.values, outputs.indices, None, problem)
        sum_by_row(outputs.values, outputs.indices, decoder, outputs.y, problem)
    return outputs


def features_backward(call: FeaturesBackwardCall) -> FeaturesGradients:
    x, values, indices, grads = call.forward.x, call.values, call.indices, features_gradients(call)
    if len(x) == 0:
        for grad in grads:
            grad.zero_()
        return grads
    with on_device_of(x):
        encoder, decoder = Gate(call.forward.enc_weight), Gate(call.forward.dec_weight)
        problem = gate_problem(encoder, call.forward.top_k, routed=True)._replace(relu=True)
        grad_logits, tile = values.new_empty(values.shape), tile_for("feature_grad", problem)
        feature_grad_kernel[(cdiv(values.numel(), tile.rows),)](
            call.grad_y,
            call.grad_values,
            decoder.weight,
            values,
            indices,
            grad_logits,
            values.numel(),
            problem,
            tile,
            **tile.options,
        )
        if call.need_grad_x:
            sum_by_row(grad_logits, indices, encoder, grads.x, problem)
        plan = make_plan(indices, problem.n_charts)
        # The decoder has no bias. Its sum for one goes to the encoder's, and the next line overwrites it.
        sum_by_chosen_chart(
            values, indices, plan, call.grad_y, decoder, grads.dec_weight, grads.enc_bias, problem
        )
        sum_by_chosen_chart(grad_logits, indices, plan, x, encoder, grads.enc_weight, grads.enc_bias, problem)
    return grads

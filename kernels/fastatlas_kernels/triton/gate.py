"""Launchers of the gate. Its products have float32's accuracy, whatever torch's TF32 setting."""

import torch
from torch import Tensor

from fastatlas_kernels.interface import (
    Gate,
    GateBackwardCall,
    GateCall,
    GateGradients,
    GateOutputs,
    gate_gradients,
    gate_outputs,
)
from fastatlas_kernels.triton.config import (
    FEW_ROWS,
    MIN_DOT,
    Problem,
    Tile,
    architecture,
    cdiv,
    on_device_of,
    tile_for,
)
from fastatlas_kernels.triton.gate_dense import dense_gate
from fastatlas_kernels.triton.gate_grads import gate_rows_kernel, gate_weight_kernel, logits_grad_kernel
from fastatlas_kernels.triton.gate_routed import rank, select
from fastatlas_kernels.triton.routing import make_plan


def gate_problem(gate: Gate, width: int, routed: bool) -> Problem:
    # NVIDIA's tensor cores reach float32's accuracy by three TF32 products. AMD's take float32 itself.
    precision = "tf32x3" if architecture().startswith("sm_") else "ieee"
    n_charts, dim = gate.weight.shape
    return Problem(
        dim=dim,
        n_charts=n_charts,
        chart_dim=1,
        padded_chart_dim=MIN_DOT,
        width=width,
        routed=routed,
        relu=False,
        with_error=False,
        half=False,
        precision=precision,
    )


def logits_tile(x: Tensor, problem: Problem) -> Tile:
    return tile_for("few_gate" if len(x) <= FEW_ROWS else "gate", problem)


def _gate(call: GateCall) -> Gate:
    """The gate's tensors, which the kernels take as one argument."""
    return Gate(call.weight, call.bias, call.temperature, call.mask, call.centre, call.scale)


def gate_forward(call: GateCall) -> GateOutputs:
    x, gate, outputs = call.x, _gate(call), gate_outputs(call)
    if len(x) == 0:
        return outputs
    entropy = outputs.entropy if call.with_entropy else None
    with on_device_of(x):
        problem = gate_problem(gate, outputs.alpha.shape[1], routed=call.top_k is not None)
        tile = logits_tile(x, problem)
        if call.top_k is None:
            dense_gate(x, gate, outputs.alpha, entropy, problem, tile)
            return outputs
        widest = problem._replace(width=call.n_tracked) if call.n_tracked else problem
        candidates = select(x, gate, widest, tile)
        rank(candidates, call.mask, outputs.alpha, outputs.charts, entropy, problem)
        if call.n_tracked:
            rank(candidates, call.mask, outputs.tracked_alpha, outputs.tracked_charts, None, widest)
    return outputs


def gate_backward(call: GateBackwardCall) -> GateGradients:
    x, gate, grads = call.forward.x, _gate(call.forward), gate_gradients(call)
    n_rows, charts = len(x), call.charts
    if n_rows == 0:
        grads.weight.zero_()
        grads.bias.zero_()
        return grads
    with on_device_of(x):
        problem = gate_problem(gate, call.alpha.shape[1], routed=charts is not None)
        grad_logits, tile = call.alpha.new_empty(call.alpha.shape), tile_for("gate_rows", problem)
        logits_grad_kernel[(cdiv(n_rows, tile.rows),)](
            call.grad_alpha,
            call.grad_entropy,
            call.alpha,
            gate.mask,
            grad_logits,
            n_rows,
            problem,
            tile,
            **tile.options,
        )
        if call.need_grad_x:
            sum_by_row(grad_logits, charts, gate, grads.x, problem)
        plan = None if charts is None else make_plan(charts, problem.n_charts)
        sum_by_chart(grad_logits, charts, plan, x, gate, grads.weight, grads.bias, problem)
    return grads


def sum_by_row(factors: Tensor, charts: Tensor | None, gate: Gate, out: Tensor, problem: Problem) -> None:
    """out[n] = sum_i factors[n, i] weight[i], for `factors` [N, width] and `out` [N, D]."""
    n_rows, tile = len(out), tile_for("gate_rows", problem)
    gate_rows_kernel[(cdiv(n_rows, tile.rows) * cdiv(problem.dim, tile.cols),)](
        factors, charts, gate, out, n_rows, problem, tile, **tile.options
    )


def sum_by_chart(
    factors: Tensor,
    charts: Tensor | None,
    plan: Tensor | None,
    x: Tensor,
    gate: Gate,
    grad_weight: Tensor,
    grad_bias: Tensor,
    problem: Problem,
) -> None:
    """grad_weight[i] = sum_n factors[n, i] x[n], and grad_bias[i] = sum_n factors[n, i]."""
    n_rows, tile = len(x), tile_for("gate_weight" if charts is None else "routed_gate_weight", problem)
    groups, blocks = cdiv(problem.n_charts, tile.units), cdiv(problem.dim, tile.cols)
    n_slices = max(1, min(tile.programs // (groups * blocks), cdiv(n_rows, tile.rows)))
    # A single slice is the gradient itself. Several are still to be added up, and so stay in float32.
    weight_slices, bias_slices = grad_weight, grad_bias
    if n_slices > 1:
        weight_slices = factors.new_empty(n_slices, problem.n_charts, problem.dim)
        bias_slices = factors.new_empty(n_slices, problem.n_charts)
    gate_weight_kernel[groups, blocks, n_slices](
        factors, charts, plan, x, gate, weight_slices, bias_slices, n_rows, problem, tile, **tile.options
    )
    if n_slices > 1:
        _add_slices(weight_slices, grad_weight)
        _add_slices(bias_slices, grad_bias)


def _add_slices(slices: Tensor, out: Tensor) -> None:
    if out.dtype == slices.dtype:
        torch.sum(slices, 0, out=out)
    else:
        out.copy_(slices.sum(0))

"""Launchers of the gate. Its products have float32's accuracy, whatever torch's TF32 setting."""

import torch
from torch import Tensor

from fastatlas_kernels.interface import Gate, GateOutputs, gate_gradients, gate_outputs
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
from fastatlas_kernels.triton.gate_routed import routed_gate
from fastatlas_kernels.triton.routing import make_plan


def gate_problem(gate: Gate, width: int, routed: bool) -> Problem:
    # Three TF32 products of the operands' halves reach NVIDIA's tensor cores. AMD's take float32 itself.
    precision = "tf32x3" if architecture().startswith("sm_") else "ieee"
    n_charts, dim = gate.weight.shape
    return Problem(dim, n_charts, 1, MIN_DOT, width, routed, False, False, False, precision)


def logits_tile(x: Tensor, problem: Problem) -> Tile:
    return tile_for("few_gate" if x.shape[0] <= FEW_ROWS else "gate", problem)


def gate_forward(x: Tensor, gate: Gate, top_k: int | None, with_entropy: bool, keep_x: bool) -> GateOutputs:
    outputs = alpha, charts, entropy, rows = gate_outputs(
        x, gate.weight.shape[0], top_k, with_entropy, keep_x
    )
    optional = entropy if with_entropy else None, rows if keep_x else None
    if x.shape[0] == 0:
        return outputs
    with on_device_of(x):
        problem = gate_problem(gate, alpha.shape[1], top_k is not None)
        tile = logits_tile(x, problem)
        if top_k is None:
            dense_gate(x, gate, alpha, *optional, problem, tile)
        else:
            routed_gate(x, gate, alpha, charts, *optional, problem, tile)
    return outputs


def gate_backward(
    grad_alpha: Tensor,
    grad_entropy: Tensor | None,
    x: Tensor,
    gate: Gate,
    alpha: Tensor,
    charts: Tensor | None,
    need_grad_x: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_x, grad_weight, grad_bias = gate_gradients(x, gate.weight, need_grad_x)
    n_rows = x.shape[0]
    if n_rows == 0:
        return grad_x, grad_weight.zero_(), grad_bias.zero_()
    with on_device_of(x):
        problem = gate_problem(gate, alpha.shape[1], charts is not None)
        grad_logits, tile = alpha.new_empty(alpha.shape), tile_for("gate_rows", problem)
        logits_grad_kernel[(cdiv(n_rows, tile.rows),)](
            grad_alpha, grad_entropy, alpha, gate.mask, grad_logits, n_rows, problem, tile, **tile.options
        )
        if need_grad_x:
            sum_by_row(grad_logits, charts, gate, grad_x, problem)
        plan = None if charts is None else make_plan(charts, problem.n_charts)
        sum_by_chart(grad_logits, charts, plan, x, gate, grad_weight, grad_bias, problem)
    return grad_x, grad_weight, grad_bias


def sum_by_row(factors: Tensor, charts: Tensor | None, gate: Gate, out: Tensor, problem: Problem) -> None:
    """Into `out` [N, D]: the rows of the gate's weight, times `factors` [N, width]."""
    n_rows, tile = out.shape[0], tile_for("gate_rows", problem)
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
    """Into the two gradients: each chart's rows of x times their `factors` [N, width], and those alone."""
    n_rows, tile = x.shape[0], tile_for("gate_weight" if charts is None else "routed_gate_weight", problem)
    groups, blocks = cdiv(problem.n_charts, tile.units), cdiv(problem.dim, tile.cols)
    n_slices = max(1, min(tile.programs // (groups * blocks), cdiv(n_rows, tile.rows)))
    grads = grad_weight, grad_bias
    # One slice is the gradient itself; several stay float32.
    slices = grads if n_slices == 1 else [factors.new_empty(n_slices, *grad.shape) for grad in grads]
    gate_weight_kernel[groups, blocks, n_slices](
        factors, charts, plan, x, gate, *slices, n_rows, problem, tile, **tile.options
    )
    if n_slices > 1:
        for part, grad in zip(slices, grads, strict=True):
            torch.sum(part, 0, out=grad) if grad.dtype == part.dtype else grad.copy_(part.sum(0))

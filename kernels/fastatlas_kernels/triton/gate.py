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
    MIN_DOT,
    TURING,
    Problem,
    architecture,
    cdiv,
    has_nvidia_tensor_cores,
    on_device_of,
    tile_for,
)
from fastatlas_kernels.triton.gate_dense import dense_gate
from fastatlas_kernels.triton.gate_grads import gate_rows_kernel, logits_grad_kernel
from fastatlas_kernels.triton.gate_routed import rank, select
from fastatlas_kernels.triton.gate_weight import sum_by_chart, sum_by_chosen_chart
from fastatlas_kernels.triton.routing import make_plan


def gate_problem(gate: Gate, width: int, routed: bool) -> Problem:
    # 16-bit weights go to the bfloat16 tensor cores: see `exact_dot.py`. For float32 ones, NVIDIA's reach
    # float32's accuracy by three TF32 products, and AMD's take float32 itself.
    half = gate.weight.dtype != torch.float32 and architecture() != TURING
    precision = "tf32x3" if has_nvidia_tensor_cores() else "ieee"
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
        half=half,
        precision=precision,
    )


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
        if call.top_k is None:
            dense_gate(x, gate, outputs.alpha, entropy, problem)
            return outputs
        widest = problem._replace(width=call.n_tracked) if call.n_tracked else problem
        candidates = select(x, gate, widest)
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
        if charts is None:
            sum_by_chart(grad_logits, x, gate, grads.weight, grads.bias, problem)
        else:
            plan = make_plan(charts, problem.n_charts, gate.mask)
            sum_by_chosen_chart(grad_logits, charts, plan, x, gate, grads.weight, grads.bias, problem)
    return grads


def sum_by_row(factors: Tensor, charts: Tensor | None, gate: Gate, out: Tensor, problem: Problem) -> None:
    """out[n] = sum_i factors[n, i] weight[i], for `factors` [N, width] and `out` [N, D]."""
    n_rows, tile = len(out), tile_for("gate_rows", problem)
    gate_rows_kernel[(cdiv(n_rows, tile.rows) * cdiv(problem.dim, tile.cols),)](
        factors, charts, gate, out, n_rows, problem, tile, **tile.options
    )

"""Launchers of the gate."""

from torch import Tensor

from fastatlas_kernels.cpu import extension
from fastatlas_kernels.cpu.arguments import TYPES, GateBackward, GateForward, GateInputs, framed_rows
from fastatlas_kernels.cpu.screen import screen_inputs
from fastatlas_kernels.interface import (
    GateBackwardCall,
    GateCall,
    GateGradients,
    GateOutputs,
    gate_gradients,
    gate_outputs,
)


def gate_inputs(call: GateCall, alpha: Tensor, charts: Tensor | None) -> GateInputs:
    """What forward and backward both take. Forward writes `alpha` and `charts`, and backward reads them."""
    return GateInputs(
        rows=framed_rows(call.x, call.mask, call.centre, call.scale),
        n_charts=call.weight.shape[0],
        top_k=call.top_k or 0,
        weight_type=TYPES[call.weight.dtype],
        weight=call.weight,
        bias=call.bias,
        temperature=call.temperature,
        alpha=alpha,
        charts=charts,
    )


def gate_forward(call: GateCall) -> GateOutputs:
    outputs = gate_outputs(call)
    inputs = gate_inputs(call, outputs.alpha, outputs.charts)
    arguments = GateForward(
        inputs=inputs,
        screen=screen_inputs(inputs.rows.n_rows, call.weight, call.n_tracked or call.top_k),
        entropy=outputs.entropy if call.with_entropy else None,
        n_tracked=call.n_tracked or 0,
        tracked_alpha=outputs.tracked_alpha,
        tracked_charts=outputs.tracked_charts,
    )
    extension.call("gate_forward", arguments)
    return outputs


def gate_backward(call: GateBackwardCall) -> GateGradients:
    grads = gate_gradients(call)
    arguments = GateBackward(
        inputs=gate_inputs(call.forward, call.alpha, call.charts),
        grad_alpha=call.grad_alpha,
        grad_entropy=call.grad_entropy,
        grad_x=grads.x if call.need_grad_x else None,
        grad_weight=grads.weight,
        grad_bias=grads.bias,
    )
    extension.call("gate_backward", arguments)
    return grads

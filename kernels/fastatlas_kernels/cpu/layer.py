"""Launcher of the gate and the mix together, for inference."""

import torch
from torch import Tensor

from fastatlas_kernels.cpu import extension
from fastatlas_kernels.cpu.arguments import (
    TYPES,
    GateForward,
    GateInputs,
    LayerForward,
    MixForward,
    MixInputs,
    framed_rows,
)
from fastatlas_kernels.cpu.mix import choose_kernel, suits_amx
from fastatlas_kernels.cpu.screen import screen_inputs
from fastatlas_kernels.interface import LayerCall


def layer_forward(call: LayerCall) -> Tensor:
    """The x_hat that `gate_forward` and then `mix_forward` would give, bit for bit."""
    x, gate, top_k, weights, relu, frame = call
    n_charts, dim, chart_dim = weights.dec_weight.shape
    rows = framed_rows(x, frame.mask, frame.shift, frame.scale)
    # The kernel keeps alpha and the charts in its own memory.
    gate_inputs = GateInputs(
        rows=framed_rows(x, gate.mask, gate.centre, gate.scale),
        n_charts=n_charts,
        top_k=top_k or 0,
        weight_type=TYPES[gate.weight.dtype],
        weight=gate.weight,
        bias=gate.bias,
        temperature=gate.temperature,
        alpha=None,
        charts=None,
    )
    on_amx = not relu and suits_amx(weights.dec_weight, frame.dtype)
    mix_inputs = MixInputs(
        rows=rows,
        kernel=choose_kernel(rows.n_rows, dim, chart_dim, routed=top_k is not None, on_amx=on_amx),
        n_charts=n_charts,
        chart_dim=chart_dim,
        n_weights=top_k or n_charts,
        relu=relu,
        weight_type=TYPES[weights.dec_weight.dtype],
        out_type=TYPES[frame.dtype],
        alpha=None,
        charts=None,
        weights=weights,
        row_origin=frame.row_origin,
        code_origin=frame.code_origin,
    )
    x_hat = torch.empty_like(x, dtype=frame.dtype)
    gate_forward = GateForward(gate_inputs, screen_inputs(rows.n_rows, gate.weight, top_k))
    extension.call("layer_forward", LayerForward(gate_forward, MixForward(mix_inputs, x_hat)))
    return x_hat

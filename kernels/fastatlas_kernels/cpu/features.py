"""Launchers of the top-k features."""

from fastatlas_kernels.cpu import extension
from fastatlas_kernels.cpu.arguments import FeaturesBackward, FeaturesForward, GateForward
from fastatlas_kernels.cpu.gate import gate_inputs
from fastatlas_kernels.cpu.screen import screen_inputs
from fastatlas_kernels.interface import (
    FeaturesBackwardCall,
    FeaturesCall,
    FeaturesGradients,
    FeaturesOutputs,
    GateCall,
    features_gradients,
    features_outputs,
)


def _encoder(call: FeaturesCall) -> GateCall:
    """The encoder is a routed gate, whose alpha and charts are the features' values and indices."""
    return GateCall(call.backend, call.x, call.enc_weight, call.enc_bias, top_k=call.top_k)


def features_forward(call: FeaturesCall) -> FeaturesOutputs:
    outputs = features_outputs(call)
    encoder = gate_inputs(_encoder(call), outputs.values, outputs.indices)
    arguments = FeaturesForward(
        encoder=GateForward(encoder, screen_inputs(encoder.rows.n_rows, call.enc_weight, call.top_k)),
        dec_weight=call.dec_weight,
        y=outputs.y,
    )
    extension.call("features_forward", arguments)
    return outputs


def features_backward(call: FeaturesBackwardCall) -> FeaturesGradients:
    grads = features_gradients(call)
    arguments = FeaturesBackward(
        encoder=gate_inputs(_encoder(call.forward), call.values, call.indices),
        dec_weight=call.forward.dec_weight,
        grad_y=call.grad_y,
        grad_values=call.grad_values,
        grad_x=grads.x if call.need_grad_x else None,
        grad_enc_weight=grads.enc_weight,
        grad_enc_bias=grads.enc_bias,
        grad_dec_weight=grads.dec_weight,
    )
    extension.call("features_backward", arguments)
    return grads

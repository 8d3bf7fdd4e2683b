"""The mix without its encoders, on the same kernels: `decode`, or `expand` and `combine` when routed.

`enter` and `leave` are mostly about the encoders and the origins. What is left of a frame here is a few
elementwise steps, which torch does.
"""

import torch
from torch import Tensor

from fastatlas_kernels.interface import MixBackwardCall, MixCall, MixGradients
from fastatlas_kernels.triton.config import Problem
from fastatlas_kernels.triton.dense import decoder_gradients
from fastatlas_kernels.triton.routed import routed_backward


def _counted(values: Tensor, mask: Tensor | None) -> Tensor:
    """`values` [N, ...] with zeros in the masked rows."""
    return values if mask is None else values.where(mask.view(-1, *[1] * (values.ndim - 1)), 0)


def enter_with_codes(call: MixCall, problem: Problem) -> MixCall:
    """The call as the kernels take it: in the frame, all in one dtype, and with zeros in the masked rows."""
    assert call.given_codes is not None
    x = call.x
    if problem.with_error:
        if call.shift is not None and call.scale is not None:
            x = torch.div(x - call.shift, call.scale, out=torch.empty_like(x, dtype=call.dtype))
        x = _counted(x.to(call.dtype), call.mask)
    return call._replace(
        x=x,
        dec_weight=call.dec_weight.to(call.dtype),
        dec_bias=call.dec_bias.to(call.dtype),
        given_codes=_counted(call.given_codes, call.mask),
    )


def backward_to_given_codes(
    call: MixBackwardCall, grad_error: Tensor | None, problem: Problem
) -> MixGradients:
    """All gradients but x's. `grad_error` is the call's, masked and multiplied by the scale."""
    forward, framed = call.forward, enter_with_codes(call.forward, problem)
    assert framed.given_codes is not None
    in_frame = call._replace(
        forward=framed,
        codes=framed.given_codes,
        grad_x_hat=_counted(call.grad_x_hat, forward.mask),
        grad_error=grad_error,
    )
    if problem.routed:
        routed = routed_backward(in_frame, problem)
        grad_alpha, grad_weight, grad_bias = routed.alpha, routed.dec_weight, routed.dec_bias
        assert routed.given_codes is not None
        # No kernel writes to a pair whose chart is out of range, but alpha's gradient marks it.
        grad_codes = routed.given_codes.masked_fill_(grad_alpha.isnan()[:, :, None], torch.nan)
    else:
        grad_alpha, grad_codes, grad_weight, grad_bias = decoder_gradients(in_frame, problem)

    def in_data_units(grad: Tensor, like: Tensor) -> Tensor:
        """The kernels took x_hat's gradient without the factor `scale`, which could overflow float16."""
        if forward.scale is None:
            return grad.to(like.dtype)
        return (grad.float() * forward.scale).to(like.dtype)

    return MixGradients(
        x=forward.x.new_empty(0),
        alpha=in_data_units(grad_alpha, forward.alpha),
        enc_weight=forward.enc_weight.new_empty(0),
        enc_bias=forward.enc_bias.new_empty(0),
        dec_weight=in_data_units(grad_weight, forward.dec_weight),
        dec_bias=in_data_units(grad_bias, forward.dec_bias),
        given_codes=in_data_units(grad_codes, framed.given_codes),
    )

"""Folding each chart's origin, and the frame's scale, into its biases.

A chart computes `weight @ (input - origin) + bias` on rows divided by the scale, while the ops take a plain
weight and bias. ReLU commutes with a positive factor, so scaling the biases up does the work of scaling all
the rows down and the results up again.
"""

from typing import Any

import torch
from torch import Tensor

from fastatlas._modes import transforming
from fastatlas._precision import at_least_float32


def _folded_bias(weight: Tensor, bias: Tensor, origin: Tensor, scale: Tensor) -> Tensor:
    offset = torch.bmm(origin.to(weight.dtype).unsqueeze(1), weight.mT).squeeze(1)
    return ((at_least_float32(bias) - offset) * scale).to(weight.dtype)


class _Fold(torch.autograd.Function):
    """Passes the weight through, to correct its gradient in place.

    Autograd would write the origin's term to a second tensor of the weight's size and then add the two.
    """

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, bias: Tensor, origin: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(origin, scale)
        return weight.view_as(weight), _folded_bias(weight, bias, origin, scale)

    @staticmethod
    def backward(ctx: Any, grad_weight: Tensor, grad_folded: Tensor) -> tuple[Tensor, Tensor, None, None]:
        origin, scale = ctx.saved_tensors
        grad_bias = at_least_float32(grad_folded) * scale
        factors = grad_bias.to(grad_weight.dtype).unsqueeze(2), origin.to(grad_weight.dtype).unsqueeze(1)
        # The op that used the weight made this gradient for us alone.
        return grad_weight.addcmul_(*factors, value=-1), grad_bias, None, None


def fold(weight: Tensor, bias: Tensor, origin: Tensor, scale: Tensor, plain: bool) -> tuple[Tensor, Tensor]:
    """The weight [m, out, in] and a bias [m, out] that stands for `bias`, `origin` [m, in] and `scale`.

    Each result may feed one op. `plain` keeps to PyTorch's own derivatives, and lifts that limit.
    """
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return weight, _folded_bias(weight, bias, origin, scale)
    origin = origin.clone()  # DDP overwrites buffers at the next forward pass, which may precede our backward
    if plain or torch.compiler.is_compiling() or transforming():
        return weight, _folded_bias(weight, bias, origin, scale)
    folded: tuple[Tensor, Tensor] = _Fold.apply(weight, bias, origin, scale)  # type: ignore[no-untyped-call]
    return folded

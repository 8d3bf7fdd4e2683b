"""Launchers of the overlap."""

import torch
from torch import Tensor

from fastatlas_kernels.cpu import extension
from fastatlas_kernels.cpu.arguments import OverlapBackward, OverlapForward
from fastatlas_kernels.interface import OverlapBackwardCall, OverlapCall


def overlap_forward(call: OverlapCall) -> Tensor:
    n_rows, n_charts = call.alpha.shape
    total = call.alpha.new_empty((n_charts, n_charts), dtype=torch.float64)
    extension.call("overlap_forward", OverlapForward(n_rows, n_charts, call.alpha, total))
    return total


def overlap_backward(call: OverlapBackwardCall) -> Tensor:
    alpha = call.forward.alpha
    n_rows, n_charts = alpha.shape
    grad_alpha = alpha.new_empty(alpha.shape)
    extension.call("overlap_backward", OverlapBackward(n_rows, n_charts, alpha, call.grad_total, grad_alpha))
    return grad_alpha

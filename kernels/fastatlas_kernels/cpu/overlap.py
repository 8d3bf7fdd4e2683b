"""Launchers of the overlap."""

import torch
from torch import Tensor

from fastatlas_kernels.cpu.extension import call


def overlap_forward(alpha: Tensor) -> Tensor:
    n_rows, n_charts = alpha.shape
    total = alpha.new_empty((n_charts, n_charts), dtype=torch.float64)
    call("overlap_forward", n_rows, n_charts, alpha, total)
    return total


def overlap_backward(grad: Tensor, alpha: Tensor) -> Tensor:
    grad_alpha = alpha.new_empty(alpha.shape)
    call("overlap_backward", *alpha.shape, alpha, grad, grad_alpha)
    return grad_alpha

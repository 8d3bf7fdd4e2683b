"""Launchers of the overlap kernels."""

import torch
from torch import Tensor

from fastatlas_kernels.interface import OverlapBackwardCall, OverlapCall
from fastatlas_kernels.triton.config import architecture, cdiv, on_device_of, slice_rows, table
from fastatlas_kernels.triton.overlap_finish import overlap_finish_kernel
from fastatlas_kernels.triton.overlap_grad import overlap_grad_kernel
from fastatlas_kernels.triton.overlap_sums import overlap_sums_kernel


def overlap_forward(call: OverlapCall) -> Tensor:
    alpha = call.alpha
    n_rows, n_charts = alpha.shape
    overlap = alpha.new_empty(n_charts, n_charts, dtype=torch.float64)
    if n_rows == 0:
        return overlap.zero_()
    with on_device_of(alpha):
        tiles = table(architecture())
        tile = tiles["overlap_sums"]
        blocks = cdiv(n_charts, tile.cols)
        length = slice_rows(n_rows, blocks * (blocks + 1) // 2, tile, tile.rows)
        n_slices = cdiv(n_rows, length)
        sums = overlap.new_empty(n_slices, n_charts, n_charts)
        overlap_sums_kernel[blocks, blocks, n_slices](
            alpha, sums, n_rows, length, n_charts, tile, **tile.options
        )
        tile = tiles["overlap_finish"]
        overlap_finish_kernel[n_charts, cdiv(n_charts, tile.cols)](
            sums, overlap, n_slices, n_charts, tile, **tile.options
        )
    return overlap


def overlap_backward(call: OverlapBackwardCall) -> Tensor:
    alpha, grad = call.forward.alpha, call.grad_total
    n_rows, n_charts = alpha.shape
    grad_alpha = alpha.new_empty(alpha.shape)
    if n_rows > 0:
        with on_device_of(alpha):
            tile = table(architecture())["overlap_grad"]
            symmetric = torch.add(grad, grad.T, out=grad.new_empty(grad.shape))
            grid = cdiv(n_rows, tile.rows), cdiv(n_charts, tile.cols)
            overlap_grad_kernel[grid](symmetric, alpha, grad_alpha, n_rows, n_charts, tile, **tile.options)
    return grad_alpha

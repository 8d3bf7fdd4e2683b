"""Whether a routed gate screens its charts with a 16-bit product, and with which. See `csrc/screen.h`."""

import functools

import torch
from torch import Tensor

from fastatlas_kernels.cpu import processor
from fastatlas_kernels.cpu.arguments import BFLOAT16, INT16, NO_SCREEN, UNSCREENED, ScreenInputs

_LEAST_ROWS = 128  # fewer do not repay rounding the weights
_LEAST_CHARTS = 512  # fewer do not repay rounding the rows
_LEAST_CHARTS_FOR_EACH_KEPT = 40  # with fewer, scoring the best k again uses up the gain
_LEAST_DIM = 256  # below it, comparing a chart's bounds costs as much as the cheaper product saves

# The products of one block of rows are held at a time. More take memory; fewer read the weights more often.
_BLOCK_PRODUCTS = 2**22
_LEAST_BLOCK_ROWS = 64
_MOST_BLOCK_ROWS = 512


def choose_screen(n_rows: int, dim: int, n_charts: int, n_kept: int) -> int:
    """The cheapest way to each row's best `n_kept` charts on this processor."""
    least_charts = max(_LEAST_CHARTS, _LEAST_CHARTS_FOR_EACH_KEPT * n_kept)
    if n_rows < _LEAST_ROWS or n_charts < least_charts or dim < _LEAST_DIM:
        return UNSCREENED
    if processor.has_bfloat16_units() and _sums_in_float32(dim):
        return BFLOAT16
    return INT16 if processor.has_quick_int16() else UNSCREENED


@functools.cache
def _sums_in_float32(dim: int) -> bool:
    """Whether torch's bfloat16 matmul rounds a sum of `dim` products only at its end, as the bound assumes.

    torch does not promise that. A library that cuts a long sum into blocks may round after each block.
    """
    rows = torch.ones(_LEAST_ROWS, dim, dtype=torch.bfloat16, device="cpu")
    weights = rows.new_zeros((_LEAST_CHARTS, dim))
    # Each sum is 1. Until the last column it is 4097, which bfloat16 would round to 4096.
    weights[:, 0], weights[:, 1], weights[:, -1] = 4096, 1, -4096
    sums = torch.mm(rows, weights.T, out=rows.new_empty((_LEAST_ROWS, _LEAST_CHARTS)))
    return bool((sums == 1).all())


def screen_inputs(n_rows: int, weight: Tensor, n_kept: int | None) -> ScreenInputs:
    """For a gate with `weight` [m, D] that keeps `n_kept` charts for each row, or all if that is None."""
    if n_kept is None:
        return NO_SCREEN
    n_charts, dim = weight.shape
    kind = choose_screen(n_rows, dim, n_charts, n_kept)
    if kind == UNSCREENED:
        return NO_SCREEN
    block_rows = min(n_rows, _MOST_BLOCK_ROWS, max(_LEAST_BLOCK_ROWS, _BLOCK_PRODUCTS // n_charts))
    if kind == INT16:
        return ScreenInputs(INT16, block_rows, has_vnni=processor.has_vnni())

    # The kernel fills `rows` and `weights`, and calls `multiply` for each block of rows.
    rows = weight.new_empty((block_rows, dim), dtype=torch.bfloat16)
    weights = weight.detach() if weight.dtype == torch.bfloat16 else rows.new_empty((n_charts, dim))
    products = rows.new_empty((block_rows, n_charts))

    def multiply(count: int) -> None:
        torch.mm(rows[:count], weights.T, out=products[:count])

    return ScreenInputs(
        BFLOAT16, n_rows=block_rows, rows=rows, weights=weights, products=products, multiply=multiply
    )

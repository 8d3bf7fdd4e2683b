"""`torch.ops.fastatlas.count_idle_rows`: the rows since each chart or feature was last used."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastatlas.ops._library import Operator, as_rows

_COLUMN_BLOCK = 32
_LEAST_ROWS_TO_JOIN = 512  # with fewer, the extra calls take longer than they save


class IdleCall(NamedTuple):
    # [n + 1] int64, for n charts or features. The last entry is never cleared, so it counts all rows.
    idle: Tensor
    weights: Tensor  # [..., n], or [..., k] with `indices`; 0 in masked rows
    indices: Tensor | None  # [..., k]
    mask: Tensor | None
    threshold: float  # a weight above this is a use


def _largest_in_each_column(rows: Tensor) -> Tensor:
    """`rows.amax(0)`. On a CPU that is 25 times as slow for the columns beyond a multiple of 32."""
    n_rows, width = rows.shape
    if rows.is_cpu and width % _COLUMN_BLOCK and n_rows >= _LEAST_ROWS_TO_JOIN:
        n_joined = n_rows - n_rows % _COLUMN_BLOCK
        joined = rows[:n_joined].reshape(-1, _COLUMN_BLOCK * width)  # 32 rows side by side
        rows = torch.cat([joined.amax(0).view(_COLUMN_BLOCK, width), rows[n_joined:]])
    return rows.amax(0)


def _count_idle_rows(call: IdleCall) -> None:
    idle, weights, indices, mask, threshold = call
    if not weights.numel():
        return
    idle.add_(weights.numel() // weights.shape[-1] if mask is None else mask.sum())
    if indices is None:
        idle[:-1].masked_fill_(_largest_in_each_column(as_rows(weights)) > threshold, 0)
    else:
        # One product by 0 or 1 for each weight would do, but in deterministic mode CUDA refuses that.
        largest = weights.new_zeros(len(idle), dtype=torch.float32)
        largest.scatter_reduce_(0, indices.view(-1), (weights > threshold).view(-1).float(), "amax")
        idle.masked_fill_(largest > 0, 0)


# An operator, since a compiled graph may change no state inside a checkpoint in any other way.
COUNT_IDLE_ROWS = Operator(
    "count_idle_rows", IdleCall, "()", _count_idle_rows, lambda call: None, mutates=("idle",)
)

"""`torch.ops.fastatlas.count_idle_rows`: the rows since each chart or feature was last used."""

from typing import NamedTuple

from torch import Tensor

from fastatlas.ops._library import Operator, as_rows


class IdleCall(NamedTuple):
    # [n + 1] int64, for n charts or features. The last entry is never cleared, so it counts all rows.
    idle: Tensor
    weights: Tensor  # [..., n], or [..., k] with `indices`; 0 in masked rows
    indices: Tensor | None  # [..., k]
    mask: Tensor | None
    threshold: float  # a weight above this is a use


def _count_idle_rows(call: IdleCall) -> None:
    idle, weights, indices, mask, threshold = call
    if not weights.numel():
        return
    idle.add_(weights.numel() // weights.shape[-1] if mask is None else mask.sum())
    if indices is None:
        idle[:-1].masked_fill_(as_rows(weights).amax(0) > threshold, 0)
    else:
        unused = (weights <= threshold).view(-1).long()
        idle.scatter_reduce_(0, indices.view(-1), unused, "prod")


# An operator, since a compiled graph may change no state inside a checkpoint in any other way.
COUNT_IDLE_ROWS = Operator(
    "count_idle_rows", IdleCall, "()", _count_idle_rows, lambda call: None, mutates=("idle",)
)

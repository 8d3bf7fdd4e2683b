"""`torch.ops.fastatlas.track`: adding a batch to a running overlap matrix, which forgets older rows.

Scaling an [m, m] total down at each step would cost far more than adding a routed batch. So new batches are
scaled up instead: row i of the stored matrix is the true total times gains[i], and the gains grow at each
step. Before they can overflow, a few rows at a time are divided by a power of two. That is exact, so the
matrix stays symmetric.
"""

import math
import threading
from typing import NamedTuple

import torch
from torch import Tensor

from fastatlas._torch import recomputing
from fastatlas.ops._library import Operator, as_rows
from fastatlas.ops._overlap import counted_rows, overlap_sum

# Held by whoever reads or changes a tracker's tensors. All trackers share it, so that they can be pickled,
# and so that a compiled graph, which has only the tensors, takes it too.
LOCK = threading.RLock()

_SAFE_GAIN = 1e40  # gains below this need no rescaling yet
_LOG_GAIN_PER_RESCALING = 300.0  # how much a gain may grow until its row's next turn; float64 reaches e^709
_LOG_GAIN_PER_BATCH = 20.0  # a batch that forgets more than this scales the whole total
_PAIRS_AT_ONCE = 1 << 20


class TrackCall(NamedTuple):
    total: Tensor  # [m, m]
    count: Tensor  # type: ignore[assignment]
    gains: Tensor  # [m]
    alpha: Tensor  # [..., m], or [..., k] with `charts`
    mask: Tensor | None
    charts: Tensor | None  # [..., k], distinct within a row
    rate: float  # after n more rows, what came before makes up at most exp(-rate * n) of the count
    backend: str


def _finite_rows(alpha: Tensor, mask: Tensor | None) -> Tensor | None:
    """`mask`, less the rows that hold NaN or infinity."""
    dtype = torch.float64 if alpha.dtype == torch.float64 else torch.float32
    if alpha.is_cpu and math.isfinite(alpha.sum(dtype=dtype)):  # asking a GPU would stall it
        return mask
    finite = alpha.sum(-1, dtype=dtype).abs() < math.inf
    return finite if mask is None else finite & mask.bool()


def _forgetting_factor(count: Tensor, n_rows: Tensor, rate: float) -> Tensor | float:
    """What to multiply the total and the count by, before `n_rows` are added.

    It solves old / (old + n_rows) = exp(-rate * n_rows) for the old rows' weight, and is never above 1.
    So one large batch forgets as much as many small ones, and an empty one forgets nothing.
    """
    if count.is_cpu:  # where Python's numbers are quicker than tensors
        old, new = count.item(), n_rows.item()
        share = math.exp(-rate * new) if new else 1.0
        return 1.0 if old <= share * (old + new) else share * new / (-math.expm1(-rate * new) * old)
    factor = n_rows / (n_rows.double() * rate).expm1_().mul_(count)
    return factor.nan_to_num_(1.0).clamp_(max=1.0)


def _raise_gains(total: Tensor, gains: Tensor, factor: Tensor | float, log_growth: float) -> None:
    """Multiply the true total by `factor`, which lets the gains grow by about exp(log_growth) at most."""
    if log_growth > _LOG_GAIN_PER_BATCH:
        total.mul_(factor)
        return
    gains.div_(factor)
    if gains.is_cpu and gains.max().item() < _SAFE_GAIN:
        return
    largest, rows = gains.topk(math.ceil(len(gains) * log_growth / _LOG_GAIN_PER_RESCALING))
    mantissas = largest.frexp().mantissa
    rescaled = total.index_select(0, rows).mul_((mantissas / largest)[:, None])
    total.index_copy_(0, rows, rescaled)
    gains.index_copy_(0, rows, mantissas)


def _check_range(charts: Tensor, n_charts: int) -> None:
    if charts.is_cpu and charts.numel():
        for chart in map(int, charts.aminmax()):
            if not 0 <= chart < n_charts:
                raise IndexError(f"charts must be in [0, {n_charts}), got {chart}")


def _add_pairs(total: Tensor, gains: Tensor, alpha: Tensor, charts: Tensor) -> None:
    """Add min(alpha_i, alpha_j) for each pair among a row's charts. Both are [n, k]."""
    block = max(1, _PAIRS_AT_ONCE // alpha.shape[1] ** 2)
    if len(alpha) > block:
        for some_alpha, some_charts in zip(alpha.split(block), charts.split(block), strict=True):
            _add_pairs(total, gains, some_alpha, some_charts)
        return
    shared = torch.minimum(alpha.unsqueeze(2), alpha.unsqueeze(1))  # [n, k, k]
    first, second = charts.unsqueeze(2), charts.unsqueeze(1)
    shared = shared * gains.take(first)
    if total.is_cpu:
        total.view(-1).scatter_add_(0, second.add(first, alpha=len(total)).view(-1), shared.view(-1))
    else:  # slower on a CPU, but on a GPU it is the one that adds in a fixed order
        total.index_put_((first, second), shared, accumulate=True)


def _track_routed(call: TrackCall, charts: Tensor, mask: Tensor | None) -> None:
    """In O(N k^2), whatever m is."""
    total, count, gains = call.total, call.count, call.gains
    alpha, n_rows = counted_rows(call.alpha, mask)
    charts = as_rows(charts) if charts.dtype == torch.int64 else as_rows(charts).long()
    if mask is not None:
        # A masked row adds zeros. They go to all charts in turn, since a GPU adds to one entry of W serially.
        in_turn = torch.arange(charts.numel(), device=charts.device).remainder_(len(total)).view(charts.shape)
        charts = charts.where(mask.bool().reshape(-1, 1), in_turn)
    _check_range(charts, len(total))

    with LOCK:
        if call.rate and len(alpha):
            factor = _forgetting_factor(count, n_rows, call.rate)
            _raise_gains(total, gains, factor, len(alpha) * call.rate)
            count.mul_(factor)
        _add_pairs(total, gains, alpha, charts)
        count.add_(n_rows)


def _track_dense(call: TrackCall, mask: Tensor | None) -> None:
    total, count = call.total, call.count
    batch, n_rows = overlap_sum(call.alpha, mask, call.backend)
    with LOCK:
        if call.rate:
            factor = _forgetting_factor(count, n_rows, call.rate)
            total.mul_(factor)
            count.mul_(factor)
        total.addcmul_(batch, call.gains.unsqueeze(1))
        count.add_(n_rows)


def _track(call: TrackCall) -> None:
    if recomputing():
        return
    mask = _finite_rows(call.alpha, call.mask)
    if call.charts is None:
        _track_dense(call, mask)
    else:
        _track_routed(call, call.charts, mask)


# An operator, so that a compiled graph too asks on each run whether checkpointing is repeating it.
TRACK = Operator("track", TrackCall, "()", _track, lambda call: None, mutates=("total", "count", "gains"))

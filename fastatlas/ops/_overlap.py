"""The overlap of each pair of charts: its backward pass, its operators, and its public function."""

from collections.abc import Collection

import torch
from torch import Tensor

from fastatlas import _checks, reference
from fastatlas._torch import at_least_float32, to_float64
from fastatlas.ops import dispatch
from fastatlas.ops._library import Operator, as_rows
from fastatlas_kernels.interface import OverlapBackwardCall, OverlapCall


def _fake_forward(call: OverlapCall) -> Tensor:
    n_charts = call.alpha.shape[1]
    return call.alpha.new_empty((n_charts, n_charts), dtype=torch.float64)


def _gradients(
    call: OverlapCall, saved: tuple[Tensor, ...], grads: tuple[Tensor, ...], needed: Collection[str]
) -> dict[str, Tensor]:
    backward = OverlapBackwardCall(forward=call, grad_total=grads[0].float())
    return {"alpha": _OVERLAP_SUM_BACKWARD.dispatch(backward)}


_OVERLAP_SUM = Operator(
    "overlap_sum",
    OverlapCall,
    returns="Tensor",
    run="overlap_forward",
    fake=_fake_forward,
    gradients=_gradients,
)
_OVERLAP_SUM_BACKWARD = Operator(
    "overlap_sum_backward",
    OverlapBackwardCall,
    returns="Tensor",
    run="overlap_backward",
    fake=lambda call: call.forward.alpha.new_empty(call.forward.alpha.shape),
)


def counted_rows(alpha: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The rows [N, width] with the masked ones zeroed, and how many count."""
    rows = at_least_float32(as_rows(alpha))
    if mask is None:
        return rows, rows.new_full((), rows.shape[0], dtype=torch.int64)
    counts = mask.bool().reshape(-1, 1)
    return torch.where(counts, rows, 0), counts.sum()


def overlap_sum(alpha: Tensor, mask: Tensor | None, backend: str) -> tuple[Tensor, Tensor]:
    """The float64 [m, m] sum of min(alpha_i, alpha_j) over the rows that count, and their number."""
    _checks.weighted_rows(alpha, mask)
    n_charts = alpha.shape[-1]
    chosen = dispatch.choose(backend, alpha, n_charts)
    rows, count = counted_rows(alpha, mask)
    if chosen != "reference":
        return _OVERLAP_SUM(OverlapCall(chosen, rows)), count
    return to_float64(reference._overlap_sum(rows)), count


def overlap(alpha: Tensor, *, mask: Tensor | None = None, backend: str = "auto") -> Tensor:
    """Measure how much each pair of charts overlaps, `W[i, j] = mean over rows of min(alpha_i, alpha_j)`.

    Gradients pass through it. In a tie each side gets half, as in `torch.minimum`. To keep W over many
    batches, use an `OverlapTracker`.

    Args:
        alpha: each row's non-negative weights on the m charts, `[..., m]`.
        mask: `[...]`, bool or 0/1, true for the rows that count. W is zero if none does.
        backend: "triton", "cpu" or "reference" runs that backend or raises. "auto" chooses one that can run.

    Returns:
        The overlap matrix W, `[m, m]`. It is symmetric, and in at least float32.

    Example:
        >>> fastatlas.ops.overlap(torch.tensor([[1.0, 0.0], [0.5, 0.5]]))
        tensor([[0.7500, 0.2500],
                [0.2500, 0.2500]])
    """
    if backend == "reference":
        return reference.overlap(alpha, mask=mask)
    total, count = overlap_sum(alpha, mask, backend)
    mean = total / count.to(total.device).clamp(min=1)  # on the CPU, if alpha's device has no float64
    return mean.to(torch.promote_types(alpha.dtype, torch.float32)).to(alpha.device)

"""The running overlap matrix W."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas.ops.backends import BACKENDS
from fastatlas.ops._overlap import overlap_sum, routed_overlap_sum


class OverlapTracker(nn.Module):
    """Keeps the mean of min(alpha_i, alpha_j) over the rows that it has seen, as a float64 total and count.

    Args:
        n_charts: m.
        momentum: each update first scales the total and the count by `1 - momentum`. None forgets nothing.
    """

    def __init__(
        self,
        n_charts: int,
        *,
        momentum: float | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        _checks.positive_int("n_charts", n_charts)
        _checks.one_of("backend", backend, BACKENDS)
        if momentum is not None and not 0 <= momentum <= 1:
            raise ValueError(f"momentum must be None or in [0, 1], got {momentum}")
        self.n_charts, self.momentum, self.backend = n_charts, momentum, backend
        self.total = torch.zeros(n_charts, n_charts, dtype=torch.float64, device=device)
        self.count = torch.zeros((), dtype=torch.float64, device=device)

    def update(self, alpha: Tensor, mask: Tensor | None = None, *, charts: Tensor | None = None) -> None:
        """Add a batch: alpha [..., m], or alpha [..., k] on the distinct `charts` [..., k] of each row."""
        _checks.weighted_rows(alpha, mask)
        _checks.same_device("alpha", alpha, "the tracker", self.total)
        if charts is None:
            _checks.shape("alpha", alpha, (*alpha.shape[:-1], self.n_charts), "[..., m]")
            total, count = overlap_sum(alpha.detach(), mask, self.backend)
        else:
            total, count = routed_overlap_sum(alpha.detach(), charts, self.n_charts, mask)
        keep = 1 - (self.momentum or 0)
        self.total.mul_(keep).add_(total)
        self.count.mul_(keep).add_(count)

    def compute(self, sync: bool = False, group: "dist.ProcessGroup | None" = None) -> Tensor:
        """W [m, m] in float64, zeros when empty. With `sync`, over the rows of every rank in `group`."""
        state = torch.cat([self.total.flatten(), self.count[None]])
        if sync and dist.is_available() and dist.is_initialized():
            dist.all_reduce(state, group=group)
        return state[:-1].view_as(self.total) / state[-1].clamp(min=torch.finfo(state.dtype).tiny)

    def reset(self) -> None:
        self.total.zero_()
        self.count.zero_()

"""The running overlap matrix W."""

import numbers
from collections.abc import Callable
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas._modes import recomputing
from fastatlas.ops import backends
from fastatlas.ops._overlap import add_routed_overlap, overlap_sum


def _track(
    total: Tensor,
    count: Tensor,
    alpha: Tensor,
    mask: Tensor | None,
    charts: Tensor | None,
    keep: float,
    backend: str,
) -> None:
    if recomputing():
        return
    if charts is None:
        batch_total, batch_count = overlap_sum(alpha, mask, backend)
        torch.add(batch_total, total, alpha=keep, out=total)
    else:
        batch_count = add_routed_overlap(total, keep, alpha, charts, mask)
    torch.add(batch_count, count, alpha=keep, out=count)


# An operator, so that a compiled graph too asks on each run whether checkpointing is repeating it.
_library = torch.library.Library("fastatlas", "FRAGMENT")
_library.define(
    "track(Tensor(a!) total, Tensor(b!) count, Tensor alpha, Tensor? mask, Tensor? charts, float keep,"
    " str backend) -> ()",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.impl("track", _track, "CompositeExplicitAutograd")
torch.library.register_fake("fastatlas::track", lambda *arguments: None, lib=_library)


def check_momentum(name: str, momentum: float | None) -> None:
    if momentum is not None and not (isinstance(momentum, numbers.Real) and 0 <= momentum <= 1):
        raise ValueError(f"{name} must be None or in [0, 1], got {momentum!r}")


class OverlapTracker(nn.Module):
    """Keeps the mean of min(alpha_i, alpha_j) over the rows that it has seen, as a float64 total and count.

    Args:
        n_charts: m.
        momentum: each update first scales the total and the count by `1 - momentum`. None forgets nothing.
        backend: as in `ops.overlap`.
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
        _checks.one_of("backend", backend, backends.BACKENDS)
        check_momentum("momentum", momentum)
        self.n_charts, self.backend = int(n_charts), backend
        self.momentum = None if momentum is None else float(momentum)
        # Not buffers: DDP would copy rank 0's over every other rank's, and a cast would round them.
        self.total = torch.zeros(self.n_charts, self.n_charts, dtype=torch.float64, device=device)
        self.count = torch.zeros((), dtype=torch.float64, device=device)

    def update(self, alpha: Tensor, mask: Tensor | None = None, *, charts: Tensor | None = None) -> None:
        """Add a batch: alpha [..., m], or alpha [..., k] on the distinct `charts` [..., k] of each row.

        The tracker moves to alpha's device. A call that activation checkpointing repeats adds nothing.
        """
        _checks.weighted_rows(alpha, mask)
        if charts is None:
            _checks.shape("alpha", alpha, (*alpha.shape[:-1], self.n_charts), "[..., m]")
        else:
            _checks.chart_indices(charts, alpha)
        if alpha.is_meta:
            return
        if alpha.device != self.total.device:  # FSDP moves a model's parameters and buffers, and nothing else
            self._move(alpha.device)
        keep = 1.0 - (self.momentum or 0.0)
        torch.ops.fastatlas.track.default(
            self.total, self.count, alpha.detach(), mask, charts, keep, self.backend
        )

    def compute(self, sync: bool = False, group: "dist.ProcessGroup | None" = None) -> Tensor:
        """W [m, m] in float64, zeros when empty. With `sync`, over the rows of every rank in `group`."""
        state = self.get_extra_state()
        if sync and dist.is_available() and dist.is_initialized():
            dist.all_reduce(state, group=group)
        return state[:-1].view_as(self.total) / torch.where(state[-1] == 0, 1, state[-1])

    def reset(self) -> None:
        self.total.zero_()
        self.count.zero_()

    def extra_repr(self) -> str:
        return f"n_charts={self.n_charts}, momentum={self.momentum}"

    def get_extra_state(self) -> Tensor:
        """The total, row by row, and then the count: [m * m + 1]."""
        # Not torch.cat: on the meta device, where loading starts, it spends seconds importing the compiler.
        state = self.total.new_empty(self.n_charts**2 + 1)
        state[:-1], state[-1] = self.total.flatten(), self.count
        return state

    def set_extra_state(self, state: Tensor) -> None:
        _checks.shape("the tracker's state", state, (self.n_charts**2 + 1,), "[m * m + 1]")
        if self.total.is_meta:
            self._move(state.device)
        self.total.copy_(state[:-1].view_as(self.total))
        self.count.copy_(state[-1])

    def _move(self, device: torch.device) -> None:
        self.total, self.count = (
            torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
            for tensor in (self.total, self.count)
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._move(fn(self.count.new_empty(0)).device)
        return self

"""The running overlap matrix W."""

import numbers
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas.layer.ranks import mean_over
from fastatlas.layer.state import refuse_rounded
from fastatlas.ops import backends
from fastatlas.ops._track import TRACK, TrackCall

# accelerate's loaders put each entry of a state dict in the buffer of its name. An empty one takes delivery.
_STATE = "_extra_state"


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
        self._sums = torch.zeros(self.n_charts, self.n_charts, dtype=torch.float64, device=device)
        self._gains = self._sums.new_ones(self.n_charts)  # row i of the sums is the total's times this
        self._count = self._sums.new_zeros(())
        self._buffers[_STATE] = None

    @property
    def _extra_state(self) -> Tensor:
        return self._packed()

    def _take_delivery(self) -> None:
        if (state := self._buffers.get(_STATE)) is not None:
            if state.element_size() < 4:
                refuse_rounded("the tracker's state", state.dtype)
            self.set_extra_state(state)

    @property
    def total(self) -> Tensor:
        """The sums [m, m] themselves. Routed updates defer their momentum, which reading this applies."""
        self._take_delivery()
        with torch.inference_mode(self._sums.is_inference()):
            self._sums.div_(self._gains[:, None])
            self._gains.fill_(1)
        return self._sums

    @total.setter
    def total(self, value: Tensor) -> None:
        self._take_delivery()
        self._sums, self._gains = value, value.new_ones(self.n_charts)

    @property
    def count(self) -> Tensor:
        self._take_delivery()
        return self._count

    @count.setter
    def count(self, value: Tensor) -> None:
        self._take_delivery()
        self._count = value

    def __setstate__(self, state: dict[str, Any]) -> None:
        released = {name: state.pop(name) for name in ("total", "count") if name in state}  # in 0.1.0
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._buffers.setdefault(_STATE, None)
        for name, value in released.items():
            setattr(self, name, value)

    def update(self, alpha: Tensor, mask: Tensor | None = None, *, charts: Tensor | None = None) -> None:
        """Add a batch: alpha [..., m], or alpha [..., k] on the distinct `charts` [..., k] of each row.

        The tracker moves to alpha's device. A call that activation checkpointing repeats adds nothing,
        and neither does a row with NaN or infinity, as from a step that a loss scaler will skip.
        """
        _checks.weighted_rows(alpha, mask)
        if charts is None:
            _checks.shape("alpha", alpha, (*alpha.shape[:-1], self.n_charts), "[..., m]")
        else:
            _checks.chart_indices(charts, alpha)
        if alpha.is_meta:
            return
        self._take_delivery()
        if alpha.device != self._sums.device:  # FSDP moves a model's parameters and buffers, and nothing else
            self._move(alpha.device)
        keep = 1.0 - (self.momentum or 0.0)
        TRACK(
            TrackCall(self._sums, self._count, alpha.detach(), mask, charts, keep, self.backend, self._gains)
        )

    def compute(self, sync: bool = False, group: "dist.ProcessGroup | None" = None) -> Tensor:
        """W [m, m] in float64, zeros when empty. With `sync`, over the rows of every rank in `group`."""
        state = self._packed()
        if sync and dist.is_available() and dist.is_initialized():
            dist.all_reduce(state, group=group)
        return state[:-1].view_as(self._sums).div_(torch.where(state[-1] == 0, 1, state[-1]))

    def sync(self, group: "dist.ProcessGroup | None" = None) -> None:
        """Give every rank in `group` the mean of their totals and counts, and so the W of all their rows."""
        if dist.is_available() and dist.is_initialized():
            self.set_extra_state(mean_over([group], self._packed()))

    def reset(self) -> None:
        self._buffers[_STATE] = None
        self._sums.zero_()
        self._gains.fill_(1)
        self.count.zero_()

    def forget(self, charts: Tensor) -> None:
        """Clear the overlaps of `charts` [n], as when they have moved."""
        with torch.inference_mode(self._sums.is_inference()):
            charts = charts.to(self.total.device)
            self.total.index_fill_(0, charts, 0).index_fill_(1, charts, 0)

    def extra_repr(self) -> str:
        return f"n_charts={self.n_charts}, momentum={self.momentum}"

    def _packed(self) -> Tensor:
        """The total, row by row, and then the count: [m * m + 1]."""
        self._take_delivery()
        state = self._sums.new_empty(self.n_charts**2 + 1)
        if not state.is_meta:  # where loading starts, and arithmetic spends seconds importing the compiler
            torch.div(self._sums, self._gains[:, None], out=state[:-1].view_as(self._sums))
            state[-1] = self.count
        return state

    def get_extra_state(self) -> Tensor:
        state = self._packed()
        if not state.is_meta:
            self.set_extra_state(state)  # from here on, this tracker rounds as one that loads the state will
        return state

    def set_extra_state(self, state: Tensor) -> None:
        _checks.shape("the tracker's state", state, (self.n_charts**2 + 1,), "[m * m + 1]")
        self._buffers[_STATE] = None
        if self._sums.is_meta:
            self._move(state.device)
        with torch.inference_mode(self._sums.is_inference()):
            self._sums.copy_(state[:-1].view_as(self._sums))
            self._gains.fill_(1)
            self.count.copy_(state[-1])

    def _move(self, device: torch.device) -> None:
        self._sums, self._gains, self._count = (
            tensor.new_full(tensor.shape, blank, device=device) if tensor.is_meta else tensor.to(device)
            for tensor, blank in ((self._sums, 0), (self._gains, 1), (self._count, 0))
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._move(fn(self.count.new_empty(0)).device)
        return self

"""The running overlap matrix W."""

import contextlib
import math
import numbers
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas._torch import float64_device
from fastatlas.layer.full_precision import refuse_rounded
from fastatlas.layer.ranks import mean_over
from fastatlas.layer.staleness import Snapshot
from fastatlas.layer.untouched import has_values
from fastatlas.ops import backends
from fastatlas.ops._track import LOCK, TRACK, TrackCall

# The tracker's key in a state dict. It is also a placeholder buffer, which accelerate's loaders fill.
_STATE = "_extra_state"
# `momentum` is the share of W that this many rows replace. More would remember more rows for each chart;
# fewer would follow a changing gate sooner.
_MOMENTUM_ROWS, _MOMENTUM_ROWS_PER_CHART = 256, 4


def check_momentum(name: str, momentum: float | None) -> None:
    if momentum is not None and not (isinstance(momentum, numbers.Real) and 0 <= momentum <= 1):
        raise ValueError(f"{name} must be None or in [0, 1], got {momentum!r}")


class OverlapTracker(nn.Module):
    """Keeps the charts' overlap matrix W over many batches.

    `W[i, j]` is the mean over rows of `min(alpha_i, alpha_j)`, where alpha holds a row's weights on the
    charts. `read_topology` reads the data's shape from it. A layer with `track_overlap=True` has a tracker of
    its own, `layer.overlap`.

    W stays in float64 through any cast, and takes `8 * m * m` bytes. It is part of `state_dict()`. Several
    threads may add rows at once.

    Args:
        n_charts: m, the number of charts.
        momentum: how fast old rows are forgotten, from 0 to 1. It is the share of W that is replaced by every
            256 rows, or by every `4 * m` rows if that is more. How the rows are split into batches does not
            matter. None forgets nothing.
        backend: "triton", "cpu" or "reference" runs that backend or raises. "auto" chooses one that can run.
        device: where W starts. It moves to the device of the weights that it is given. If that device
            has no float64, as with Apple's MPS, W stays on the CPU, and each update waits for the device.

    Example:
        >>> tracker = fastatlas.OverlapTracker(n_charts=2)
        >>> tracker.update(torch.tensor([[0.75, 0.25]]))
        >>> tracker.compute().tolist()
        [[0.75, 0.25], [0.25, 0.25]]
    """

    _layer: "weakref.ref[Any] | None" = None  # the layer whose W this is, if there is one
    _snapshot: Snapshot | None = None  # from when W was copied or loaded, until it is next given rows
    _was_discarded = False  # whether W was emptied for being out of date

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
        device = float64_device(torch.empty(0, device=device).device)
        # Not buffers: DDP would copy rank 0's over every other rank's, and a cast would round them.
        self._sums = torch.zeros(self.n_charts, self.n_charts, dtype=torch.float64, device=device)
        # Row i of the sums is that of the true total, times gains[i]. `ops/_track.py` says why.
        self._gains = self._sums.new_ones(self.n_charts)
        self._count = self._sums.new_zeros(())
        self._buffers[_STATE] = None

    def update(self, alpha: Tensor, mask: Tensor | None = None, *, charts: Tensor | None = None) -> None:
        """Add a batch of rows.

        A call that activation checkpointing repeats adds nothing. Nor does a row with NaN or infinity, as
        from a step that a loss scaler will skip.

        Args:
            alpha: each row's weights on the charts, `[..., m]`, or `[..., k]` together with `charts`.
            mask: `[...]`, true for the rows that count.
            charts: the indices `[..., k]` of the charts that `alpha` weighs, distinct within each row. A row
                then costs `k * k` operations, whatever m is.

        Example:
            >>> tracker = fastatlas.OverlapTracker(n_charts=3)
            >>> tracker.update(torch.tensor([[0.75, 0.25]]), charts=torch.tensor([[2, 0]]))
            >>> tracker.compute().diagonal().tolist()
            [0.25, 0.0, 0.75]
        """
        _checks.weighted_rows(alpha, mask)
        if charts is None:
            _checks.shape("alpha", alpha, (*alpha.shape[:-1], self.n_charts), "[..., m]")
        else:
            _checks.chart_indices(charts, alpha)
        if alpha.is_meta:
            return
        self._load_placeholder()
        if alpha.device != self._sums.device:  # FSDP moves a model's parameters and buffers, and nothing else
            self._move(alpha.device)
            home = self._sums.device
            alpha = alpha.detach().to(home)
            mask = None if mask is None else mask.to(home)
            charts = None if charts is None else charts.to(home)
        if not torch.compiler.is_compiling() and self._snapshot is not None:
            self._clear_if_stale()
        call = TrackCall(
            total=self._sums,
            count=self._count,
            gains=self._gains,
            alpha=alpha.detach(),
            mask=mask,
            charts=charts,
            rate=self._forgetting_rate(),
            backend=self.backend,
        )
        TRACK(call)

    def _forgetting_rate(self) -> float:
        """The rate r at which n new rows leave exp(-r * n) of W to the older ones."""
        if self.momentum == 1:
            return math.inf
        n_rows = max(_MOMENTUM_ROWS, _MOMENTUM_ROWS_PER_CHART * self.n_charts)
        return -math.log(1 - self.momentum) / n_rows if self.momentum else 0.0

    def compute(self, sync: bool = False, group: "dist.ProcessGroup | None" = None) -> Tensor:
        """Read the overlap matrix.

        Args:
            sync: whether to include the rows of every rank of a distributed run. Then every rank must call
                this. By default, a rank reads only its own rows.
            group: the process group of those ranks. By default, all ranks.

        Returns:
            W `[m, m]` in float64. It is zero if no row has been added.

        Raises:
            RuntimeError: if W is out of date. That is so if its layer was copied or loaded, and the gate or
                the encoders have since changed with no row added, as in a moving average of a model. Run that
                layer on your rows in training mode, which starts a new W.

        Example:
            >>> tracker = fastatlas.OverlapTracker(n_charts=2)
            >>> tracker.update(torch.tensor([[1.0, 0.0], [0.5, 0.5]]))
            >>> tracker.compute().tolist()
            [[0.75, 0.25], [0.25, 0.25]]
        """
        if self._is_stale():
            raise RuntimeError(
                "W is out of date: it was copied or loaded with the layer, whose weights have changed since "
                "without any rows being tracked, as in a moving average of a model. Call "
                "layer.overlap.reset(), then run the layer on your rows in training mode."
            )
        state = self._packed()
        if sync and dist.is_available() and dist.is_initialized():
            dist.all_reduce(state, group=group)
        total, count = state[:-1].view_as(self._sums), state[-1]
        return total.div_(torch.where(count == 0, 1, count))

    def sync(self, group: "dist.ProcessGroup | None" = None) -> None:
        """Give every rank of a distributed run the W of all their rows, so that any one of them can save it.

        Every rank must call this. Each gets the mean of the ranks' `total` and of their `count`. Outside a
        distributed run it does nothing.

        Args:
            group: the process group of those ranks. By default, all ranks.

        Example:
            >>> layer = fastatlas.AtlasAutoencoder(dim=3, n_charts=8, chart_dim=1, track_overlap=True)
            >>> layer.overlap.sync()  # on every rank
            >>> layer.save_pretrained("atlas")  # on one rank
        """
        if dist.is_available() and dist.is_initialized():
            self._clear_if_stale()
            self._unpack(mean_over([group], self._packed()))

    def reset(self) -> None:
        """Forget every row.

        Example:
            >>> tracker = fastatlas.OverlapTracker(n_charts=2)
            >>> tracker.update(torch.tensor([[0.75, 0.25]]))
            >>> tracker.reset()
            >>> tracker.compute().tolist()
            [[0.0, 0.0], [0.0, 0.0]]
        """
        with LOCK:
            self._buffers[_STATE] = None
            self._snapshot, self._was_discarded = None, False
            self._sums.zero_()
            self._gains.fill_(1)
            self._count.zero_()

    def forget(self, charts: Tensor) -> None:
        """Set the overlaps of some charts to zero, as `layer.revive` does for the charts that it moves.

        Args:
            charts: their indices, `[n]`, in int64.

        Example:
            >>> tracker = fastatlas.OverlapTracker(n_charts=2)
            >>> tracker.update(torch.tensor([[0.75, 0.25]]))
            >>> tracker.forget(torch.tensor([1]))
            >>> tracker.compute().tolist()
            [[0.75, 0.0], [0.0, 0.0]]
        """
        with LOCK, torch.inference_mode(self._sums.is_inference()):
            total = self.total
            charts = charts.to(total.device)
            total.index_fill_(0, charts, 0).index_fill_(1, charts, 0)

    def extra_repr(self) -> str:
        return f"n_charts={self.n_charts}, momentum={self.momentum}"

    @property
    def total(self) -> Tensor:
        """The sum of `min(alpha_i, alpha_j)` over the rows that are remembered. W is `total / count`.

        Returns:
            A float64 tensor `[m, m]`. It is the tracker's own, and not a copy.

        Example:
            >>> tracker = fastatlas.OverlapTracker(n_charts=2)
            >>> tracker.update(torch.full((10, 2), 0.5))
            >>> tracker.total.tolist()
            [[5.0, 5.0], [5.0, 5.0]]
        """
        self._load_placeholder()
        with LOCK, torch.inference_mode(self._sums.is_inference()):
            self._sums.div_(self._gains[:, None])
            self._gains.fill_(1)
        return self._sums

    @property
    def count(self) -> Tensor:
        """How many rows are remembered. With a `momentum`, an old row counts for less than 1.

        Returns:
            A float64 scalar. It is the tracker's own tensor, and not a copy.

        Example:
            >>> tracker = fastatlas.OverlapTracker(n_charts=2)
            >>> tracker.update(torch.full((10, 2), 0.5))
            >>> float(tracker.count)
            10.0
        """
        self._load_placeholder()
        return self._count

    # Noticing that the layer has changed under a copied or loaded W.

    def _attach_to(self, layer: nn.Module) -> None:
        self._layer = weakref.ref(layer)

    def _current_snapshot(self) -> Snapshot | None:
        layer = None if self._layer is None else self._layer()
        if layer is None or self._sums.is_meta:
            return None
        return Snapshot.of(layer, self._sums.diagonal() / self._gains)

    def _is_stale(self) -> bool:
        """Whether W describes weights that the layer no longer has. This waits for the device."""
        if self._was_discarded and not self._count.is_meta and self._count == 0:
            return True
        return self._snapshot is not None and bool(self._snapshot.is_outdated_by(self._current_snapshot()))

    def _discard(self) -> None:
        with torch.inference_mode(self._sums.is_inference()):
            self.reset()
        self._was_discarded = True

    @contextlib.contextmanager
    def _while_layer_is_cast(self) -> Iterator[None]:
        """A cast changes the weights' checksum. So compare it before, and take it anew afterwards."""
        was_stale = self._is_stale()
        yield
        if was_stale:
            self._discard()
        elif self._snapshot is not None:
            self._snapshot = self._current_snapshot()

    def _clear_if_stale(self) -> None:
        """Keep an outdated W from mixing with new rows. This does not wait for the device."""
        with LOCK, torch.inference_mode(self._sums.is_inference()):
            if self._snapshot is not None:
                stale = self._snapshot.is_outdated_by(self._current_snapshot())
                stale = stale.cpu() if self._sums.is_cpu else stale
                self._sums.mul_(~stale)
                self._count.mul_(~stale)
                self._snapshot = None

    # Saving, loading and moving.

    def __getstate__(self) -> dict[str, Any]:
        with LOCK:
            state = super().__getstate__()  # type: ignore[no-untyped-call]
            state.pop("_layer", None)
            if not self._is_stale():
                state["_snapshot"] = self._current_snapshot()
            # Copies, since another thread may add rows while they are being written.
            return {**state, **{name: state[name].clone() for name in ("_sums", "_gains", "_count")}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "total" in state:  # as in 0.1.0
            state["_sums"], state["_count"] = state.pop("total"), state.pop("count")
            state["_gains"] = state["_sums"].new_ones(state["n_charts"])
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._buffers.setdefault(_STATE, None)

    @property
    def _extra_state(self) -> Tensor:
        return self._packed()

    def _load_placeholder(self) -> None:
        if (state := self._buffers.get(_STATE)) is not None:
            if state.element_size() < 4:
                refuse_rounded("the tracker's state", state.dtype)
            self.set_extra_state(state)

    def _packed(self) -> Tensor:
        """The total, row by row, and then the count: [m * m + 1]."""
        self._load_placeholder()
        state = self._sums.new_empty(self.n_charts**2 + 1)
        # Loading starts on the meta device, where any arithmetic would spend seconds importing the compiler.
        if not state.is_meta:
            with LOCK:
                torch.div(self._sums, self._gains[:, None], out=state[:-1].view_as(self._sums))
                state[-1] = self._count
        return state

    def _unpack(self, state: Tensor) -> None:
        _checks.shape("the tracker's state", state, (self.n_charts**2 + 1,), "[m * m + 1]")
        self._buffers[_STATE] = None
        if self._sums.is_meta:
            self._move(state.device)
        with LOCK, torch.inference_mode(self._sums.is_inference()):
            self._sums.copy_(state[:-1].view_as(self._sums))
            self._gains.fill_(1)
            self._count.copy_(state[-1])

    def get_extra_state(self) -> Tensor:
        """What `state_dict` saves, which is `total`, row by row, and then `count`.

        A W that is out of date is saved as zeros, with a count of -1.
        """
        if self._is_stale():
            state = self._packed().zero_()
            state[-1] = -1
            return state
        with LOCK:
            state = self._packed()
            if not state.is_meta:
                self._unpack(state)  # from here on, this tracker rounds as one that loads the state will
        return state

    def set_extra_state(self, state: Tensor) -> None:
        self._unpack(state)
        self._was_discarded = False
        self._snapshot = self._current_snapshot()  # the layer's weights are loaded before its tracker
        if has_values(self._count) and self._count < 0:
            self._discard()

    def _move(self, device: torch.device) -> None:
        device = float64_device(device)

        def moved(tensor: Tensor, initial: float) -> Tensor:
            if tensor.is_meta:
                return tensor.new_full(tensor.shape, initial, device=device)
            return tensor.to(device)

        self._sums = moved(self._sums, 0)
        self._gains = moved(self._gains, 1)
        self._count = moved(self._count, 0)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._move(fn(self.count.new_empty(0, dtype=torch.float32)).device)
        return self

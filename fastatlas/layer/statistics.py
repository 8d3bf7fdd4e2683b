"""What a layer records of the rows that it trains on, and how that follows it through casts and loads."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor

from fastatlas.layer import ranks
from fastatlas.layer.coordinates import ChartsWithCoordinates
from fastatlas.layer.dictionary import Dictionary
from fastatlas.layer.tracker import OverlapTracker
from fastatlas.layer.untouched import result_dtype
from fastatlas.layer.usage import Usage

_WEIGHT_IN_USE = 0.1  # a row uses a chart that it gives more than this


class ChartsWithStatistics(ChartsWithCoordinates):
    """Charts that keep their overlaps W, if asked to, and count how long each chart and feature is unused."""

    overlap: OverlapTracker | None
    dictionary: Dictionary | None

    def _start_statistics(self, was_loaded: bool = False) -> None:
        """Call this once `overlap` and `dictionary` are set."""
        n_features = 0 if self.dictionary is None else len(self.dictionary.enc_bias)
        self._chart_usage = Usage(self.n_charts, _WEIGHT_IN_USE, was_loaded)
        self._feature_usage = Usage(n_features, 0.0, was_loaded)
        self._move_usage()
        if self.overlap is not None:
            self.overlap._attach_to(self)

    def _reset_statistics(self) -> None:
        self._chart_usage.reset()
        self._feature_usage.reset()
        if self.overlap is not None:
            self.overlap.reset()
            self.overlap._move(self.scale.device)  # a loader may have left it on the meta device

    def _usage_state(self) -> dict[str, Tensor]:
        """The counts that `revive` judges by. To resume a run exactly, copy into them after loading."""
        state = {"charts": self._chart_usage.counts}
        if self.dictionary is not None:
            state["features"] = self._feature_usage.counts
        return state

    def _move_usage(self) -> None:
        self._chart_usage.move(self.scale.device)
        self._feature_usage.move(self.scale.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        is_cast = result_dtype(fn, self.enc_weight) != self.enc_weight.dtype
        if is_cast and self.overlap is not None:
            with self.overlap._while_layer_is_cast():
                super()._apply(fn, recurse)
        else:
            super()._apply(fn, recurse)
        self._move_usage()
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The state dict, as for any module. A distributed checkpoint of it has the overlaps of all ranks."""
        state, prefix = super().state_dict(*args, **kwargs), kwargs.get("prefix", "")
        if (key := f"{prefix}overlap._extra_state") in state:
            state[key] = ranks.averaged_when_saved(state[key], state.get(f"{prefix}enc_weight"))
        return state

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if f"{prefix}enc_weight" in state_dict:
            self._chart_usage.reset(was_loaded=True)
            self._feature_usage.reset(was_loaded=True)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_chart_usage" not in state:  # which releases before 0.2.0 did not count
            self._start_statistics(was_loaded=True)
        elif self.overlap is not None:
            self.overlap._attach_to(self)

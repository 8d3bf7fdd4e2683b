"""The arguments of `train` that decide a run's result: their checks and their defaults."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from fastatlas import _checks
from fastatlas.layer import AtlasAutoencoder
from fastatlas.training.shuffling import Serving

_RATE = 2e-3
# A chart that gets fewer rows of a batch than this takes noisier steps, so the rate is lowered.
_ROWS_AT_FULL_RATE = 4
# More sample rows give steadier logs, and each log runs the layer on them all. Features cost far more.
_SAMPLE_ROWS = 8192
_SAMPLE_ROWS_WITH_FEATURES = 4096
# Sample rows for each chart or feature. With fewer, the logs would count living ones as dead.
_SAMPLE_ROWS_PER_UNIT = 16
_BUFFER_ROWS = 1 << 16

_LEAST_INTEGERS = {
    "steps": 1,
    "batch_size": 1,
    "seed": 0,
    "buffer_rows": 1,
    "sample_rows": 0,
    "revive_every": 0,
}


class Settings(NamedTuple):
    """A checkpoint resumes only with the same settings. `train` documents each one."""

    steps: int | None
    batch_size: int
    lr: float
    seed: int
    buffer_rows: int
    sample_rows: int
    revive_every: int
    chart_weight: float
    entropy_weight: float

    @property
    def chunk_rows(self) -> int:
        """The rows that are shuffled together and then trained on: half the buffer, in whole batches."""
        n_batches = max(self.buffer_rows // (2 * self.batch_size), 1)
        return n_batches * self.batch_size

    def serving(self, layer: AtlasAutoencoder, rank: int) -> Serving:
        like = layer.enc_weight.new_empty(0, layer.dim)
        return Serving(like, self.chunk_rows, self.sample_rows, self.seed, rank)


def checked(name: str, value: Any) -> int | float:
    """The value that the caller gave for the setting `name`, as a plain int or float."""
    if name in _LEAST_INTEGERS:
        _checks.count(name, value, _LEAST_INTEGERS[name])
        return int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if name == "lr" and not 0 < float(value) < math.inf:
        raise ValueError(f"lr must be finite and above 0, got {value}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def defaults_for(layer: AtlasAutoencoder, given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that depend on the layer. Some also depend on the batch size, if that is `given`."""
    default_batch_size = 512 if layer.n_features else 256
    batch_size = given.get("batch_size", default_batch_size)
    rows_per_chart = batch_size / layer.n_charts
    n_units = max(layer.n_charts, (layer.n_features or 0) // (layer.feature_k or 1))
    least_sample_rows = _SAMPLE_ROWS_WITH_FEATURES if layer.n_features else _SAMPLE_ROWS
    return {
        "batch_size": default_batch_size,
        "lr": _RATE * min(rows_per_chart / _ROWS_AT_FULL_RATE, 1),
        "sample_rows": max(least_sample_rows, _SAMPLE_ROWS_PER_UNIT * n_units),
        "buffer_rows": max(_BUFFER_ROWS, 16 * batch_size, 8 * layer.n_charts),
    }

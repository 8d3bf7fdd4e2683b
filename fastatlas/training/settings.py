"""What decides a run's result, with the defaults, and the optimizer."""

import inspect
import math
import numbers
from typing import Any, NamedTuple

import torch

from fastatlas import _checks
from fastatlas.layer import AtlasAutoencoder

_RATE = 2e-3
_ROWS_AT_FULL_RATE = 4  # for each chart in a batch. With fewer, its steps are noisier
_FEATURE_RATE = 4  # times the charts'
_SAMPLE_ROWS = 8192
_SAMPLE_ROWS_PER_UNIT = 16  # that a chart or a feature with an even share gets: fewer can't tell a dead one
_BUFFER_ROWS = 1 << 16


class Settings(NamedTuple):
    """A checkpoint resumes only with the same."""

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
    def window_rows(self) -> int:
        return max(self.buffer_rows // (2 * self.batch_size), 1) * self.batch_size


def settle(layer: AtlasAutoencoder, given: dict[str, Any]) -> Settings:
    """Check the arguments of these names, and put defaults for None."""
    least = {"steps": 1, "batch_size": 1, "seed": 0, "buffer_rows": 1, "sample_rows": 0, "revive_every": 0}
    optional = ("steps", "batch_size", "lr", "buffer_rows", "sample_rows")
    values: dict[str, Any] = {"steps": None}
    for name, value in given.items():
        if value is None and name in optional:
            continue
        if name in least:
            _checks.count(name, value, least[name])
        elif isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, got {value!r}")
        elif not math.isfinite(value) or (name == "lr" and not float(value) > 0):
            raise ValueError(f"{name} must be finite{' and above 0' * (name == 'lr')}, got {value}")
        values[name] = int(value) if name in least else float(value)

    batch_size = values.setdefault("batch_size", 512 if layer.n_features else 256)
    values.setdefault("lr", _RATE * min(batch_size / (_ROWS_AT_FULL_RATE * layer.n_charts), 1))
    n_units = max(layer.n_charts, (layer.n_features or 0) // (layer.feature_k or 1))
    values.setdefault("sample_rows", max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_UNIT * n_units))
    values.setdefault("buffer_rows", max(_BUFFER_ROWS, 16 * batch_size, 8 * layer.n_charts))
    return Settings(**values)


class Adam(torch.optim.Adam):
    """torch's, less two wrappers that import the compiler, which takes longer than a small fit."""

    add_param_group = inspect.unwrap(torch.optim.Adam.add_param_group)
    step = torch.no_grad()(inspect.unwrap(torch.optim.Adam.step))

    def __init__(self, layer: AtlasAutoencoder) -> None:
        features = [] if layer.dictionary is None else list(layer.dictionary.parameters())
        charts = [weight for weight in layer.parameters() if id(weight) not in map(id, features)]
        groups = [{"params": charts, "gain": 1}, {"params": features, "gain": _FEATURE_RATE}]
        super().__init__(groups if features else groups[:1], betas=(0.9, 0.99), eps=1e-10, fused=True)

    def set_rate(self, rate: float) -> None:
        for group in self.param_groups:
            group["lr"] = rate * group["gain"]

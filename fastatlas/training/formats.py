"""The fields of `run.safetensors` in each format of a saved run.

A released format never changes. To save a new setting, add a format that lists it.
Runs in the older formats then resume with that setting's default, which must keep their meaning.

The file's metadata has the format's version, a checksum, and a `Record` as JSON. Its tensors are:

    optimizer.KEY.PARAMETER    Adam's state
    tracker.*                  for each rank; see `TRACKER_TENSORS`
    mark.first, mark.latest    for each rank, in format 1; see `format_1_mark`
    data.n_rows, data.sums     for each rank, from format 2: a `DataFingerprint`
    usage.*                    for each rank, from format 2: how long each chart and feature has been idle
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastatlas.training.metrics import Log

_SETTINGS_1 = (
    # The layer
    "dim",
    "n_charts",
    "chart_dim",
    "gate",
    "decoder_activation",
    "top_k",
    "n_features",
    "feature_k",
    "track_overlap",
    "overlap_momentum",
    "dtype",
    "frozen parameters",
    # The arguments of `train`
    "steps",
    "batch_size",
    "lr",
    "seed",
    "buffer_rows",
    "sample_rows",
    "revive_every",
    "chart_weight",
    "entropy_weight",
    # The data
    "world size",
    "rows",
)
SETTINGS = {1: _SETTINGS_1, 2: _SETTINGS_1, 3: (*_SETTINGS_1, "hidden_dim")}
LATEST = max(SETTINGS)

# The tracker's tensors: each one's name in the file, and the attribute that holds it today.
TRACKER_TENSORS = {"tracker._sums": "_sums", "tracker._gains": "_gains", "tracker._count": "_count"}


class Progress(NamedTuple):
    step: int
    rows: int
    finished: bool
    history: list[Log]


class Record(NamedTuple):
    """The record from format 2 on. Format 1's has only `settings` and `progress`."""

    settings: dict[str, Any]  # those in `SETTINGS`
    progress: Progress
    at_defaults: list[str]  # the settings that had their default values when the run began
    start: str | None  # `start_of` the layer; None if the run began in format 1
    loss_scaler: dict[str, Any]  # its state dict, which is empty but under float16

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "progress": self.progress._asdict()}


def read_record(version: int, fields: Mapping[str, Any]) -> Record:
    settings, progress = fields["settings"], Progress(**fields["progress"])
    if version == 1:
        defaults = _format_1_defaults(settings)
        at_defaults = [name for name, default in defaults.items() if settings[name] == default]
        return Record(settings, progress, at_defaults, start=None, loss_scaler={})
    return Record(settings, progress, fields["at_defaults"], fields["start"], fields["loss_scaler"])


def _format_1_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that `train` had for a run with these `settings`."""
    batch_size, n_charts = settings["batch_size"], settings["n_charts"]
    n_units = max(n_charts, (settings["n_features"] or 0) // (settings["feature_k"] or 1))
    return {
        "steps": None,
        "batch_size": 512 if settings["n_features"] else 256,
        "lr": 2e-3 * min(batch_size / (4 * n_charts), 1),
        "seed": 0,
        "buffer_rows": max(65536, 16 * batch_size, 8 * n_charts),
        "sample_rows": max(8192, 16 * n_units),
        "revive_every": 100,
        "chart_weight": 0.1,
        "entropy_weight": 0.0,
    }


FORMAT_1_MARKED_ROWS = 256


def format_1_mark(rows: Tensor) -> Tensor:
    """How format 1 knew a chunk, from its first rows: their mean, and a fixed mixture of them. [2, D]."""
    rows = rows.cpu().double()
    mean = rows.sum(0) / max(len(rows), 1)
    mixture = torch.arange(len(rows), device="cpu").double().cos() @ (rows - mean)
    return torch.stack([mean, mixture])

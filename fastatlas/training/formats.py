"""The fields of `run.safetensors` in each format of a saved run.

A released format never changes. To save a new setting, add a format that lists it.
Runs in the older formats then resume with that setting's default, which must keep their meaning.
"""

from collections.abc import Mapping
from typing import Any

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
SETTINGS = {1: _SETTINGS_1}
LATEST = max(SETTINGS)

# The tracker's tensors: each one's name in the file, and the attribute that holds it today.
TRACKER_TENSORS = {"tracker._sums": "_sums", "tracker._gains": "_gains", "tracker._count": "_count"}


def format_1_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that `train` had for a run with these `settings`. Format 1 does not record them."""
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

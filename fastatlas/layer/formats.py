"""The fields of `config.json` in each format of a saved layer.

A released format never changes. To save a new argument of the constructor, add a format that lists it.
Layers in the older formats then load with that argument's default, which must keep their meaning.
"""

from collections.abc import Collection, Mapping
from typing import Any

_FORMAT_1 = (
    "dim",
    "n_charts",
    "chart_dim",
    "gate",
    "decoder_activation",
    "top_k",
    "track_overlap",
    "overlap_momentum",
)
# Release 0.1.0 compares these in order with the copy in the tensor file, so the order is part of the format.
_FORMAT_2 = (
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
)
_FORMAT_3 = (*_FORMAT_2, "hidden_dim")
FIELDS = {1: _FORMAT_1, 2: _FORMAT_2, 3: _FORMAT_3}
LATEST = max(FIELDS)


def oldest_format_for(arguments: Mapping[str, Any], tensor_names: Collection[str]) -> int:
    """The oldest format that holds this layer, so that older releases open whatever they can run."""
    if arguments["hidden_dim"] is not None:
        return 3
    has_offsets = arguments["gate"] == "distance" and "gate.offsets" in tensor_names
    if arguments["n_features"] is not None or has_offsets:
        return 2
    return 1


def format_with(fields: Collection[str]) -> int | None:
    """The format that has exactly these fields, if there is one."""
    return next((version for version, names in FIELDS.items() if set(names) == set(fields)), None)

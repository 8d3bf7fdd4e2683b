"""Checking that a call continues the run in its `checkpoint_dir`. Each check raises before any change."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastatlas.layer import AtlasAutoencoder
from fastatlas.training import fingerprints, formats
from fastatlas.training.checkpoints import Checkpoint
from fastatlas.training.fingerprints import DataFingerprint


def check_settings(saved: Checkpoint, settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Raise unless the saved run had these `settings`. One that its format lacks must have its default."""
    constructor = inspect.signature(AtlasAutoencoder).parameters
    layer_defaults = {name: argument.default for name, argument in constructor.items()}
    expected = {**layer_defaults, **defaults, **saved.record.settings}
    for name, value in settings.items():
        if expected[name] != value:
            raise _refusal(saved, f"with {name} = {expected[name]!r}, got {value!r}")


def run_id(folder: Path, start: str | None) -> str:
    return f"{folder.resolve()} {start}"


def check_layer(saved: Checkpoint, saved_layer: AtlasAutoencoder, layer: AtlasAutoencoder) -> None:
    """Raise if loading `saved_layer` into `layer` would lose weights.

    `layer` must be the one that the run started from, the one that was saved, or the interrupted one.
    """
    start = saved.record.start
    if start is None:
        # Format 1 did not record it. But training leaves the frame as it was at the start.
        has_same_frame = torch.equal(layer.centre.cpu(), saved_layer.centre)
        is_start = layer._is_untouched() or (layer.initialized and has_same_frame)
    else:
        is_start = fingerprints.start_of(layer) == start
    is_saved = fingerprints.weights_checksum(layer) == fingerprints.weights_checksum(saved_layer)
    if not (is_start or is_saved or fingerprints.is_as_it_stopped(layer, run_id(saved.path.parent, start))):
        has_custom_gate = saved.record.settings["gate"] == "custom"
        hint = ", or from other weights in its custom gate" if has_custom_gate else ""
        raise _refusal(saved, f"that started from another layer{hint}")


def check_data(saved: Checkpoint, data: DataFingerprint, rank: int) -> None:
    """`data` must have been read as far as the run had read it."""
    if not data.matches(int(saved.tensors["data.n_rows"][rank]), saved.tensors["data.sums"][rank]):
        raise other_data(saved)


def check_format_1_mark(saved: Checkpoint, name: str, rows: Tensor, rank: int) -> None:
    """`rows` must be the first of the chunk that was marked under this `name`."""
    mark = saved.tensors[f"mark.{name}"][rank]
    gaps = (formats.format_1_mark(rows) - mark).norm(dim=1)
    if (gaps > fingerprints.MODEL_TOLERANCE * mark.norm(dim=1)).any():
        raise other_data(saved)


def other_data(saved: Checkpoint) -> ValueError:
    return _refusal(saved, "on other data, or on the same in another order")


def _refusal(saved: Checkpoint, difference: str) -> ValueError:
    return ValueError(
        f"checkpoint_dir holds a run {difference}. Repeat that run's call to resume it, or use another "
        f"folder. AtlasAutoencoder.from_pretrained({str(saved.path)!r}) opens a layer that resumes it."
    )

"""A fused atlas autoencoder layer that reads Betti numbers from how its charts overlap."""

import importlib
from typing import TYPE_CHECKING, Any

from fastatlas import ops, reference
from fastatlas.geometry import Cover
from fastatlas.layer import AtlasAutoencoder, AtlasLoss, AtlasOutput, OverlapTracker, Route, atlas_loss
from fastatlas.models import (
    InsertedAtlas,
    LossRecord,
    after_first_token,
    attach,
    collect,
    insert,
    load_inserted,
    record_losses,
    remove_inserted,
    save_inserted,
)

if TYPE_CHECKING:
    from fastatlas import plots
    from fastatlas.analysis import Description, circular_coordinates, describe, layout, orientable, pieces
    from fastatlas.checking import BenchmarkReport, ParityReport, assert_parity, benchmark, check_parity
    from fastatlas.fitting import FitResult, fit
    from fastatlas.models.cache import ActivationCache, cache_activations
    from fastatlas.topology.nerve import Nerve
    from fastatlas.topology.reading import Topology, read_topology
    from fastatlas.topology.shape_loss import ShapeLoss
    from fastatlas.topology.soft import soft_betti
    from fastatlas.training import TrainResult, train

__version__ = "0.3.0"
__all__ = [
    "ActivationCache",
    "AtlasAutoencoder",
    "AtlasLoss",
    "AtlasOutput",
    "BenchmarkReport",
    "Cover",
    "Description",
    "FitResult",
    "InsertedAtlas",
    "LossRecord",
    "Nerve",
    "OverlapTracker",
    "ParityReport",
    "Route",
    "ShapeLoss",
    "Topology",
    "TrainResult",
    "after_first_token",
    "assert_parity",
    "atlas_loss",
    "attach",
    "benchmark",
    "cache_activations",
    "check_parity",
    "circular_coordinates",
    "collect",
    "describe",
    "fit",
    "insert",
    "layout",
    "load_inserted",
    "ops",
    "orientable",
    "pieces",
    "plots",
    "read_topology",
    "record_losses",
    "reference",
    "remove_inserted",
    "save_inserted",
    "soft_betti",
    "train",
]

# A layer needs none of these, and most need more than torch, so they load on first use.
_LAZY = {
    "Description": "fastatlas.analysis",
    "circular_coordinates": "fastatlas.analysis",
    "describe": "fastatlas.analysis",
    "layout": "fastatlas.analysis",
    "orientable": "fastatlas.analysis",
    "pieces": "fastatlas.analysis",
    "BenchmarkReport": "fastatlas.checking",
    "ParityReport": "fastatlas.checking",
    "assert_parity": "fastatlas.checking",
    "benchmark": "fastatlas.checking",
    "check_parity": "fastatlas.checking",
    "TrainResult": "fastatlas.training",
    "train": "fastatlas.training",
    "ActivationCache": "fastatlas.models.cache",
    "cache_activations": "fastatlas.models.cache",
    "FitResult": "fastatlas.fitting",
    "fit": "fastatlas.fitting",
    "Nerve": "fastatlas.topology.nerve",
    "Topology": "fastatlas.topology.reading",
    "read_topology": "fastatlas.topology.reading",
    "ShapeLoss": "fastatlas.topology.shape_loss",
    "soft_betti": "fastatlas.topology.soft",
}


def __getattr__(name: str) -> Any:
    if name in ("plots", "sklearn"):  # `sklearn` is not in __all__, since it needs an optional package
        return importlib.import_module(f"fastatlas.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

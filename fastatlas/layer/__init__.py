"""The atlas autoencoder as a module, with its loss and its overlap tracker."""

from fastatlas.layer.autoencoder import AtlasAutoencoder
from fastatlas.layer.gates import Route
from fastatlas.layer.loss import AtlasLoss, AtlasOutput, atlas_loss
from fastatlas.layer.tracker import OverlapTracker

__all__ = ["AtlasAutoencoder", "AtlasLoss", "AtlasOutput", "OverlapTracker", "Route", "atlas_loss"]

"""The atlas autoencoder as a module, with its loss and its overlap tracker.

`AtlasAutoencoder` is built up in steps. Each class derives from the one above it:

    charts.py         Charts                 the encoders and decoders, and the frame that they work in
    coordinates.py    ChartsWithCoordinates  `encode`, `decode` and `steer`
    statistics.py     ChartsWithStatistics   what is recorded of the training rows
    mixing.py         GatedCharts            the calls to the gate's and the mix's ops
    autoencoder.py    AtlasAutoencoder       the constructor, `forward`, `initialize` and `revive`

The other files serve those:

    gates, dictionary, tracker, loss            its submodules, and its loss
    curved                                      the decoders' hidden layer, if they have one
    initialization, huge_rows                   placing the charts on a sample
    revival, usage, optimizers                  finding dead charts and features, and moving them
    pretrained, checkpoint, formats, hub        saving and loading
    full_precision, rounding                    what must stay float32 in a 16-bit model
    untouched, unset, staleness                 noticing that weights have changed, or were never set
    ranks, rendezvous, holders                  keeping several processes on one layer
"""

from fastatlas.layer.autoencoder import AtlasAutoencoder
from fastatlas.layer.gates import Route
from fastatlas.layer.loss import AtlasLoss, AtlasOutput, atlas_loss
from fastatlas.layer.tracker import OverlapTracker

__all__ = ["AtlasAutoencoder", "AtlasLoss", "AtlasOutput", "OverlapTracker", "Route", "atlas_loss"]

"""What a log says of the layer: its losses on some rows, what is dead, and the Betti numbers."""

import contextlib

import torch
from torch import Tensor

from fastatlas.geometry import row_blocks
from fastatlas.layer import AtlasAutoencoder, OverlapTracker, atlas_loss
from fastatlas.topology.reading import DEAD_MASS, read_topology
from fastatlas.training.ranks import Ranks

Log = dict[str, float]

_MOST_CHARTS_READ = 2048  # beyond, W and its nerve would cost more than the steps between two logs


@torch.no_grad()
def mean_losses(layer: AtlasAutoencoder, rows: Tensor) -> tuple[float, float, float]:
    """Reconstruction, chart error and entropy."""
    totals = torch.zeros(3, dtype=torch.float64, device="cpu")
    for block in row_blocks(rows, max(layer.dim, layer.n_charts)):
        loss = atlas_loss(block, layer(block, return_details=True))
        totals += torch.stack([loss.reconstruction, loss.chart, loss.entropy]).cpu().double() * len(block)
    reconstruction, chart, entropy = (totals / max(len(rows), 1)).tolist()
    return reconstruction, chart, entropy


def errors(layer: AtlasAutoencoder, rows: Tensor, ranks: Ranks) -> Log:
    """Means over all ranks' rows."""
    moments = torch.zeros(2, layer.dim, dtype=torch.float64, device="cpu")
    for block in row_blocks(rows, layer.dim):
        centred = block - layer.centre
        moments += torch.stack([centred.sum(0), centred.square().sum(0)]).cpu()
    sums = ranks.summed(moments.new_tensor([1, *mean_losses(layer, rows)]) * len(rows))
    mean, square = ranks.summed(moments) / sums[0]
    log = dict(zip(("reconstruction", "chart", "entropy"), (sums[1:] / sums[0]).tolist(), strict=True))
    return {**log, "unexplained_variance": float(sums[1] / sums[0] / (square - mean.square()).sum())}


@torch.no_grad()
def usage(layer: AtlasAutoencoder, rows: Tensor, ranks: Ranks) -> Log:
    """The dead shares and, unless the nerve is too large or too dense to read, the Betti numbers."""
    n_charts, log = layer.n_charts, {}
    mass = torch.zeros(n_charts, dtype=torch.float64, device="cpu")
    fired = torch.zeros(layer.n_features or 0, dtype=torch.int64, device="cpu")
    readable = n_charts <= _MOST_CHARTS_READ
    tracker = OverlapTracker(n_charts, backend=layer.backend, device=rows.device) if readable else None
    for block in row_blocks(rows, max(layer.dim, layer.top_k or n_charts)):
        alpha, charts, _ = layer.route(block)
        if charts is None:
            mass += alpha.sum(0).cpu()
        else:
            mass += charts.flatten().cpu().bincount(alpha.flatten().cpu(), n_charts)
        if tracker is not None:
            tracker.update(alpha, charts=charts)
        if layer.n_features:
            values, indices = layer.features(block)
            fired[indices[values > 0].cpu()] = 1
    mass = ranks.summed(mass)
    log["dead_share"] = float((mass < DEAD_MASS * mass.mean()).double().mean())
    if layer.n_features:
        log["dead_feature_share"] = float((ranks.summed(fired) == 0).double().mean())
    if tracker is not None:
        overlaps = tracker.compute(sync=ranks.size > 1)
        with contextlib.suppress(ValueError):
            log.update(zip(("b0", "b1", "b2"), read_topology(overlaps).betti, strict=True))
    return log

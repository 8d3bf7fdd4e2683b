"""What a log says of the layer: its losses on some rows, what is dead, and the Betti numbers."""

import contextlib

import torch
from torch import Tensor

from fastatlas.geometry import row_blocks
from fastatlas.layer import AtlasAutoencoder, OverlapTracker, atlas_loss
from fastatlas.layer.huge_rows import find_ball, find_extent
from fastatlas.topology.reading import DEAD_MASS, read_topology
from fastatlas.training.ranks import Ranks

Log = dict[str, float]

_MOST_CHARTS_READ = 2048  # with more, W and its nerve would cost more than the steps between two logs


@torch.no_grad()
def mean_losses(layer: AtlasAutoencoder, rows: Tensor) -> tuple[float, float, float]:
    """The reconstruction error, the chart error and the entropy, each as a mean over `rows` [N, D]."""
    totals = torch.zeros(3, dtype=torch.float64, device="cpu")
    for block in row_blocks(rows, max(layer.dim, layer.n_charts)):
        loss = atlas_loss(block, layer(block, return_details=True))
        totals += torch.stack([loss.reconstruction, loss.chart, loss.entropy]).cpu().double() * len(block)
    reconstruction, chart, entropy = (totals / max(len(rows), 1)).tolist()
    return reconstruction, chart, entropy


def _without_huge_rows(rows: Tensor) -> Tensor:
    if not len(rows):
        return rows
    is_huge = find_ball(rows).is_huge(rows)
    return rows[~is_huge] if is_huge.any() else rows


def _trained_rows(rows: Tensor, chart_dim: int) -> tuple[Tensor, Tensor]:
    """The `rows` that are not scattered, and flags for those of them whose overlaps show a shape.

    In a wide far cluster the charts lie too far apart to overlap, so each would count as a piece.
    """
    shows_shape = torch.ones(len(rows), dtype=torch.bool, device=rows.device)
    if not len(rows):
        return rows, shows_shape
    extent = find_extent(rows, chart_dim)
    is_huge = extent.is_huge(rows)
    if not is_huge.any():
        return rows, shows_shape
    shows_shape[is_huge] = extent.is_in_narrow_cluster(rows[is_huge])
    is_trained = extent.loss_weights(rows) > 0
    return rows[is_trained], shows_shape[is_trained]


def errors(layer: AtlasAutoencoder, all_rows: Tensor, ranks: Ranks) -> Log:
    """The mean losses over the ordinary rows of all ranks, and how many huge rows were left out."""
    rows = _without_huge_rows(all_rows)
    moments = torch.zeros(2, layer.dim, dtype=torch.float64, device="cpu")
    for block in row_blocks(rows, layer.dim):
        centred = block - layer.centre
        moments += torch.stack([centred.sum(0), centred.square().sum(0)]).cpu()

    n_rows, n_huge = ranks.summed(moments.new_tensor([len(rows), len(all_rows) - len(rows)]))
    loss_sums = moments.new_tensor(mean_losses(layer, rows)) * len(rows)
    reconstruction, chart, entropy = ranks.summed(loss_sums) / n_rows
    mean, mean_square = ranks.summed(moments) / n_rows
    variance = (mean_square - mean.square()).sum()
    return {
        "reconstruction": float(reconstruction),
        "chart": float(chart),
        "entropy": float(entropy),
        "unexplained_variance": float(reconstruction / variance),
        "huge_rows": int(n_huge),
    }


@torch.no_grad()
def usage(layer: AtlasAutoencoder, all_rows: Tensor, ranks: Ranks) -> Log:
    """The dead shares and, unless the nerve is too large or too dense to read, the Betti numbers."""
    rows, shows_shape = _trained_rows(all_rows, layer.chart_dim)
    n_charts = layer.n_charts
    mass = torch.zeros(n_charts, dtype=torch.float64, device="cpu")
    fired = torch.zeros(layer.n_features or 0, dtype=torch.int64, device="cpu")
    tracker = None
    if n_charts <= _MOST_CHARTS_READ:
        tracker = OverlapTracker(n_charts, backend=layer.backend, device=rows.device)

    width = max(layer.dim, layer.top_k or n_charts)
    for block, mask in zip(row_blocks(rows, width), row_blocks(shows_shape, width), strict=True):
        alpha, charts, _ = layer.route(block)
        if charts is None:
            mass += alpha.sum(0).cpu()
        else:
            mass += charts.flatten().cpu().bincount(alpha.flatten().cpu(), n_charts)
        if tracker is not None:
            alpha, charts = layer._overlap_weights(block)
            tracker.update(alpha, mask, charts=charts)
        if layer.n_features:
            values, indices = layer.features(block)
            fired[indices[values > 0].cpu()] = 1

    mass = ranks.summed(mass)
    log = {"dead_share": float((mass < DEAD_MASS * mass.mean()).double().mean())}
    if layer.n_features:
        log["dead_feature_share"] = float((ranks.summed(fired) == 0).double().mean())
    if tracker is not None:
        overlaps = tracker.compute(sync=ranks.size > 1)
        with contextlib.suppress(ValueError):  # the nerve is too dense to read
            log.update(zip(("b0", "b1", "b2"), read_topology(overlaps).betti, strict=True))
    return log

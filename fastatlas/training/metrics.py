"""What a log says of the layer: its losses on some rows, what is dead, and the Betti numbers."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from fastatlas.geometry import row_blocks
from fastatlas.layer import AtlasAutoencoder, AtlasOutput, OverlapTracker, atlas_loss
from fastatlas.layer.huge_rows import find_extent
from fastatlas.topology.reading import DEAD_MASS, read_topology
from fastatlas.training.ranks import Ranks

Log = dict[str, float]

_MOST_CHARTS_READ = 2048  # with more, W and its nerve would cost more than the steps between two logs


class LoggedRows:
    """The `rows` [N, D] that logs are measured on, sorted by kind. None of this depends on the weights.

    Attributes:
        ordinary: the rows that are not huge. The losses are theirs alone.
        narrow, wide: the rows of the narrow far clusters, and of the wide ones. Scattered rows are dropped.
        mean, squared_deviations: the ordinary rows' mean [D], and the sum of their squared distances from it.
            Both are in float64, on the CPU.
    """

    def __init__(self, rows: Tensor, chart_dim: int) -> None:
        self.rows = rows
        self.ordinary, self.narrow, self.wide = _by_kind(rows, chart_dim)
        mean = self.ordinary.mean(0).nan_to_num()  # a rank may have no rows
        deviations = [(block - mean).square().sum() for block in row_blocks(self.ordinary, rows.shape[1])]
        self.mean = mean.cpu().double()
        self.squared_deviations = torch.stack(deviations).cpu().double().sum()


def _by_kind(rows: Tensor, chart_dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """The ordinary rows, those in narrow far clusters, and those in wide ones."""
    if not len(rows):
        return rows, rows, rows
    extent = find_extent(rows, chart_dim)
    is_huge = extent.is_huge(rows)
    if not is_huge.any():
        return rows, rows[:0], rows[:0]
    huge_rows = rows[is_huge]
    clustered = huge_rows[extent.cluster_of(huge_rows) >= 0]
    is_narrow = extent.is_in_narrow_cluster(clustered)
    return rows[~is_huge], clustered[is_narrow], clustered[~is_narrow]


@torch.no_grad()
def mean_losses(layer: AtlasAutoencoder, rows: Tensor) -> tuple[float, float, float]:
    """The reconstruction error, the chart error and the entropy, each as a mean over `rows` [N, D]."""
    sums = _loss_sums(_blocks(layer, rows), lambda block: layer(block, return_details=True))
    reconstruction, chart, entropy = (sums / max(len(rows), 1)).tolist()
    return reconstruction, chart, entropy


@torch.no_grad()
def validation_log(layer: AtlasAutoencoder, rows: LoggedRows, ranks: Ranks) -> Log:
    """The losses over all ranks' `rows`."""
    sums = _loss_sums(_blocks(layer, rows.ordinary), lambda block: layer(block, return_details=True))
    return {f"validation_{name}": value for name, value in _errors(sums, rows, ranks).items()}


@torch.no_grad()
def sample_log(layer: AtlasAutoencoder, rows: LoggedRows, ranks: Ranks) -> Log:
    """The losses, the dead shares and the Betti numbers over all ranks' `rows`, from one pass."""
    census = _Census(layer)
    sums = _loss_sums(_blocks(layer, rows.ordinary), census.run)
    for block in _blocks(layer, rows.narrow):
        census.run(block)
    # In a wide cluster the charts lie too far apart to overlap, so each would count as a piece.
    for block in _blocks(layer, rows.wide):
        census.run(block, shows_shape=False)
    return _errors(sums, rows, ranks) | census.log(ranks)


def _blocks(layer: AtlasAutoencoder, rows: Tensor) -> tuple[Tensor, ...]:
    """`rows` in blocks that bound the memory of a call. If there are no rows, there are no blocks."""
    return row_blocks(rows, max(layer.dim, layer.n_charts)) if len(rows) else ()


def _loss_sums(blocks: tuple[Tensor, ...], run: Callable[[Tensor], AtlasOutput]) -> Tensor:
    """The reconstruction error, the chart error and the entropy [3], each summed over the rows."""
    sums = torch.zeros(3, dtype=torch.float64, device="cpu")
    for block in blocks:
        loss = atlas_loss(block, run(block))
        sums += torch.stack([loss.reconstruction, loss.chart, loss.entropy]).cpu().double() * len(block)
    return sums


def _errors(loss_sums: Tensor, rows: LoggedRows, ranks: Ranks) -> Log:
    """The mean losses over the ordinary rows of all ranks, and how many huge rows were left out."""
    n_own = len(rows.ordinary)
    n_rows, n_huge = ranks.summed(loss_sums.new_tensor([n_own, len(rows.rows) - n_own]))
    reconstruction, chart, entropy = ranks.summed(loss_sums) / n_rows

    mean = ranks.summed(n_own * rows.mean) / n_rows
    variance = ranks.summed(rows.squared_deviations + n_own * (rows.mean - mean).square().sum()) / n_rows
    return {
        "reconstruction": float(reconstruction),
        "chart": float(chart),
        "entropy": float(entropy),
        "unexplained_variance": float(reconstruction / variance),
        "huge_rows": int(n_huge),
    }


class _Census:
    """Runs `layer`, and counts how the rows use its charts and its features."""

    def __init__(self, layer: AtlasAutoencoder) -> None:
        self.layer = layer
        self.mass = torch.zeros(layer.n_charts, dtype=torch.float64, device="cpu")
        self.fired = torch.zeros(layer.n_features or 0, dtype=torch.int64, device="cpu")
        self.tracker = None
        if layer.n_charts <= _MOST_CHARTS_READ:
            self.tracker = OverlapTracker(layer.n_charts, backend=layer.backend, device=layer.scale.device)

    def run(self, block: Tensor, shows_shape: bool = True) -> AtlasOutput:
        """The layer's output for `block` [n, D]. With `shows_shape`, the rows' overlaps count too."""
        layer = self.layer
        x_hat, output = layer._mix(block, None, in_detail=True, tracker=self.tracker if shows_shape else None)
        assert output is not None
        if output.charts is None:
            self.mass += output.alpha.sum(0).cpu()
        else:
            self.mass.index_add_(0, output.charts.flatten().cpu(), output.alpha.flatten().cpu().double())
        if layer.dictionary is not None:
            x_hat, values, indices = layer.dictionary(block, x_hat, None, layer.scale, layer.backend)
            self.fired[indices[values > 0].cpu()] = 1
        return output._replace(x_hat=x_hat)

    def log(self, ranks: Ranks) -> Log:
        """The dead shares and, unless the nerve is too large or too dense to read, the Betti numbers."""
        mass = ranks.summed(self.mass)
        log = {"dead_share": float((mass < DEAD_MASS * mass.mean()).double().mean())}
        if self.layer.n_features:
            log["dead_feature_share"] = float((ranks.summed(self.fired) == 0).double().mean())
        if self.tracker is not None:
            overlaps = self.tracker.compute(sync=ranks.size > 1)
            with contextlib.suppress(ValueError):  # the nerve is too dense to read
                log.update(zip(("b0", "b1", "b2"), read_topology(overlaps).betti, strict=True))
        return log

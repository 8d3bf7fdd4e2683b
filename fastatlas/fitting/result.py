"""What `fit` returns."""

from dataclasses import dataclass, field
from typing import NamedTuple

from fastatlas.layer import AtlasAutoencoder
from fastatlas.topology.persistence import Betti, Integers
from fastatlas.topology.reading import Topology


class Checkpoint(NamedTuple):
    """The layer after `step` updates. The losses are means over held-out inliers, in the data's units."""

    step: int
    reconstruction: float
    chart: float
    entropy: float
    betti: Betti


@dataclass(frozen=True, eq=False)
class FitResult:
    """A fitted atlas, and what it says about the data.

    Attributes:
        layer: the trained layer, in eval mode. Its tracker holds the W that `topology` was read from.
        topology: the Betti numbers, and whether to rely on them.
        unexplained_variance: squared error over variance, on held-out rows, outliers included.
        inlier_unexplained_variance: the same without the outliers, a few of which can decide the first.
        history: the losses and Betti numbers over training, from step 0.
        kept_checkpoint: which entry of `history` the layer is: the best one with the right topology.
        chart_dim: d, as it was given, or else as `fit` chose it.
        n_rows: how many rows the data has.
        outliers: the positions, ascending, of the rows that were set aside. For a DataLoader they count the
            rows of its data set, shuffled or not. None if a stream shuffles itself anew on each pass.
        n_outliers: how many rows were set aside.
        dead_share: the share of the layer's charts that hold almost no rows.
        backend: the backend that computed the layer.

    Example:
        >>> angle = torch.linspace(0, 2 * torch.pi, 300)
        >>> circle = torch.stack([angle.cos(), angle.sin()], dim=1)
        >>> result = fastatlas.fit(circle, steps=0, progress=False)
        >>> result.chart_dim, result.n_rows, result.n_outliers
        (1, 300, 0)
    """

    layer: AtlasAutoencoder = field(repr=False)
    topology: Topology
    unexplained_variance: float
    inlier_unexplained_variance: float
    history: tuple[Checkpoint, ...] = field(repr=False)
    kept_checkpoint: int
    chart_dim: int
    n_rows: int
    outliers: Integers | None = field(repr=False)
    n_outliers: int
    dead_share: float
    backend: str

"""Each row's connected piece."""

from torch import Tensor

from fastatlas.analysis.rows import Rows
from fastatlas.analysis.shape.chart_graph import ChartGraph, chart_graph
from fastatlas.analysis.shape.checks import check_pair
from fastatlas.analysis.shape.routed_rows import for_each_row
from fastatlas.layer import AtlasAutoencoder
from fastatlas.topology.reading import Topology


def pieces(layer: AtlasAutoencoder, topology: Topology, x: Rows) -> Tensor:
    """Which connected piece of the shape each row lies in.

    A row lies in the piece of the chart that has its largest weight. So every row gets a piece, even one that
    the layer never saw, or an outlier. `FitResult.outliers` says which fitted rows were outliers.

    The pieces are those of the layer's nerve. If `fit` warns that no gate shows its answer, there can be more
    or fewer of them than `topology.betti` says.

    Args:
        layer: a fitted layer.
        topology: what was read from that layer, such as `FitResult.topology`.
        x: rows [..., D], as a tensor or an array, which may be memory-mapped.

    Returns:
        Integers [...] from 0 to b0 - 1, where b0 is the number of pieces. Piece 0 has the most charts, and
        the numbers are the same for every x. They are on x's device, or on the CPU for an array.

    Example:
        >>> angle = torch.linspace(0, 2 * torch.pi, 300)
        >>> circle = torch.stack([angle.cos(), angle.sin()], dim=1)
        >>> two_circles = torch.cat([circle, circle + 5])
        >>> result = fastatlas.fit(two_circles, chart_dim=1, steps=0, progress=False)
        >>> fastatlas.pieces(result.layer, result.topology, two_circles).bincount()
        tensor([300, 300])
    """
    check_pair(layer, topology)
    return row_pieces(layer, chart_graph(layer, topology), x)


def row_pieces(layer: AtlasAutoencoder, graph: ChartGraph, x: Rows) -> Tensor:
    """`pieces`, for a caller that keeps the graph between calls."""
    return for_each_row(layer, graph, x, lambda routed: graph.pieces[routed.main_charts])

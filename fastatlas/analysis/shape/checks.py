"""Whether a layer and a topology belong together."""

import warnings

import numpy as np

from fastatlas.analysis.rows import check_layer
from fastatlas.analysis.shape.chart_graph import adjacency, chart_centres, nearest_others
from fastatlas.layer import AtlasAutoencoder
from fastatlas.topology.persistence import Floats, Integers
from fastatlas.topology.reading import Topology

# The share of charts that the nerve must join to their closest neighbour. A layer's own nerve joins nearly
# all of them. Another layer's nerve joins only as many as chance does.
_LEAST_JOINED = 0.75


def check_pair(layer: AtlasAutoencoder, topology: Topology) -> None:
    """Raise unless `topology` could have been read from `layer`, and warn if it is not reliable."""
    check_layer(layer)
    if not isinstance(topology, Topology):
        raise TypeError(
            f"topology must be a Topology, from fit or read_topology, got {type(topology).__name__}"
        )
    if len(topology.charts) == 0:
        raise ValueError("topology must have live charts, got one that was read from no rows")
    last_chart = int(topology.charts.max())
    if last_chart >= layer.n_charts:
        raise ValueError(
            f"topology must be that of this layer's {layer.n_charts} charts, "
            f"got one with a chart {last_chart}"
        )
    _check_neighbours(layer, topology.nerve.edges)
    if topology.reliable is False:
        warnings.warn(
            "The topology is not reliable, so neither is what is read from it. See topology.warnings.",
            stacklevel=3,
        )


def tracked_overlaps(layer: AtlasAutoencoder) -> Floats | None:
    """The layer's overlaps W [m, m], or None if it has tracked no rows with its present weights."""
    if layer.overlap is None or not layer.overlap.count > 0 or layer.overlap._is_stale():
        return None
    return layer.overlap.compute().cpu().numpy()


def _check_neighbours(layer: AtlasAutoencoder, edges: Integers) -> None:
    """Raise unless `edges` join most charts to the chart that is closest to them in this layer."""
    if len(edges) == 0:
        return
    charts, neighbours = _closest_neighbours(layer, np.unique(edges))
    if len(charts) == 0:
        return
    joined_share = adjacency(layer.n_charts, edges)[charts, neighbours].mean()
    if joined_share < _LEAST_JOINED:
        raise ValueError(
            f"topology must have been read from this layer, got one that joins only {joined_share:.0%} of "
            "its charts to their closest neighbours. If the layer has been trained since, read the topology "
            "again"
        )


def _closest_neighbours(layer: AtlasAutoencoder, charts: Integers) -> tuple[Integers, Integers]:
    """Those of `charts` whose closest neighbour is known, and those neighbours.

    Closest means the largest overlap. If no overlaps were tracked, it means the nearest centre.
    """
    overlaps = tracked_overlaps(layer)
    if overlaps is None or layer.overlap is None:
        return charts, nearest_others(chart_centres(layer), charts, among=charts)

    overlaps = overlaps[np.ix_(charts, charts)]
    # A tracker that has seen few rows knows only the charts that those rows fell in.
    n_rows_held = overlaps.diagonal() * float(layer.overlap.count)
    np.fill_diagonal(overlaps, 0)
    is_known = (n_rows_held >= 0.5) & overlaps.any(1)
    return charts[is_known], charts[overlaps.argmax(1)[is_known]]

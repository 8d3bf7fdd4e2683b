"""A layer beside a topology: whether they belong together, and where the nerve's charts lie."""

import warnings

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor

from fastatlas.analysis.rows import check_layer
from fastatlas.geometry import nearest
from fastatlas.layer import AtlasAutoencoder
from fastatlas.topology.persistence import Floats, Integers
from fastatlas.topology.reading import Topology

# The share of charts that the nerve must join to their closest partner. A layer's own nerve joins nearly
# all of them, and another layer's as many as chance does.
_LEAST_JOINED = 0.75


def chart_places(layer: AtlasAutoencoder) -> Tensor:
    """[m, D], in the charts' frame: what each decoder makes of its coordinates' origin."""
    return layer._decoded_origins().detach().to(layer.scale)


def tracked_overlaps(layer: AtlasAutoencoder) -> Floats | None:
    """The layer's W, if it has tracked any rows with the weights that it has."""
    if layer.overlap is None or not layer.overlap.count > 0 or layer.overlap._is_stale():
        return None
    return layer.overlap.compute().cpu().numpy()


def symmetric(n_charts: int, edges: Integers, values: Floats) -> csr_array:
    """[m, m], with `values` [E] on both sides of the diagonal."""
    upper = csr_array((values, (edges[:, 0], edges[:, 1])), shape=(n_charts, n_charts))
    return csr_array(upper + upper.T)


def graph(n_charts: int, edges: Integers) -> csr_array:
    return symmetric(n_charts, edges, np.ones(len(edges)))


def nearest_others(places: Tensor, charts: Integers, among: Integers) -> Integers:
    """For each of `charts`, the nearest of the charts `among`, other than itself."""
    centred = places - places[among].mean(0)
    _, two = nearest(centred[charts], centred[among], min(2, len(among)))
    first, second = among[two[:, 0].cpu().numpy()], among[two[:, -1].cpu().numpy()]
    return np.asarray(np.where(first == charts, second, first))


def check_pair(layer: AtlasAutoencoder, topology: Topology) -> None:
    """Raise unless `topology` could have been read from `layer`, and warn if it is not reliable."""
    check_layer(layer)
    if not isinstance(topology, Topology):
        raise TypeError(
            f"topology must be a Topology, from fit or read_topology, got {type(topology).__name__}"
        )
    if len(topology.charts) == 0:
        raise ValueError("topology must have live charts, got one that was read from no rows")
    if (last := int(topology.charts.max())) >= layer.n_charts:
        raise ValueError(
            f"topology must be that of this layer's {layer.n_charts} charts, got one with a chart {last}"
        )
    _check_neighbours(layer, topology)
    if topology.reliable is False:
        warnings.warn(
            "The topology is not reliable, so neither is what is read from it. See topology.warnings.",
            stacklevel=3,
        )


def _check_neighbours(layer: AtlasAutoencoder, topology: Topology) -> None:
    edges = topology.nerve.edges
    charts = np.unique(edges)
    if len(charts) == 0:
        return
    overlaps = tracked_overlaps(layer)
    if overlaps is None or layer.overlap is None:
        partners = nearest_others(chart_places(layer), charts, charts)
    else:
        # A tracker may have met only some of the charts. One with under half a row's weight was only grazed.
        was_met = overlaps.diagonal()[charts] * float(layer.overlap.count) >= 0.5
        np.fill_diagonal(overlaps, 0)
        overlaps = overlaps[np.ix_(charts, charts)]
        seen = was_met & overlaps.any(1)
        charts, partners = charts[seen], charts[overlaps.argmax(1)[seen]]
    if len(charts) and (joined := graph(layer.n_charts, edges)[charts, partners].mean()) < _LEAST_JOINED:
        raise ValueError(
            f"topology must have been read from this layer, got one that joins only {joined:.0%} of its "
            "charts to their closest neighbours. If the layer has been trained since, read the topology again"
        )

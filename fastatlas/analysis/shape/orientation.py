"""Whether the charts can all be given the same handedness."""

import numpy as np
from scipy.sparse import block_array, csgraph

from fastatlas.analysis.shape.chart_graph import ChartGraph, adjacency, chart_graph, nearest_others
from fastatlas.analysis.shape.checks import check_pair
from fastatlas.analysis.shape.transitions import measured_signs, repaired_signs
from fastatlas.layer import AtlasAutoencoder
from fastatlas.topology.persistence import Floats, Integers
from fastatlas.topology.reading import Topology, read_topology

MAX_PATHS = 200_000_000  # of two edges in a row: the work of one look at every triangle

# Raising any of these shares gives fewer wrong answers, and None more often.
_LEAST_MEASURED = 0.8  # of the charts must have an edge with a measured sign
_LEAST_AGREEMENT = 0.97  # of the measured signs must survive their repair
_LEAST_SMOOTH = 0.6  # of the charts must have a measured sign to their nearest chart, to rule a twist out
_LEAST_SMOOTH_IN_A_DISC = 0.9  # the same, for a shape with no loop or void


def orientable(layer: AtlasAutoencoder, topology: Topology) -> bool | None:
    """Whether the shape is orientable, like a cylinder or a torus and unlike a Moebius strip or Klein bottle.

    The map from one chart's coordinates to a neighbour's either keeps handedness or mirrors it. A shape is
    orientable if no path around a loop comes back mirrored. Where the charts line up too badly to tell, the
    Betti numbers may still decide: a connected closed surface that encloses a void is orientable.

    Args:
        layer: a fitted layer.
        topology: what was read from that layer, such as `FitResult.topology`.

    Returns:
        True if every piece is orientable, False if one is not, and None if the evidence is weak. It is weak
        on noisy data, with a wrong `chart_dim`, or when the charts are too few to show a twist.

    Example:
        >>> angle = torch.linspace(0, 2 * torch.pi, 300)
        >>> circle = torch.stack([angle.cos(), angle.sin()], dim=1)
        >>> result = fastatlas.fit(circle, chart_dim=1, steps=0, progress=False)
        >>> fastatlas.orientable(result.layer, result.topology)
        True
    """
    check_pair(layer, topology)
    if layer.dim <= 2:
        return True  # nothing that lies in a plane has room for a twist
    n_paths = int(np.square(np.bincount(topology.nerve.edges.ravel())).sum())
    if n_paths > MAX_PATHS:
        raise ValueError(
            f"orientable is limited to nerves whose squared degrees sum to {MAX_PATHS:,}, and this one's sum "
            f"to {n_paths:,}: read the topology in a higher window"
        )
    graph = chart_graph(layer, topology)
    _, n_loops, n_voids = topology.betti
    live_charts = np.flatnonzero(graph.pieces >= 0)
    answer = _answer_of_transitions(layer, graph, live_charts, is_disc=n_loops == n_voids == 0)
    if answer is not None or n_voids == 0 or layer.chart_dim > 2:
        return answer

    is_undecided = graph.pieces >= 0
    for piece in range(graph.pieces.max() + 1):
        charts = np.flatnonzero(graph.pieces == piece)
        # A few large charts can enclose a void by chance, unless `fit` has confirmed it.
        is_believed = topology.reliable or not _is_small(layer.n_charts, graph.edges, charts)
        if is_believed and _is_closed_orientable_surface(graph, charts):
            is_undecided[charts] = False
    if not is_undecided.any():
        return True
    return _answer_of_transitions(layer, graph, np.flatnonzero(is_undecided), is_disc=n_loops == 0)


def _is_closed_orientable_surface(graph: ChartGraph, charts: Integers) -> bool:
    """Whether the piece made of `charts` has the homology of a sphere with any number of handles.

    That is one void and an even number of loops, whether they are counted modulo 2 or modulo 3. The two
    counts differ if there is a twist: a Klein bottle has a void modulo 2, and none modulo 3.
    """
    joined = adjacency(len(graph.centres), graph.edges)[charts][:, charts].toarray()
    overlaps = np.eye(len(charts)) + 0.5 * joined  # whose nerve is this piece, at any threshold below 0.5
    modulo_2, modulo_3 = (read_topology(overlaps, window=(0.1, 0.1), field=prime).betti for prime in (2, 3))
    _, n_loops, n_voids = modulo_3
    return n_voids == 1 and n_loops % 2 == 0 and modulo_2 == modulo_3


def _answer_of_transitions(
    layer: AtlasAutoencoder, graph: ChartGraph, charts: Integers, is_disc: bool
) -> bool | None:
    """Whether the pieces made of `charts` are orientable. `is_disc` says that they show no loop or void."""
    edges = graph.edges[np.isin(graph.edges[:, 0], charts)]
    measured = measured_signs(layer, edges)
    measured_edges = edges[measured != 0]
    if len(np.unique(measured_edges)) < _LEAST_MEASURED * len(charts):
        return None
    signs = repaired_signs(layer.n_charts, edges, measured)
    if signs is None or (signs == measured).sum() < _LEAST_AGREEMENT * len(measured_edges):
        return None

    if _has_twist(layer.n_charts, edges, signs):
        # A curve cannot have a twist. Its signs are wrong at a corner or a fork.
        return None if layer.chart_dim == 1 else False
    if layer.chart_dim in (1, layer.dim):  # neither a curve nor a solid has room for a twist
        return True

    # Under a few large charts, a Klein bottle looks like a disc. A real disc is wide and smooth.
    if is_disc and _is_small(layer.n_charts, edges, charts):
        return None
    nearest = nearest_others(graph.centres, charts, among=charts)
    smooth_share = adjacency(layer.n_charts, measured_edges)[charts, nearest].mean()
    return True if smooth_share >= (_LEAST_SMOOTH_IN_A_DISC if is_disc else _LEAST_SMOOTH) else None


def _has_twist(n_charts: int, edges: Integers, signs: Floats) -> bool:
    """Whether some path leads from a chart to its own mirror image."""
    # This graph has each chart twice, once with either handedness.
    keeping = adjacency(n_charts, edges[signs == 1])
    mirroring = adjacency(n_charts, edges[signs == -1])
    _, labels = csgraph.connected_components(block_array([[keeping, mirroring], [mirroring, keeping]]))
    return bool((labels[:n_charts] == labels[n_charts:]).any())


def _is_small(n_charts: int, edges: Integers, charts: Integers) -> bool:
    """Whether one of `charts` is within two edges of them all."""
    neighbours = adjacency(n_charts, edges)[charts][:, charts]
    is_within_two = (neighbours @ neighbours + neighbours) > 0
    return bool(is_within_two.sum(1).max() == len(charts))

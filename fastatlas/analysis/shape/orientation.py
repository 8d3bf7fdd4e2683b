"""Whether the charts can all be given the same handedness."""

import numpy as np
import torch
from scipy.sparse import block_array, csgraph

from fastatlas.analysis.rows import inspecting
from fastatlas.analysis.shape import pairing
from fastatlas.geometry import row_blocks
from fastatlas.layer import AtlasAutoencoder
from fastatlas.topology.persistence import Floats, Integers
from fastatlas.topology.reading import Topology

MAX_PATHS = 200_000_000  # of two edges: the work of one look at every triangle
_LEAST_STRETCH = 0.6  # of a transition map, in any direction: planes that meet at under 53 degrees
_LEAST_HEARD = 0.8  # the share of the charts that must have such a map to a neighbour
_LEAST_AGREEMENT = 0.97  # the share of those maps that the answer must explain
# To rule a twist out, this share of the charts must have one to their nearest: more if no loop or void shows.
_LEAST_SMOOTH, _LEAST_SMOOTH_DISC = 0.6, 0.9


def orientable(layer: AtlasAutoencoder, topology: Topology) -> bool | None:
    """Whether the shape is orientable, like a cylinder or a torus and unlike a Moebius strip or Klein bottle.

    The map from one chart's coordinates to a neighbour's either keeps or mirrors handedness. The shape is
    orientable when every loop has an even number of mirrors, in every piece.

    Args:
        layer: a fitted layer.
        topology: what was read from that layer, such as `FitResult.topology`.

    Returns:
        True, False, or None if the evidence is weak. It is weak when the charts' planes don't line up, as on
        noisy data or with a wrong `chart_dim`, or when the charts are too few to show a twist.

    Example:
        >>> angle = torch.linspace(0, 2 * torch.pi, 300)
        >>> circle = torch.stack([angle.cos(), angle.sin()], dim=1)
        >>> result = fastatlas.fit(circle, chart_dim=1, steps=0, progress=False)
        >>> fastatlas.orientable(result.layer, result.topology)
        True
    """
    pairing.check_pair(layer, topology)
    n_charts, edges = layer.n_charts, topology.nerve.edges
    paths = int(np.square(np.bincount(edges.ravel())).sum())
    if paths > MAX_PATHS:
        raise ValueError(
            f"orientable is limited to nerves whose squared degrees sum to {MAX_PATHS:,}, and this one's sum "
            f"to {paths:,}: read the topology in a higher window"
        )
    observed = _transition_signs(layer, edges)
    if len(np.unique(edges[observed != 0])) < _LEAST_HEARD * len(topology.charts):
        return None
    signs = _completed(n_charts, edges, _consistent(n_charts, edges, observed))
    if not signs.all() or _conflicts(n_charts, edges, signs).any():
        return None
    if (signs == observed).sum() < _LEAST_AGREEMENT * np.count_nonzero(observed):
        return None
    # Each chart twice, once with either handedness. No path may lead from a chart to its own mirror image.
    keeps, mirrors = (pairing.graph(n_charts, edges[signs == sign]) for sign in (1, -1))
    sheets = csgraph.connected_components(block_array([[keeps, mirrors], [mirrors, keeps]]))[1]
    if (sheets[:n_charts] != sheets[n_charts:]).all():
        return None if _may_hide_a_twist(layer, topology, observed) else True
    return None if layer.chart_dim == 1 else False  # a curve can't be mirrored, so that is a corner or a fork


def _may_hide_a_twist(layer: AtlasAutoencoder, topology: Topology, observed: Floats) -> bool:
    """Under a few large charts, a Klein bottle looks like a disc. A real disc is wide and smooth."""
    if layer.chart_dim in (1, layer.dim):
        return False
    edges, charts = topology.nerve.edges, topology.charts
    joined, is_disc = pairing.graph(layer.n_charts, edges), not any(topology.betti[1:])
    if is_disc and ((joined @ joined + joined) > 0).sum(1).max() == len(charts):  # a nerve of radius 2
        return True
    nearest = pairing.nearest_others(pairing.chart_places(layer), charts, charts)
    heard = pairing.graph(layer.n_charts, edges[observed != 0])[charts, nearest]
    return bool(heard.mean() < (_LEAST_SMOOTH_DISC if is_disc else _LEAST_SMOOTH))


def _transition_signs(layer: AtlasAutoencoder, edges: Integers) -> Floats:
    """[E]: the sign of the transition's determinant, or 0 unless it is clear and the same both ways."""
    signs = []
    with inspecting(layer):
        for block in row_blocks(torch.as_tensor(edges), layer.dim * layer.chart_dim):
            encoders, decoders = layer.enc_weight[block].float(), layer._tangents(block)
            maps = (encoders.flip(1) @ decoders).cpu()  # [n, 2, d, d]: there and back
            clear = torch.linalg.svdvals(maps).amin((1, 2)) > _LEAST_STRETCH
            there, back = torch.linalg.slogdet(maps).sign.T
            signs.append(there * (clear & (there == back)))
    return torch.cat(signs).double().numpy()


def _votes(n_charts: int, edges: Integers, signs: Floats) -> Floats:
    """[E]: over an edge's triangles, the sum of the products of the other two sides' signs."""
    matrix = pairing.symmetric(n_charts, edges, signs)
    return np.asarray((matrix @ matrix)[edges[:, 0], edges[:, 1]])


def _conflicts(n_charts: int, edges: Integers, signs: Floats) -> Floats:
    """[E]: the share of an edge's triangles with an odd number of mirrors, which no surface has."""
    triangles = _votes(n_charts, edges, np.abs(signs)) * np.abs(signs)
    return np.asarray((triangles - signs * _votes(n_charts, edges, signs)) / (2 * triangles.clip(1)))


def _consistent(n_charts: int, edges: Integers, signs: Floats) -> Floats:
    """`signs`, less those that contradict their triangles, the worst first."""
    while (conflicts := _conflicts(n_charts, edges, signs)).any():
        signs = np.where(conflicts > 0.75 * conflicts.max(), 0, signs)
    return signs


def _completed(n_charts: int, edges: Integers, signs: Floats) -> Floats:
    """`signs`, with every 0 that triangles decide filled in. A loop whose mirrors are unknown keeps a 0."""
    signs = signs.copy()
    while (unknown := signs == 0).any():
        votes = np.sign(_votes(n_charts, edges, signs)) * unknown
        if votes.any():
            signs += votes
            continue
        # Groups of charts that nothing joins yet have each their own handedness, so one edge is free.
        groups = csgraph.connected_components(pairing.graph(n_charts, edges[~unknown]))[1]
        free = groups[edges[:, 0]] != groups[edges[:, 1]]
        if not free.any():
            break
        signs[free.argmax()] = 1
    return signs

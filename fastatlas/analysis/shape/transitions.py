"""Whether the map from one chart's coordinates to a neighbour's keeps handedness, or mirrors it.

That map is called a *transition*. Each edge of the nerve gets a sign: 1 if its transition keeps handedness,
-1 if it mirrors it, and 0 if that is not known. On a manifold, the three signs of a triangle multiply to 1.
That rule exposes wrong signs, and decides unknown ones.
"""

import numpy as np
import torch

from fastatlas.analysis.rows import inspecting
from fastatlas.analysis.shape.chart_graph import adjacency, components
from fastatlas.geometry import row_blocks
from fastatlas.layer import AtlasAutoencoder
from fastatlas.topology.persistence import Floats, Integers

# A transition has a sign only if it shrinks no direction below this factor, so the charts' planes meet at
# under 53 degrees. Less would give more edges a sign, and more of the signs would be wrong.
_LEAST_STRETCH = 0.6
# Each round drops the signs with more than this share of the worst conflict. Less would take fewer rounds,
# and drop more right signs.
_DROPPED_CONFLICT = 0.75
# The share of the charts that may be overruled. Conflicts among more may be a twist that was not measured.
_MOST_STRAY = 0.03


def measured_signs(layer: AtlasAutoencoder, edges: Integers) -> Floats:
    """[E]: the sign of each transition's determinant, or 0 unless it is clear and the same both ways."""
    signs = []
    with inspecting(layer):
        for block in row_blocks(torch.as_tensor(edges), layer.dim * layer.chart_dim):
            encoders = layer.enc_weight[block].float()  # [n, 2, d, D], for the two ends of each edge
            decoders = layer._tangents(block)  # [n, 2, D, d]
            transitions = (encoders.flip(1) @ decoders).cpu()  # [n, 2, d, d]: forwards and backwards
            is_clear = torch.linalg.svdvals(transitions).amin((1, 2)) > _LEAST_STRETCH
            forwards, backwards = torch.linalg.slogdet(transitions).sign.T
            signs.append(forwards * (is_clear & (forwards == backwards)))
    return torch.cat(signs).double().numpy()


def repaired_signs(n_charts: int, edges: Integers, signs: Floats) -> Floats | None:
    """A sign for every edge, such that every triangle obeys the rule. None if `signs` do not decide them."""
    signs = _without_conflicts(n_charts, edges, signs)
    signs = _filled_in(n_charts, edges, signs)
    signs = _with_stray_charts_overruled(n_charts, edges, signs)
    if not signs.all() or _conflicts(n_charts, edges, signs).any():
        return None
    return signs


def _votes(n_charts: int, edges: Integers, signs: Floats) -> Floats:
    """[E]: each of an edge's triangles votes for the product of its other two signs. This is their sum."""
    matrix = adjacency(n_charts, edges, signs)
    return np.asarray((matrix @ matrix)[edges[:, 0], edges[:, 1]])


def _conflicts(n_charts: int, edges: Integers, signs: Floats) -> Floats:
    """[E]: the share of an edge's triangles that break the rule, among those with three known signs."""
    is_known = np.abs(signs)
    n_triangles = is_known * _votes(n_charts, edges, is_known)
    n_obeying_less_breaking = signs * _votes(n_charts, edges, signs)
    n_breaking = (n_triangles - n_obeying_less_breaking) / 2
    return np.asarray(n_breaking / n_triangles.clip(1))


def _without_conflicts(n_charts: int, edges: Integers, signs: Floats) -> Floats:
    """Set the signs that break the rule to 0, the worst first."""
    while (conflicts := _conflicts(n_charts, edges, signs)).any():
        signs = np.where(conflicts > _DROPPED_CONFLICT * conflicts.max(), 0, signs)
    return signs


def _with_stray_charts_overruled(n_charts: int, edges: Integers, signs: Floats) -> Floats:
    """If a few charts cause all the conflicts, let their neighbours decide their signs.

    A chart whose plane stands across the shape has right signs on one side, and wrong ones on the other. No
    triangle between the sides is measured, so they conflict only once the unknown signs are filled in.
    """
    trusted = signs
    for _ in range(int(_MOST_STRAY * n_charts) + 1):
        conflicts = _conflicts(n_charts, edges, trusted)
        if not conflicts.any():
            return _filled_in(n_charts, edges, trusted)
        stray = adjacency(n_charts, edges, conflicts).sum(1).argmax()
        trusted = np.where((edges == stray).any(1), 0, trusted)
    return signs


def _filled_in(n_charts: int, edges: Integers, signs: Floats) -> Floats:
    """Give every unknown edge the sign that its triangles vote for. A 0 remains where nothing decides."""
    signs = signs.copy()
    while (is_unknown := signs == 0).any():
        votes = np.sign(_votes(n_charts, edges, signs)) * is_unknown
        if votes.any():
            signs += votes
            continue
        # An edge between groups of charts that no known edge joins closes no loop, so either sign will do.
        groups = components(n_charts, edges[~is_unknown])
        is_free = groups[edges[:, 0]] != groups[edges[:, 1]]
        if not is_free.any():
            break
        signs[is_free.argmax()] = 1
    return signs

"""Where each chart lies on the map: a force-directed drawing of the nerve, after Fruchterman and Reingold."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csgraph, csr_array
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from fastatlas.analysis.description.entries import Entry
from fastatlas.topology.persistence import Floats

_N_STEPS = 200  # more untangle the drawing a little further
# Each chart is pushed by at most this many others in a step, drawn at random. More are smoother, and slower.
_N_PUSHING = 128
_N_PIVOTS = 32  # charts from which distances are measured for the first guess
_N_SPACING_STEPS = 30
_SPACING = 0.85  # of an even grid's. More leave more room for labels, and blur the clusters
_GRAVITY = 1.0  # holds separate pieces together. More also rounds the drawing, whatever its shape


def map_positions(charts: Sequence[Entry]) -> Floats:
    """A place [m, 2] in the unit square for each of the `charts`. Those that overlap lie near each other."""
    if len(charts) == 1:
        return np.full((1, 2), 0.5)
    rng = np.random.default_rng(0)
    springs = _springs(charts)
    points = _first_guess(springs, rng)
    for longest_move in np.geomspace(0.2, 0.002, _N_STEPS):
        forces = _pull(points, springs) + _push(points, rng) - _GRAVITY * points
        lengths = np.linalg.norm(forces, axis=1, keepdims=True)
        points += forces * longest_move / np.maximum(lengths, 1.0)
    for _ in range(_N_SPACING_STEPS):
        points = _spaced(_in_unit_square(points))
    return _in_unit_square(points)


def _springs(charts: Sequence[Entry]) -> csr_array:
    """A symmetric matrix [m, m] of strengths.

    A strength falls with the neighbour's rank. The overlaps themselves span too many orders of magnitude.
    """
    place_of = {chart.index: place for place, chart in enumerate(charts)}
    springs = [
        (place, place_of[other], 1 / rank**2)
        for place, chart in enumerate(charts)
        for rank, (other, _) in enumerate(chart.neighbours, start=1)
        if other in place_of
    ]
    first, second, strengths = np.reshape(springs, (-1, 3)).T
    ends = first.astype(np.int32), second.astype(np.int32)
    matrix = csr_array((strengths, ends), shape=(len(charts), len(charts)))
    return csr_array(matrix + matrix.T)


def _first_guess(springs: csr_array, rng: np.random.Generator) -> Floats:
    """The two principal components of the charts' distances, along the nerve, to a few of them."""
    pivots = rng.permutation(springs.shape[0])[:_N_PIVOTS]
    distances = csgraph.dijkstra(springs, indices=pivots, unweighted=True).T
    apart = np.isinf(distances)
    distances[apart] = distances[~apart].max() + 1
    components = np.linalg.svd(distances - distances.mean(0), full_matrices=False).U[:, :2]
    points = components * np.sqrt(len(components)) / 2
    return np.asarray(points + rng.normal(scale=0.02, size=points.shape))  # so that no two coincide


def _pull(points: Floats, springs: csr_array) -> Floats:
    """Towards each chart's neighbours."""
    # With more charts, neighbours lie closer, so their springs must be stiffer to matter.
    stiffness = np.sqrt(len(points)) / 8
    return np.asarray(stiffness * (springs @ points - springs.sum(axis=1)[:, None] * points))


def _push(points: Floats, rng: np.random.Generator) -> Floats:
    """Away from the other charts, by one over the distance."""
    others = points[rng.permutation(len(points))[:_N_PUSHING]]
    weights = 1 / (cdist(points, others, "sqeuclidean") + 1e-4)
    return np.asarray((weights.sum(1, keepdims=True) * points - weights @ others) / len(others))


def _spaced(points: Floats) -> Floats:
    """Moves each chart away from those of its nearest that are too close."""
    spacing = _SPACING / np.sqrt(len(points))
    nearest = KDTree(points).query(points, k=min(7, len(points)))[1]
    offsets = points[:, None] - points[nearest]  # [m, k, 2]
    distances = np.linalg.norm(offsets, axis=2, keepdims=True)
    shortfalls = np.maximum(spacing - distances, 0)
    return np.asarray(points + (offsets / (distances + 1e-9) * shortfalls).sum(1) / 3)


def _in_unit_square(points: Floats) -> Floats:
    return np.asarray((points - points.min(0)) / np.ptp(points, axis=0))

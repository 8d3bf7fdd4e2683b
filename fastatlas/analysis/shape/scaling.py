"""Multidimensional scaling of a graph: positions in the plane whose distances match the paths' lengths.

The mismatch is measured by the *stress*: a weighted sum, over pairs of vertices, of the squared difference
between their distance in the plane and their distance along the graph.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.sparse import csgraph, csr_array

from fastatlas.analysis.shape.chart_graph import adjacency, incidence
from fastatlas.topology.persistence import Floats, Integers

# Paths are measured only from this many vertices, so the cost is linear in the size of the graph.
# More landmarks would keep finer detail on a large graph.
_N_LANDMARKS = 100
# The vertices start in this many dimensions, where loops have room to open out. Pressed straight into the
# plane, one lobe of a figure of eight starts as a line, and often ends up twisted.
_START_DIM = 4
# The rising penalties that then press the vertices into the plane. More stages would do so more gently.
_FLATTENING_PENALTIES = (0.01, 0.1)
_MAX_ITERATIONS = 60  # in each stage; more would lower the stress a little further
_SHORTEST = 1e-6  # of the longest edge: vertices that coincide count as this far apart


class _Pairs(NamedTuple):
    """The P pairs of vertices that the stress sums over."""

    differences: csr_array  # [P, n]: takes the vertices' positions to each pair's difference
    distances: Floats  # [P]: along the graph
    weights: Floats  # [P], with a sum of 1


def place_in_plane(n_vertices: int, edges: Integers, lengths: Floats) -> Floats:
    """Positions [n, 2] for a connected graph with `edges` [E, 2] of `lengths` [E]."""
    if not lengths.any():
        return np.zeros((n_vertices, 2))
    lengths = np.maximum(lengths, _SHORTEST * lengths.max())
    landmarks = np.random.default_rng(0).permutation(n_vertices)[:_N_LANDMARKS]
    paths = csgraph.dijkstra(adjacency(n_vertices, edges, lengths), indices=landmarks)  # [landmarks, n]

    unit = paths.mean()  # so that the optimiser's tolerances suit any graph
    pairs = _choose_pairs(landmarks, paths / unit, edges, lengths / unit)
    positions = _classical_scaling(landmarks, paths / unit)
    for penalty in _FLATTENING_PENALTIES:
        positions = _on_principal_axes(_minimize_stress(positions, pairs, penalty))
    positions = _on_principal_axes(_minimize_stress(positions[:, :2], pairs, penalty=0))
    return np.asarray(unit * positions)


def _choose_pairs(landmarks: Integers, paths: Floats, edges: Integers, lengths: Floats) -> _Pairs:
    """Each landmark with every other vertex, and the two ends of each edge."""
    landmark, vertex = np.nonzero(paths)
    ends = np.concatenate([np.column_stack([landmarks[landmark], vertex]), edges])
    distances = np.concatenate([paths[landmark, vertex], lengths])
    # Near pairs matter most on a map. The added term keeps a few very near ones from deciding all.
    weights = 1 / (distances + np.median(lengths))
    return _Pairs(incidence(paths.shape[1], ends), distances, weights / weights.sum())


def _classical_scaling(landmarks: Integers, paths: Floats) -> Floats:
    """[n, `_START_DIM`]: classical scaling of the landmarks, with the other vertices placed among them."""
    squares = np.square(paths)
    squares = squares - squares[:, landmarks].mean(1, keepdims=True)
    inner_products = -(squares - squares.mean(0)) / 2  # [landmarks, n], about the landmarks' mean
    variances, axes = np.linalg.eigh(inner_products[:, landmarks])

    positions = np.zeros((paths.shape[1], _START_DIM))
    for column, axis in enumerate(np.argsort(-variances)[:_START_DIM]):
        if variances[axis] > _SHORTEST * variances.max():
            positions[:, column] = axes[:, axis] @ inner_products / np.sqrt(variances[axis])
    return positions


def _minimize_stress(start: Floats, pairs: _Pairs, penalty: float) -> Floats:
    """Lower the stress from `start` [n, k]. `penalty` weighs the mean squared distance from the plane."""
    n_vertices = len(start)

    def loss_and_gradient(flat_positions: Floats) -> tuple[float, Floats]:
        positions = flat_positions.reshape(start.shape)
        steps = pairs.differences @ positions
        distances = np.sqrt(np.einsum("pk,pk->p", steps, steps) + _SHORTEST**2)
        errors = distances - pairs.distances
        loss = pairs.weights @ np.square(errors)
        gradient = pairs.differences.T @ (steps * (2 * pairs.weights * errors / distances)[:, None])

        heights = positions[:, 2:]
        loss += penalty * np.square(heights).sum() / n_vertices
        gradient[:, 2:] += 2 * penalty * heights / n_vertices
        return float(n_vertices * loss), n_vertices * gradient.ravel()

    found = optimize.minimize(
        loss_and_gradient,
        start.ravel(),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": _MAX_ITERATIONS, "ftol": 1e-6},
    )
    return np.asarray(found.x).reshape(start.shape)


def _on_principal_axes(positions: Floats) -> Floats:
    """`positions` [n, k], centred and turned so that their variance falls from each axis to the next."""
    centred = positions - positions.mean(0)
    _, axes = np.linalg.eigh(centred.T @ centred)
    turned = centred @ axes[:, ::-1]
    # An eigenvector's sign depends on the library that found it. The first vertex decides it here.
    return np.asarray(turned * np.where(turned[0] > 0, -1, 1))

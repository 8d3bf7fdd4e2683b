"""Overlap matrices of graphs whose filled triangles make a known space."""

from itertools import combinations

import numpy as np

OVERLAP, TAU = 0.01, 0.001


def overlaps(n_charts, edges):
    W = np.eye(n_charts) * 2 * OVERLAP
    for i, j in edges:
        W[i, j] = W[j, i] = OVERLAP
    return W


def ring(n_charts, reach=1):
    return overlaps(n_charts, [(i, (i + s) % n_charts) for i in range(n_charts) for s in range(1, reach + 1)])


def glued_grid(rows, columns, twist=False):
    """A torus or, with a twist, a Klein bottle."""

    def vertex(r, c):
        return r % rows * columns + (-c if twist and r >= rows else c) % columns

    steps = ((0, 1), (1, 0), (1, 1))
    edges = [
        (vertex(r, c), vertex(r + a, c + b)) for r in range(rows) for c in range(columns) for a, b in steps
    ]
    return overlaps(rows * columns, edges)


def wrapped_disc(turns):
    """A disc whose rim runs `turns` times round a circle: H1 = Z/turns. Two turns make a projective plane."""
    rim, inner = 4, 4 * turns
    edges = []
    for s in range(inner):
        here, following = rim + s, rim + (s + 1) % inner
        edges += [(s % rim, (s + 1) % rim), (here, s % rim), (here, (s + 1) % rim)]
        edges += [(here, following), (here, rim + inner)]
    return overlaps(rim + inner + 1, edges)


def octahedron():
    return overlaps(6, [(i, j) for i, j in combinations(range(6), 2) if i + j != 5])


def random_graph(n_charts, density, seed):
    upper = np.triu(np.random.default_rng(seed).random((n_charts, n_charts)) < density, 1)
    return (upper | upper.T) * OVERLAP

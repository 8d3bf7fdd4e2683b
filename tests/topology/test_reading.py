import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import erfc, erfcinv

from fastatlas import Nerve, read_topology


def graph(n, edges, weight=0.1):
    W = np.eye(n)
    for i, j in edges:
        W[i, j] = W[j, i] = weight
    return W / n


def ring(n, weight=0.1):
    return graph(n, [(i, (i + 1) % n) for i in range(n)], weight)


def torus(side):
    steps = ((0, 1), (1, 0), (1, 1))
    cells = itertools.product(range(side), range(side), steps)
    return graph(side**2, [(i * side + j, (i + a) % side * side + (j + b) % side) for i, j, (a, b) in cells])


def projective_plane():
    """The barycentric subdivision, which is a flag complex, of the six-vertex triangulation."""
    triangles = ["012", "023", "034", "045", "015", "124", "235", "134", "245", "135"]
    faces = sorted({face for t in triangles for k in (1, 2, 3) for face in itertools.combinations(t, k)})
    pairs = itertools.permutations(range(len(faces)), 2)
    return graph(len(faces), [(i, j) for i, j in pairs if set(faces[i]) < set(faces[j])])


def random_overlaps(n, seed, decades=7):
    upper = np.triu(10 ** np.random.default_rng(seed).uniform(-decades, -0.2, (n, n)), 1)
    return upper + upper.T + np.eye(n)


def betti_by_ranks(adjacent):
    n = len(adjacent)
    cliques = [
        [
            c
            for c in itertools.combinations(range(n), k)
            if all(adjacent[p] for p in itertools.combinations(c, 2))
        ]
        for k in (1, 2, 3, 4)
    ]
    ranks = [0]
    for faces, simplices in itertools.pairwise(cliques):
        boundary = np.zeros((len(simplices), len(faces)))
        for row, simplex in zip(boundary, simplices, strict=True):
            for k in range(len(simplex)):
                row[faces.index(simplex[:k] + simplex[k + 1 :])] = (-1) ** k
        ranks.append(np.linalg.matrix_rank(boundary) if boundary.size else 0)
    return tuple(len(cliques[k]) - ranks[k] - ranks[k + 1] for k in range(3))


@pytest.mark.parametrize(
    ("W", "betti"),
    [
        (np.ones((1, 1)), (1, 0, 0)),
        (np.eye(2), (2, 0, 0)),
        (np.ones((2, 2)), (1, 0, 0)),
        (np.zeros((3, 3)), (0, 0, 0)),
        (ring(5), (1, 1, 0)),
        (graph(4, itertools.combinations(range(4), 2)), (1, 0, 0)),
        (graph(6, [(i, j) for i, j in itertools.combinations(range(6), 2) if j - i != 3]), (1, 0, 1)),
        (torus(6), (1, 2, 1)),
        (projective_plane(), (1, 0, 0)),
    ],
    ids=["one", "apart", "duplicates", "empty", "ring", "tetrahedron", "octahedron", "torus", "projective"],
)
def test_known_complexes(W, betti):
    topology = read_topology(torch.from_numpy(W))
    assert topology.betti == betti
    assert topology.nerve.betti() == betti[:2]
    assert topology.reliable is None
    assert len(topology.barcode) == 3
    assert topology.curve.betti.shape == (len(topology.curve.tau), 3)


@given(st.integers(1, 11), st.integers(0, 10**6), st.floats(-7, -0.5))
def test_every_view_agrees_with_ranks_over_the_reals(n, seed, exponent):
    W, tau = random_overlaps(n, seed), 10**exponent
    topology = read_topology(W, window=(tau, tau))
    assert topology.betti == betti_by_ranks(tau < W)
    assert topology.nerve.betti() == topology.betti[:2]
    assert (
        tuple(((bars[:, 0] > tau) & (tau >= bars[:, 1])).sum() for bars in topology.barcode) == topology.betti
    )
    assert tuple(topology.curve.betti[80]) == betti_by_ranks(topology.curve.tau[80] < W)


@given(st.integers(0, 10**6))
def test_the_order_of_charts_and_the_scale_of_w_do_not_matter(seed):
    W, order = random_overlaps(20, seed, decades=14), np.random.default_rng(seed).permutation(20)
    first, second = read_topology(W), read_topology(W[np.ix_(order, order)] / 64)
    assert first.betti == second.betti
    assert np.array_equal(first.curve.betti, second.curve.betti)
    assert Nerve(W, first.relative_tau).betti() == first.betti[:2]


def test_the_window_moves_and_a_tie_is_no_edge():
    W = ring(8, weight=0.25)
    assert read_topology(W, window=(0.25, 0.25)).betti == (8, 0, 0)
    assert read_topology(W, window=(0.1, 0.2)).betti == (1, 1, 0)
    assert read_topology(W).barcode[1].tolist() == [[0.25, 0]]


@pytest.mark.parametrize(("field", "betti"), [(2, (1, 1, 1)), (3, (1, 0, 0)), (np.int64(251), (1, 0, 0))])
def test_the_field_decides_torsion(field, betti):
    assert read_topology(projective_plane(), field=field).betti == betti


@pytest.mark.parametrize("field", [0, 1, 4, -3, 46349, 2.0, "2", True])
def test_a_bad_field(field):
    with pytest.raises((TypeError, ValueError), match="field must be"):
        read_topology(ring(5), field=field)


def soft_ring(n, neighbours, gap=1.0):
    """Cells on a circle that overlap by erfc of their distance. One step is `gap` times the others."""
    angles = 2 * np.pi * np.arange(n) / (n - 1 + gap)
    points = np.c_[np.cos(angles), np.sin(angles)]
    distances = cdist(points, points)
    return erfc(erfcinv(neighbours) * distances / distances[0, 1])


@given(st.integers(10, 40), st.floats(0.1, 0.45))
def test_a_soft_gate_needs_no_window(n, neighbours):
    topology = read_topology(soft_ring(n, neighbours))
    assert (topology.betti, topology.agreement) == ((1, 1, 0), 1)
    assert topology.margin > 1.5
    assert read_topology(soft_ring(n, neighbours), window=topology.window).betti == (1, 1, 0)


def test_a_fixed_window_misses_what_a_soft_gate_shows():
    topology = read_topology(soft_ring(12, 0.45), window=(1e-6, 1e-3))
    assert (topology.betti, topology.margin) == ((1, 0, 0), None)


@pytest.mark.parametrize(("gap", "betti"), [(1.2, (1, 1, 0)), (2.5, (1, 0, 0))])
def test_a_gap_counts_once_it_outlasts_chance(gap, betti):
    assert read_topology(soft_ring(30, 0.3, gap)).betti == betti


def test_where_one_chart_overlaps_all_no_loop_could_have_shown():
    topology = read_topology(np.full((20, 20), 0.9) + 0.1 * np.eye(20))
    assert (topology.betti, topology.margin) == ((1, 0, 0), 0)


def test_dead_charts_are_dropped_and_the_rest_keep_their_numbers():
    live = [1, 2, 4, 6, 7]
    W = np.full((8, 8), 1e-6)
    W[np.ix_(live, live)] = ring(5)
    topology = read_topology(W)
    assert topology.betti == (1, 1, 0)
    assert topology.charts.tolist() == sorted(topology.nerve.loops()[0]) == live
    assert "3 of 8 charts" in topology.warnings[0]


@pytest.mark.slow
def test_thousands_of_charts_on_a_sparse_nerve():
    assert read_topology(torus(64)).betti == (1, 2, 1)


def test_an_untrained_gate_is_read_as_one_blob():
    topology = read_topology(random_overlaps(1024, 0, decades=1))
    assert topology.betti == (1, 0, 0)
    assert any("overlaps all the others" in warning for warning in topology.warnings)


def test_a_dense_nerve_with_no_shortcut_is_refused():
    with pytest.raises(ValueError, match="too dense"):
        read_topology(random_overlaps(1024, 0))


@pytest.mark.parametrize("window", [(0, 0.1), (0.2, 0.1), (0.1, 1), (0.1,), (float("nan"), 0.1), 0.1])
def test_a_bad_window(window):
    with pytest.raises(ValueError, match="window must be"):
        read_topology(ring(5), window=window)


@pytest.mark.parametrize("entry", [float("nan"), -1.0, 0.5])
def test_a_bad_matrix(entry):
    W = ring(5)
    W[0, 1] = entry
    with pytest.raises(ValueError, match=r"W\[0, 1\]"):
        read_topology(W)

"""`layout` and `pieces`."""

import dataclasses
import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial import procrustes
from scipy.spatial.distance import pdist
from sklearn.datasets import make_swiss_roll
from sklearn.manifold import trustworthiness

from examples.angle_errors import angle_errors
from fastatlas import fit, layout, orientable, pieces, read_topology
from fastatlas.analysis.shape.packing import pack
from tests.analysis.helpers import atlas, ring, shape_atlas

TURNS = np.random.default_rng(0).uniform(0, 2 * np.pi, 1000)
CIRCLE = ring(TURNS)


def flat_roll(rows, t):
    """A swiss roll's true map: the length along its spiral, and the height."""
    return np.column_stack([(t * np.hypot(1, t) + np.arcsinh(t)) / 2, rows[:, 1]])


def test_a_fitted_swiss_roll_is_unrolled_with_its_new_rows():
    rows, t = make_swiss_roll(4000, noise=0.1, random_state=0)
    result = fit(rows[:3000], chart_dim=2, steps=0, progress=False)
    positions = layout(result.layer, result.topology, rows[3000:]).numpy()
    assert trustworthiness(rows[3000:], positions) > 0.99
    truth = flat_roll(rows, t)[3000:]
    assert procrustes(truth, positions)[2] < 0.01
    np.testing.assert_allclose(np.ptp(positions, axis=0), np.ptp(truth, axis=0), rtol=0.15)


@pytest.mark.parametrize("options", [{}, {"top_k": 4}, {"gate": "linear"}, {"hidden_dim": 2}], ids=str)
def test_a_rolled_strip_that_is_one_chart_wide_keeps_its_width(options):
    rows, _ = make_swiss_roll(1500, random_state=0)
    rows[:, 1] /= 10
    layer, topology = atlas(rows, 30, 2, **options)
    across = layout(layer, topology, rows)[:, 1]
    assert abs(np.corrcoef(across, rows[:, 1])[0, 1]) > 0.9


def test_a_trefoil_becomes_a_circle_that_is_run_once():
    rows = np.column_stack(
        [np.sin(TURNS) + 2 * np.sin(2 * TURNS), np.cos(TURNS) - 2 * np.cos(2 * TURNS), -np.sin(3 * TURNS)]
    )
    x, y = layout(*atlas(rows, 60, 1), rows).numpy().T
    assert np.hypot(x, y).std() < 0.05 * np.hypot(x, y).mean()
    assert angle_errors(np.arctan2(y, x)[:, None], TURNS).max() < 10


@pytest.mark.parametrize("seed", range(3))
def test_both_lobes_of_a_figure_of_eight_open_out(seed):
    layer, topology, rows = shape_atlas("figure-eight", 40, seed=seed)
    assert trustworthiness(rows[:800], layout(layer, topology, rows[:800])) > 0.995


@given(st.integers(0, 100), st.integers(1, 30), st.integers(2, 20), st.sampled_from([1e-3, 1, 1e3]))
def test_a_flat_sheet_anywhere_keeps_its_distances(seed, n_charts, dim, size):
    rng = np.random.default_rng(seed)
    sheet = size * rng.uniform((0, 0), (2, 1), (1000, 2))
    rows = sheet @ np.linalg.qr(rng.normal(size=(dim, 2)))[0].T + size * rng.normal(size=dim)
    positions = layout(*atlas(rows, n_charts, 2, seed=seed), rows).numpy()
    assert procrustes(sheet, positions)[2] < 0.01
    assert positions.var(0).sum() == pytest.approx(sheet.var(0).sum(), rel=0.15)


def test_linked_rings_are_numbered_by_size_and_laid_apart_with_even_their_farthest_rows():
    large = np.pad(2 * CIRCLE, ((0, 0), (0, 1)))
    small = np.column_stack([CIRCLE[:, 0] + 2, np.zeros(1000), CIRCLE[:, 1]])
    layer, topology = atlas(np.vstack([small, large]), 50, 1)
    found = pieces(layer, topology, np.stack([large, small]))
    assert found.dtype == torch.int64 and found.tolist() == [[0] * 1000, [1] * 1000]

    rows = np.vstack([large, small, np.random.default_rng(0).normal(0, 100, (500, 3))])
    across, piece = layout(layer, topology, rows)[:, 0], pieces(layer, topology, rows)
    assert across[piece == 0].max() < across[piece == 1].min()


def test_far_circles_of_different_sizes_keep_their_shapes():
    rows = np.stack([CIRCLE, 1000 * CIRCLE + 5000])
    result = fit(rows, 1, steps=0, progress=False)
    first, second = pieces(result.layer, result.topology, rows)
    assert (first == first[0]).all() and (second == 1 - first[0]).all()
    for positions in layout(result.layer, result.topology, rows).numpy():
        assert procrustes(CIRCLE, positions)[2] < 0.01


@pytest.mark.parametrize("n_charts", [4, 6, 10])
def test_round_clusters_under_few_charts_are_not_squeezed_into_squares(n_charts):
    clusters = np.random.default_rng(0).normal(size=(2, 600, 2)) + np.array([0, 30])[:, None, None]
    layer, topology = atlas(clusters.reshape(-1, 2), n_charts, 2)
    for cluster, positions in zip(clusters, layout(layer, topology, clusters).numpy(), strict=True):
        assert pdist(positions).max() == pytest.approx(pdist(cluster).max(), rel=0.1)


def test_repeated_rows_get_a_place_each():
    points = np.eye(3)
    layer, _ = atlas(points.repeat(50, 0), 3, 1)
    topology = read_topology(np.eye(3))  # three charts that do not overlap
    assert sorted(pieces(layer, topology, points).tolist()) == [0, 1, 2]
    assert torch.pdist(layout(layer, topology, points)).min() > 0


def test_a_dead_chart_is_no_piece():
    layer, topology = atlas(CIRCLE, 40, 1, softness=2.0, top_k=6)
    W = layer.overlap.compute()
    W[3], W[:, 3] = 0, 0
    topology = read_topology(W, window=topology.window)
    assert 3 not in topology.charts and not pieces(layer, topology, CIRCLE).any()
    assert procrustes(CIRCLE, layout(layer, topology, CIRCLE).numpy())[2] < 0.01


@given(st.lists(st.tuples(st.floats(0.01, 100), st.floats(0.01, 100)), min_size=1, max_size=12))
def test_packed_rectangles_never_overlap(sizes):
    sizes = np.array(sizes)
    centres = pack(sizes)
    for i, j in itertools.combinations(range(len(sizes)), 2):
        assert (abs(centres[i] - centres[j]) >= (sizes[i] + sizes[j]) / 2 - 1e-9).any()


@pytest.mark.parametrize("call", [layout, pieces])
def test_a_rows_result_depends_on_no_other_row_and_changes_nothing(call):
    rows = np.vstack([CIRCLE, CIRCLE + 5])
    layer, topology = atlas(rows, 30, 1)
    expected, tracked = call(layer, topology, rows), layer.overlap.compute()
    for chosen in (7, slice(0), slice(990, 1020), slice(0, None, 13)):
        torch.testing.assert_close(call(layer, topology, rows[chosen]), expected[chosen])

    x = torch.tensor(rows, requires_grad=True)
    with torch.autocast("cpu"):
        found = call(layer.train(), topology, x.view(4, 500, 2))
    assert torch.equal(found.flatten(0, 1), expected) and not found.requires_grad
    assert layer.training and torch.equal(layer.overlap.compute(), tracked)
    assert torch.equal(call(layer, topology, sparse.csr_array(rows)), expected)
    assert torch.equal(call(*pickle.loads(pickle.dumps((layer, topology))), rows), expected)


def test_an_unpickled_surface_can_be_read():
    layer, topology, _ = pickle.loads(pickle.dumps(shape_atlas("cylinder", 150)))
    assert orientable(layer, topology) is True


@pytest.mark.parametrize("call", [layout, pieces])
def test_requests_that_cannot_be_met(call):
    layer, topology = atlas(CIRCLE, 24, 1)
    with pytest.raises(ValueError, match="read from this layer"):
        call(layer, atlas(CIRCLE, 24, 1, seed=1)[1], CIRCLE)
    with pytest.raises(TypeError, match="got Nerve"):
        call(layer, topology.nerve, CIRCLE)
    with pytest.raises(ValueError, match=r"x must have shape \[..., 2\], got \[1000, 1\]"):
        call(layer, topology, CIRCLE[:, :1])
    many = np.tile(CIRCLE, (50, 1))  # more than one block
    many[49_000, 1] = np.nan
    with pytest.raises(ValueError, match="row 49000"):
        call(layer, topology, many)
    with pytest.warns(UserWarning, match="not reliable"):
        call(layer, dataclasses.replace(topology, reliable=False), CIRCLE)

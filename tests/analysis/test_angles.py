import dataclasses
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from benchmarks.topology.shapes import SHAPES, cloud
from examples.angle_errors import angle_errors
from fastatlas import AtlasAutoencoder, Nerve, circular_coordinates, fit, orientable, read_topology
from fastatlas.analysis.shape import cocycles
from tests.analysis.helpers import atlas, ring, shape_atlas

TURNS = np.random.default_rng(0).uniform(0, 2 * np.pi, (6000, 2))
CIRCLE = ring(TURNS[:1500, 0])


@pytest.mark.parametrize("options", [{}, {"softness": 1.0}, {"top_k": 6}, {"gate": "linear"}], ids=str)
def test_a_flat_torus_gives_both_angles_of_new_rows(options):
    rows = np.hstack([ring(TURNS[:, 0]), ring(TURNS[:, 1])])
    layer, topology = atlas(rows[:4000], 80, 2, **options)
    angles = circular_coordinates(layer, topology, rows[4000:])
    assert angles.shape == (2000, 2) and angles.min() >= 0 and angles.max() < 2 * np.pi
    for truth in TURNS[4000:].T:
        assert np.quantile(angle_errors(angles, truth), 0.99) < 6


@given(st.integers(0, 100), st.integers(12, 40), st.integers(2, 30), st.sampled_from([1e-3, 1, 1e3]))
def test_a_circle_anywhere_gives_its_angle(seed, n_charts, dim, radius):
    rng = np.random.default_rng(seed)
    truth = rng.uniform(0, 2 * np.pi, 1000)
    rows = radius * (ring(truth) @ np.linalg.qr(rng.normal(size=(dim, 2)))[0].T + rng.normal(size=dim))
    layer, topology = atlas(rows, n_charts, 1, seed=seed)
    assert angle_errors(circular_coordinates(layer, topology, rows), truth).max() < 6


def test_a_very_soft_gate_on_noisy_rows():
    rng = np.random.default_rng(1)
    rows = np.pad(CIRCLE, ((0, 0), (0, 8))) + 0.15 * rng.normal(size=(1500, 10))
    layer, topology = atlas(rows, 30, 1, softness=1.5)
    best = np.median(angle_errors(np.arctan2(rows[:, 1:2], rows[:, :1]), TURNS[:1500, 0]))
    assert np.median(angle_errors(circular_coordinates(layer, topology, rows), TURNS[:1500, 0])) < 1.5 * best


@pytest.mark.parametrize(("dim", "noise"), [(2, 0.05), (10, 0.1)])
def test_charts_side_by_side_in_a_crowded_stretch_do_not_bend_the_angle(dim, noise):
    rng = np.random.default_rng(0)
    truth = rng.vonmises(0, 0.7, 4000)
    rows = np.pad(ring(truth), ((0, 0), (0, dim - 2))) + noise * rng.normal(size=(4000, dim))
    layer, topology = atlas(rows, 60, 1)
    best = np.median(angle_errors(np.arctan2(rows[:, 1:2], rows[:, :1]), truth))
    assert np.median(angle_errors(circular_coordinates(layer, topology, rows), truth)) < 1.15 * best


def test_a_tail_takes_no_share_of_the_angle():
    tail = np.column_stack([np.linspace(1, 3, 500), np.zeros(500)])
    layer, topology = atlas(np.vstack([CIRCLE, tail]), 50, 1)
    assert angle_errors(circular_coordinates(layer, topology, CIRCLE), TURNS[:1500, 0]).max() < 6


@pytest.mark.parametrize(("dim", "noise"), [(2, 0.01), (6, 0.08)])
@pytest.mark.parametrize("uniform", [False, True])
def test_rows_on_a_tail_have_no_angle(dim, noise, uniform):
    tail = np.column_stack([np.linspace(1, 4, 800), np.zeros(800)])
    rows = np.random.default_rng(0).normal(np.pad(np.vstack([CIRCLE, tail]), ((0, 0), (0, dim - 2))), noise)
    angles = circular_coordinates(*atlas(rows, 50, 1), rows, uniform=uniform)
    assert angles[:1500].isfinite().all()
    assert angles[rows[:, 0] > 1.7].isnan().all()


@given(st.integers(0, 100), st.integers(20, 60))
def test_each_lobe_of_a_figure_of_eight_has_its_own_angle(seed, n_charts):
    t = TURNS[:2000, 0]
    rows = np.column_stack([np.sin(t), np.sin(t) * np.cos(t)])
    has_angle = circular_coordinates(*atlas(rows, n_charts, 1, seed=seed), rows).isfinite().numpy()
    on_the_left, on_the_right = has_angle[rows[:, 0] < -0.4], has_angle[rows[:, 0] > 0.4]
    assert on_the_left[0].sum() == 1 and (on_the_left == on_the_left[0]).all()
    assert (on_the_right == ~on_the_left[0]).all()
    assert has_angle.any(1).all()


def test_loops_that_share_an_arc_each_advance_evenly_and_skip_the_third_arc():
    side = np.linspace(0, 2, 300)[:, None]
    corners = np.array([[0, 0], [2, 0], [2, 2], [0, 2]])
    square = np.vstack(
        [start + side * (end - start) / 2 for start, end in itertools.pairwise(corners[[0, 1, 2, 3, 0]])]
    )
    squares = [square, square * [-1, 1]]  # they share the side at x = 0
    layer, topology = atlas(np.unique(np.vstack(squares), axis=0), 70, 1)
    for own, other in (squares, squares[::-1]):
        angles = circular_coordinates(layer, topology, own)
        (column,) = angles.isfinite().all(0).nonzero()[:, 0]
        assert angle_errors(angles[:, column, None], np.linspace(0, 2 * np.pi, 1200)).max() < 10
        assert circular_coordinates(layer, topology, other[abs(other[:, 0]) > 0.5])[:, column].isnan().all()


def test_a_sphere_that_touches_a_ring_has_no_angle():
    sphere = np.random.default_rng(0).normal(size=(3000, 3))
    sphere = sphere / np.linalg.norm(sphere, axis=1, keepdims=True) + [2, 0, 0]
    rows = np.vstack([np.pad(CIRCLE, ((0, 0), (0, 1))), sphere])
    angles = circular_coordinates(*atlas(rows, 90, 2), rows)
    assert angles[:1500].isfinite().all() and angles[rows[:, 0] > 2].isnan().all()


@pytest.mark.parametrize("name", ["long cylinder", "cone", "torus", "square with a small hole"])
def test_every_row_of_a_surface_around_its_holes_has_its_angles(name):
    around, height = TURNS[:, 0], TURNS[:, 1] / np.pi - 1
    square = TURNS / np.pi - 1
    rows = {
        "long cylinder": np.column_stack([ring(around), 8 * height]),
        "cone": np.column_stack([ring(around) * (2 + height)[:, None], 2 * height]),
        "torus": cloud(SHAPES["torus"], 0),
        "square with a small hole": square[np.hypot(*square.T) > 0.25],
    }[name]
    layer, topology = atlas(rows, 200, 2)
    assert topology.betti[1] == (2 if name == "torus" else 1)
    assert circular_coordinates(layer, topology, rows).isfinite().all()


def test_the_angle_follows_length_or_else_the_rows():
    truth = np.random.default_rng(0).vonmises(0, 1, 4000)
    layer, topology = atlas(ring(truth), 40, 1)
    assert angle_errors(circular_coordinates(layer, topology, ring(truth)), truth).max() < 6
    even = circular_coordinates(layer, topology, ring(truth), uniform=True)
    assert angle_errors(even, 2 * np.pi * stats.rankdata(truth) / len(truth)).max() < 6
    few = circular_coordinates(layer, topology, ring(truth[:7]), uniform=True)
    torch.testing.assert_close(few, even[:7])


@pytest.mark.parametrize(("name", "n_charts"), [("Klein bottle", 200), ("Mobius band", 120)])
def test_a_shape_with_a_twist_has_one_angle(name, n_charts):
    layer, topology, rows = shape_atlas(name, n_charts)
    errors = angle_errors(circular_coordinates(layer, topology, rows), np.arctan2(rows[:, 1], rows[:, 0]))
    assert np.median(errors) < 6 and errors.max() < 25


def test_a_klein_bottle_has_a_second_loop_mod_2_but_no_second_angle():
    layer, topology, rows = shape_atlas("Klein bottle", 200)
    mod_2 = read_topology(layer.overlap.compute(), field=2)
    assert (topology.betti, mod_2.betti) == ((1, 1, 0), (1, 2, 1))
    assert orientable(layer, mod_2) is False
    with pytest.warns(UserWarning, match="Only 1 of the topology's 2 loops"):
        angles = circular_coordinates(layer, mod_2, rows)
    assert angles.shape == (len(rows), 1)
    assert np.median(angle_errors(angles, np.arctan2(rows[:, 1], rows[:, 0]))) < 6


def test_each_piece_has_its_own_angle():
    layer, topology = atlas(np.vstack([CIRCLE, CIRCLE + 5]), 40, 1)
    for uniform in (False, True):
        angles = circular_coordinates(layer, topology, np.stack([CIRCLE, CIRCLE + 5]), uniform=uniform)
        own = angles.nansum(1).argmax(1)
        assert sorted(own.tolist()) == [0, 1]
        for piece, column in zip(angles, own, strict=True):
            assert angle_errors(piece[:, column, None], TURNS[:1500, 0]).max() < 10
            assert piece[:, 1 - column].isnan().all()


def test_far_circles_of_different_sizes():
    rows = np.stack([CIRCLE, 1000 * CIRCLE + 5000])
    result = fit(rows, 1, steps=0, progress=False)
    assert result.layer.gate.offsets is not None
    for piece in circular_coordinates(result.layer, result.topology, rows):
        own = piece[:, ~piece.isnan().all(0)]
        assert own.shape[1] == 1 and angle_errors(own, TURNS[:1500, 0]).max() < 6


def test_a_dead_chart_borrows_from_its_neighbour():
    layer, topology = atlas(CIRCLE, 40, 1, softness=2.0, top_k=6)
    W = layer.overlap.compute()
    W[3], W[:, 3] = 0, 0
    topology = read_topology(W, window=topology.window)
    assert 3 not in topology.charts
    assert angle_errors(circular_coordinates(layer, topology, CIRCLE), TURNS[:1500, 0]).max() < 10


def test_any_table_gives_the_same_angles_and_changes_nothing():
    layer, topology = atlas(CIRCLE, 16, 1)
    expected, tracked = circular_coordinates(layer, topology, CIRCLE), layer.overlap.compute()
    x = torch.tensor(CIRCLE, requires_grad=True)
    with torch.autocast("cpu"):
        found = circular_coordinates(layer.train(), topology, x.view(3, 500, 2))
    assert torch.equal(found.view(-1, 1), expected) and not found.requires_grad
    assert layer.training and torch.equal(layer.overlap.compute(), tracked)
    assert torch.equal(circular_coordinates(layer, topology, sparse.csr_array(CIRCLE)), expected)
    torch.testing.assert_close(circular_coordinates(layer, topology, CIRCLE[0]), expected[0])
    assert circular_coordinates(layer, topology, CIRCLE[:0], uniform=True).shape == (0, 1)
    assert (
        angle_errors(circular_coordinates(layer.bfloat16(), topology, x.bfloat16()), expected[:, 0]).max() < 3
    )


@given(st.integers(0, 1000))
def test_the_harmonic_cocycles_span_the_hodge_laplacians_null_space(seed):
    joined = np.triu(np.random.default_rng(seed).uniform(size=(14, 14)) < 0.3, 1)
    nerve = Nerve(1.0 * (joined | joined.T), 0.5)
    if b1 := nerve.betti()[1]:
        counts = cocycles.integer_cocycles(nerve, nerve.loops(), 14)
        identity = sparse.eye_array(len(counts), format="csr")
        form, _ = cocycles.harmonic_cocycles(counts, nerve.edges, identity, 14)
        assert np.linalg.matrix_rank(form) == b1 and np.abs(nerve.laplacian(1) @ form).max() < 1e-9


def test_a_loop_that_is_run_twice_makes_two_turns():
    assert np.abs(cocycles._without_fractions(np.array([[0], [1], [0.5], [-1.5]]))).tolist() == [
        [0],
        [2],
        [1],
        [3],
    ]


def test_requests_that_cannot_be_met():
    layer, topology = atlas(CIRCLE, 24, 1)
    with pytest.raises(ValueError, match=r"must have a loop.*\(1, 0, 0\)"):
        circular_coordinates(*atlas(CIRCLE[CIRCLE[:, 0] > 0], 12, 1), CIRCLE)
    with pytest.raises(ValueError, match="this layer's 12 charts"):
        circular_coordinates(atlas(CIRCLE, 12, 1)[0], topology, CIRCLE)
    with pytest.raises(ValueError, match="no rows"):
        circular_coordinates(layer, read_topology(np.zeros((24, 24))), CIRCLE)
    with pytest.raises(TypeError, match="got Nerve"):
        circular_coordinates(layer, topology.nerve, CIRCLE)
    with pytest.raises(TypeError, match="layer must be"):
        circular_coordinates(topology, topology, CIRCLE)
    with pytest.raises(ValueError, match=r"x must have shape \[..., 2\], got \[1500, 1\]"):
        circular_coordinates(layer, topology, CIRCLE[:, :1])
    with pytest.raises(ValueError, match="row 7"):
        circular_coordinates(layer, topology, np.where(np.arange(1500)[:, None] == 7, np.inf, CIRCLE))
    with pytest.warns(UserWarning, match="not reliable"):
        circular_coordinates(layer, dataclasses.replace(topology, reliable=False), CIRCLE)


@pytest.mark.parametrize("tracks", [True, False])
def test_another_layers_topology_is_refused(tracks):
    (layer, topology), (_, other) = atlas(CIRCLE, 24, 1), atlas(CIRCLE, 24, 1, seed=1)
    if not tracks:
        state, layer = layer.state_dict(), AtlasAutoencoder(2, 24, 1)
        layer.load_state_dict(state, strict=False)
        with pytest.raises(ValueError, match="tracked no rows"):
            circular_coordinates(layer, topology, CIRCLE, uniform=True)
    assert angle_errors(circular_coordinates(layer, topology, CIRCLE), TURNS[:1500, 0]).max() < 6
    with pytest.raises(ValueError, match="read from this layer"):
        circular_coordinates(layer, other, CIRCLE)


def test_a_tracker_that_has_met_few_charts_is_no_objection():
    layer, topology = atlas(CIRCLE, 40, 1, top_k=2)
    expected = circular_coordinates(layer, topology, CIRCLE)
    layer.overlap.reset()
    layer.train()(torch.tensor(CIRCLE[:3]).float())
    assert torch.equal(circular_coordinates(layer, topology, CIRCLE), expected)

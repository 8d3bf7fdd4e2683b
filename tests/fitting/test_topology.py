"""Known shapes. The benchmark covers many more, on other seeds."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from benchmarks.topology.noisy_shapes import NOISY, noisy_cloud
from benchmarks.topology.shapes import SHAPES, cloud
from fastatlas import AtlasAutoencoder, fit, read_topology
from fastatlas.training import settings
from tests.fitting.helpers import slow_but_first


def fit_shape(name, steps=0, n_charts=None, top_k=None, **conditions):
    rows = cloud(SHAPES[name], 0, **conditions)
    return fit(rows, SHAPES[name].chart_dim, steps=steps, n_charts=n_charts, top_k=top_k, progress=False)


@pytest.mark.parametrize(
    ("name", "options"),
    slow_but_first(
        [
            ("figure-eight", {"rows": 1000}),
            ("three Gaussians", {"rows": 2000, "outliers": 0.05}),
            ("Klein bottle", {}),
            ("uneven circle", {}),
            ("sphere and circle", {"rows": 2000}),
            ("sphere", {"rows": 2000, "noise": 0.2, "dim": 64}),
            ("flat torus", {"top_k": 8}),
        ]
    ),
)
def test_known_shapes(name, options):
    topology = fit_shape(name, **options).topology
    assert (topology.betti, topology.reliable) == (SHAPES[name].betti, True)


def test_a_trained_torus_keeps_its_shape_through_saving(tmp_path):
    result = fit_shape("torus", steps=None, rows=8000, outliers=0.05)
    assert (result.topology.betti, result.topology.reliable) == ((1, 2, 1), True)
    assert result.history[result.kept_checkpoint].reconstruction < result.history[0].reconstruction
    assert len(result.topology.nerve.loops()) == 2
    result.layer.save_pretrained(tmp_path)
    assert read_topology(AtlasAutoencoder.from_pretrained(tmp_path).overlap.compute()).betti == (1, 2, 1)


def test_close_sheets_are_not_taken_for_a_loop():
    assert fit_shape("swiss roll", rows=1000).topology.betti == (1, 0, 0)


def test_a_rough_curve_in_many_dimensions():
    """Like a network's features of a rotating image: distances level off after a short arc."""
    waves = np.arange(1, 101)
    phases = np.linspace(0, 2 * np.pi, 720, endpoint=False)[:, None] * waves
    rows = np.concatenate([np.cos(phases), np.sin(phases)], axis=1) / np.tile(waves, 2) ** 0.6
    assert fit(rows, 1, steps=0, progress=False).topology.betti == (1, 1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("bent", [False, True])
@pytest.mark.parametrize(
    ("name", "sigma"), [("circle", 0.3), ("linked circles", 0.1), ("sphere", 0.2), ("torus", 0.1)]
)
def test_noise_on_every_axis_and_the_saved_layer_shows_the_same(name, sigma, bent, tmp_path):
    shape = NOISY[name]
    result = fit(noisy_cloud(shape, 0, sigma, bent), shape.chart_dim, steps=20, progress=False)
    assert result.topology.betti == shape.betti
    result.layer.save_pretrained(tmp_path)
    layer = AtlasAutoencoder.from_pretrained(tmp_path)
    assert read_topology(layer.overlap.compute()).betti == shape.betti


@pytest.mark.slow
def test_new_rows_show_the_reported_shape():
    rows = torch.from_numpy(cloud(SHAPES["torus"], 0, rows=8000, noise=0.2, dim=32))
    layer = fit(rows[:4000], 2, steps=20, progress=False).layer
    layer.overlap.reset()
    layer.train()(rows[4000:])
    assert read_topology(layer.overlap.compute()).betti == (1, 2, 1)


def test_a_noisy_ring_in_many_dimensions():
    assert fit(noisy_cloud(NOISY["circle"], 0, 0.2), 1, steps=0, progress=False).topology.betti == (1, 1, 0)


def test_a_few_dozen_rows():
    angles = np.linspace(0, 2 * np.pi, 72, endpoint=False)[:, None] * np.arange(1, 4)
    rows = np.c_[np.cos(angles), np.sin(angles)] @ np.random.default_rng(0).normal(size=(6, 500))
    assert fit(rows, 1, steps=0, progress=False).topology.betti == (1, 1, 0)


def test_copies_of_every_row_do_not_call_for_more_charts():
    rows = np.repeat(cloud(SHAPES["circle"], 0, rows=200), 10, axis=0)
    result = fit(rows, steps=0, progress=False)
    assert result.topology.betti == read_topology(result.layer.overlap.compute()).betti == (1, 1, 0)
    assert result.layer.n_charts <= 200 / 5


def two_circles(apart, radius):
    rows = cloud(SHAPES["circle"], 0, rows=2000).astype(float)
    rows[1000:] = radius * rows[1000:] + apart
    return rows


@pytest.mark.parametrize(("apart", "radius"), [(30, 1), (1000, 1), (10, 0.01), (1000, 30)])
def test_far_pieces_are_read_at_their_own_scale(apart, radius):
    topology = fit(two_circles(apart, radius), 1, steps=20, progress=False).topology
    assert (topology.betti, topology.reliable) == ((2, 2, 0), True)
    assert 3 <= topology.n_agreeing <= topology.n_resamples
    assert topology.margin > 1.5


@pytest.mark.slow
def test_a_far_piece_may_be_sparser_and_noisier():
    rows = [cloud(SHAPES["circle"], 0, n, noise, dim=20) for n, noise in ((3000, 0.04), (600, 0.45))]
    result = fit(np.r_[rows[0], rows[1] + 5], 1, steps=0, progress=False)
    assert (result.topology.betti, result.n_outliers < 50) == ((2, 2, 0), True)


def test_many_small_clusters():
    rng = np.random.default_rng(0)
    rows = 100 * rng.normal(size=(40, 1, 10)) + rng.normal(size=(40, 16, 10))
    assert fit(rows, 2, steps=0, progress=False).topology.betti[0] == 40


def test_a_piece_too_small_to_show_its_loop_is_reported():
    topology = fit(two_circles(1e6, 1), 1, steps=0, progress=False).topology
    assert not topology.reliable
    assert "Fit its rows alone" in " ".join(topology.warnings)


def test_distances_are_not_taken_for_rows_in_silence():
    rows = cloud(SHAPES["circle"], 0, rows=100)
    for matrix, expected in ((cdist(rows, rows), True), (rows @ rows.T, False)):
        warnings = fit(matrix, 1, steps=0, progress=False).topology.warnings
        assert ("looks like distances" in " ".join(warnings)) == expected


@pytest.mark.parametrize(
    ("name", "chart_dim"),
    slow_but_first([("sphere", 2), ("figure-eight", 1), ("swiss roll", 2), ("Gaussian", 3), ("cylinder", 2)]),
)
def test_chart_dim_is_chosen_and_changes_no_betti_number(name, chart_dim):
    rows = cloud(SHAPES[name], 0, rows=1500)
    chosen, given = (fit(rows, dim, steps=0, progress=False) for dim in (None, 2))
    assert (chosen.chart_dim, chosen.layer.chart_dim, given.chart_dim) == (chart_dim, chart_dim, 2)
    assert chosen.topology.betti == given.topology.betti == SHAPES[name].betti
    assert chosen.topology.n_agreeing == given.topology.n_agreeing


def test_many_small_rings_are_each_read_alone():
    """Like films of objects on a turntable. One cover of them all would have few charts for each."""
    angles = np.arange(60) * 2 * np.pi / 60
    rows = np.concatenate([np.c_[np.cos(angles) + 4 * k, np.sin(angles)] for k in range(8)])
    result = fit(rows, steps=0, progress=False)
    assert result.topology.betti == read_topology(result.layer.overlap.compute()).betti == (8, 8, 0)


@pytest.mark.parametrize(("name", "top_k"), [("circle", 1), ("flat torus", 2)])
def test_a_small_top_k_shows_the_shape(name, top_k):
    topology = fit_shape(name, top_k=top_k, rows=2000).topology
    assert (topology.betti, topology.reliable) == (SHAPES[name].betti, True)


def test_outliers_are_named_and_kept_out_of_w():
    rows = cloud(SHAPES["circle"], 0, rows=1000)
    rows[[5, 300, 999]] = [[0, 0], [3, 3], [1e9, -1e9]]
    result = fit(rows, 1, steps=0, progress=False)
    assert result.topology.betti == (1, 1, 0)
    assert {5, 300, 999} <= set(result.outliers.tolist())
    assert result.n_outliers < 15
    alpha = result.layer(torch.from_numpy(np.delete(rows, result.outliers, 0)), return_details=True).alpha
    expected = torch.minimum(alpha[:, :, None], alpha[:, None]).double().mean(0)
    torch.testing.assert_close(result.layer.overlap.compute(), expected, rtol=1e-3, atol=1e-12)


def test_a_thin_sparse_limb_is_no_outlier():
    limb = np.linspace((1, 0, 0), (4, 0, 0), 40)
    result = fit(np.concatenate([limb, cloud(SHAPES["sphere"], 0, rows=2000)]), 2, steps=0, progress=False)
    assert (result.outliers < len(limb)).sum() <= 2


def test_training_that_would_spoil_the_topology_is_undone(monkeypatch):
    monkeypatch.setattr(settings, "_RATE", 0.5)
    result = fit_shape("two circles", steps=30, rows=600)
    assert any(checkpoint.betti != (2, 2, 0) for checkpoint in result.history)
    assert result.topology.betti == result.history[result.kept_checkpoint].betti == (2, 2, 0)
    assert all(parameter.requires_grad for parameter in result.layer.parameters())

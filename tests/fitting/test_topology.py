"""Known shapes. The benchmark covers many more, on other seeds."""

import numpy as np
import pytest
import torch

from benchmarks.topology.shapes import SHAPES, cloud
from fastatlas import AtlasAutoencoder, fit, read_topology
from fastatlas.fitting import training


def fit_shape(name, steps=0, n_charts=None, top_k=None, **conditions):
    rows = cloud(SHAPES[name], 0, **conditions)
    return fit(rows, SHAPES[name].chart_dim, steps=steps, n_charts=n_charts, top_k=top_k, progress=False)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("figure-eight", {"rows": 1000}),
        ("three Gaussians", {"rows": 2000, "outliers": 0.05}),
        ("Klein bottle", {}),
        ("uneven circle", {}),
        ("sphere and circle", {"rows": 2000}),
        ("sphere", {"rows": 2000, "noise": 0.2, "dim": 64}),
        ("flat torus", {"top_k": 8}),
    ],
)
def test_known_shapes(name, options):
    topology = fit_shape(name, **options).topology
    assert (topology.betti, topology.reliable) == (SHAPES[name].betti, True)


def test_a_trained_torus_keeps_its_shape_through_saving(tmp_path):
    result = fit_shape("torus", steps=None, outliers=0.05)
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


def test_a_very_noisy_torus():
    assert fit_shape("torus", noise=0.25).topology.betti == (1, 2, 1)


@pytest.mark.parametrize(
    ("name", "options", "advice"),
    [
        ("flat torus", {"rows": 2000, "n_charts": 5}, "n_charts"),
        ("torus", {"rows": 300}, "too few"),
        ("circle", {"rows": 500, "top_k": 1}, "top_k"),
    ],
)
def test_what_cannot_work_is_not_marked_reliable(name, options, advice):
    topology = fit_shape(name, **options).topology
    assert topology.reliable is False
    assert advice in " ".join(topology.warnings)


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
    monkeypatch.setattr(training, "_RATE", 0.5)
    result = fit_shape("two circles", steps=30, rows=600)
    assert any(checkpoint.betti != (2, 2, 0) for checkpoint in result.history)
    assert result.topology.betti == result.history[result.kept_checkpoint].betti == (2, 2, 0)
    assert all(parameter.requires_grad for parameter in result.layer.parameters())

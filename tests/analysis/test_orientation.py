import copy
import dataclasses
import functools

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from benchmarks.topology.shapes import SHAPES, cloud
from fastatlas import fit, orientable, read_topology
from tests.analysis.helpers import atlas, ring, shape_atlas

TRUTH = {
    "cylinder": True,
    "Mobius band": False,
    "torus": True,
    "Klein bottle": False,
    "sphere": True,
    "projective plane": False,
}


@functools.cache
def surface(name):
    return shape_atlas(name, 150)[:2]


def copied(name):
    layer, topology = surface(name)
    return copy.deepcopy(layer).requires_grad_(False), topology


@pytest.mark.parametrize("name", TRUTH)
def test_surfaces(name):
    assert orientable(*surface(name)) is TRUTH[name]


@pytest.mark.parametrize("name", ["cylinder", "Mobius band"])
def test_a_soft_routed_gate(name):
    assert orientable(*shape_atlas(name, 80, seed=1, softness=1.0, top_k=8)[:2]) is TRUTH[name]


@example("cylinder", 787, 1)  # these charts stand across the surface
@example("cylinder", 12, 3)
@given(st.sampled_from(["cylinder", "Mobius band"]), st.integers(0, 1000), st.integers(0, 5))
def test_neither_a_charts_own_axes_nor_a_few_stray_charts_matter(name, seed, n_stray):
    layer, topology = copied(name)
    generator = torch.Generator().manual_seed(seed)
    flips = torch.randint(2, (150, 2), generator=generator) * 2 - 1
    layer.enc_weight.mul_(flips[:, :, None])
    layer.enc_weight[:n_stray] = torch.linalg.qr(torch.randn(n_stray, 3, 2, generator=generator)).Q.mT
    layer.dec_weight.copy_(layer.enc_weight.mT)
    assert orientable(layer, topology) is TRUTH[name]


def test_a_strip_whose_twist_cannot_be_followed_is_not_called_orientable():
    layer, topology = copied("Mobius band")
    x, y, _ = (layer.row_origin * layer.scale + layer.shift).T
    layer.enc_weight[torch.atan2(y, x).abs() < 0.45] = 0
    assert orientable(layer, topology) is None


@pytest.mark.parametrize("softness", [None, 1.0])
@pytest.mark.parametrize("n_charts", [6, 12, 16, 24])
def test_a_klein_bottle_under_too_few_charts_is_not_taken_for_a_disc(n_charts, softness):
    assert orientable(*shape_atlas("Klein bottle", n_charts, softness=softness)[:2]) is None


@pytest.mark.parametrize("seed", range(3, 10))
def test_no_coarse_klein_bottle_is_called_orientable(seed):
    rows = cloud(SHAPES["Klein bottle"], seed, noise=0.02)[:1500]
    for n_charts in (14, 28):
        assert orientable(*atlas(rows, n_charts, 2, seed=seed)) is not True


@pytest.mark.slow
@pytest.mark.parametrize("seed", [11, 12, 13])
def test_a_twist_that_was_not_measured_is_not_put_down_to_stray_charts(seed):
    result = fit(cloud(SHAPES["Klein bottle"], seed, noise=0.02), 2, progress=False)
    assert orientable(result.layer, result.topology) is not True


def with_random_planes(layer):
    """The layer, with charts whose planes say nothing about the surface."""
    layer = copy.deepcopy(layer).requires_grad_(False)
    layer.enc_weight.copy_(torch.linalg.qr(torch.randn(layer.n_charts, layer.dim, 2)).Q.mT)
    layer.dec_weight.copy_(layer.enc_weight.mT)
    return layer


@pytest.mark.parametrize("name", TRUTH)
@pytest.mark.parametrize("field", [2, 3])
def test_only_a_closed_surface_with_a_void_is_orientable_whatever_its_planes(name, field):
    layer, _ = surface(name)
    topology = read_topology(layer.overlap.compute(), field=field)
    expected = True if name in ("sphere", "torus") else None
    assert orientable(with_random_planes(layer), topology) is expected


def test_a_rough_sphere_is_orientable():
    layer, topology, _ = shape_atlas("sphere", 150, noise=0.2)
    assert topology.betti == (1, 0, 1) and orientable(layer, topology) is True


@pytest.mark.parametrize(("other", "expected"), [("sphere", True), ("Mobius band", None)])
def test_a_void_speaks_only_for_its_own_piece(other, expected):
    rows = np.vstack([cloud(SHAPES["sphere"], 0), cloud(SHAPES[other], 1) + 4])
    layer, topology = atlas(rows, 160, 2)
    assert topology.betti[0] == 2 and topology.betti[2] >= 1
    assert orientable(with_random_planes(layer), topology) is expected


def test_a_bent_disc():
    u, v = np.random.default_rng(0).uniform(-1, 1, (2, 2000))
    assert orientable(*atlas(np.column_stack([u, v, u * v]), 40, 2)) is True


def test_planes_in_a_solid_cloud_say_nothing():
    rows = np.random.default_rng(0).normal(size=(3000, 5))
    assert orientable(*atlas(rows, 40, 2)) is None
    assert orientable(*atlas(rows, 40, 5)) is True
    assert orientable(*atlas(rows, 1, 2)) is None


@pytest.mark.parametrize("name", ["circle", "figure-eight", "crossing circles", "two circles"])
def test_no_curve_is_called_twisted(name):
    answer = orientable(*shape_atlas(name, 40)[:2])
    assert answer is True or (answer is None and name in ("figure-eight", "crossing circles"))


def test_rows_in_a_plane_are_orientable_however_few_their_charts():
    rng = np.random.default_rng(0)
    rows = ring(rng.uniform(0, 2 * np.pi, 200)) + rng.normal(0, 0.02, (200, 2))
    result = fit(rows, steps=0, progress=False)
    assert orientable(result.layer, result.topology) is True


def test_a_twisted_strip_that_is_narrow_enough_to_pass_for_a_curve_is_not_called_orientable():
    turn, across = np.random.default_rng(0).uniform((0, -0.1), (2 * np.pi, 0.1), (2000, 2)).T
    radius = 1 + across * np.cos(turn / 2)
    rows = np.column_stack([radius[:, None] * ring(turn), across * np.sin(turn / 2)])
    result = fit(rows, steps=0, progress=False)
    assert orientable(result.layer, result.topology) is not True


def test_doubtful_topologies():
    layer, topology = surface("cylinder")
    with pytest.warns(UserWarning, match="not reliable"):
        orientable(layer, dataclasses.replace(topology, reliable=False))
    with pytest.raises(ValueError, match="read from this layer"):
        orientable(layer, surface("Mobius band")[1])

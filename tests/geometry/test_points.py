import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastatlas.geometry import Cover
from fastatlas.geometry.denoising import fit_gaussians, flatten, signal_axes
from fastatlas.geometry.dimension import Thickness
from fastatlas.geometry.independence import columns_depend
from fastatlas.geometry.regions import join_covers


def normal(seed, *shape):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


def test_the_axes_above_the_noise_are_the_signals():
    basis = torch.linalg.qr(normal(0, 50, 3)).Q
    axes = signal_axes(normal(1, 1000, 3) @ basis.T + 0.3 * normal(2, 1000, 50))
    assert len(axes) == 3
    assert torch.linalg.svdvals(axes @ basis).min() > 0.98
    assert len(signal_axes(normal(3, 1000, 50))) == 50, "pure noise has no axes to prefer"


def test_flattening_takes_the_noise_off_a_circle():
    circle = torch.nn.functional.normalize(normal(0, 1000, 2)).float()
    noisy = circle + 0.1 * normal(1, 1000, 2).float()
    flat = flatten(noisy, 1, Thickness(noisy).thinnest_size(1))
    assert flat.norm(dim=1).std() < 0.03
    before, after = (each.norm(dim=1).mean() for each in (flat[:30], fit_gaussians(flat[:30], noisy, flat)))
    assert abs(after - 1) < abs(before - 1) / 2


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_a_sphere_is_thin_in_its_own_dimension_and_a_blob_in_none(dim):
    sphere = torch.nn.functional.normalize(normal(0, 2000, dim + 1))
    assert Thickness(torch.nn.functional.pad(sphere, (0, 3)).float()).lowest_thin_dim() == dim
    assert Thickness(normal(1, 2000, dim + 1).float()).lowest_thin_dim() is None


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_a_rings_columns_depend_on_each_other_until_they_are_shuffled(seed):
    rng = np.random.default_rng(seed)
    ring = torch.nn.functional.normalize(normal(seed, 600, 2)).float()
    assert columns_depend(ring, rng)
    assert not columns_depend(torch.from_numpy(rng.permuted(ring.numpy(), axis=0)), rng)


@settings(max_examples=25)
@given(st.integers(0, 1000), st.lists(st.floats(-3, 0), min_size=2, max_size=4))
def test_a_joined_gate_is_each_pieces_own(seed, exponents):
    sizes = [10**exponent for exponent in exponents]
    pieces = [size * normal(seed + i, 50, 3) + 30 * i for i, size in enumerate(sizes)]
    covers = [Cover(piece[:5], 0.2 * size**2) for piece, size in zip(pieces, sizes, strict=True)]
    centres, temperature, offsets = join_covers(covers, pieces)
    for index, (piece, own) in enumerate(zip(pieces, covers, strict=True)):
        logits = offsets - (piece[:, None] - centres).square().sum(2) / temperature
        expected = torch.zeros_like(logits)
        squares = (piece[:, None] - own.centres).square().sum(2)
        expected[:, 5 * index : 5 * index + 5] = (-squares / own.temperature).softmax(1)
        torch.testing.assert_close(logits.softmax(1), expected, rtol=0, atol=1e-3)

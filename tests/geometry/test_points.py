import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastatlas.geometry import Cover
from fastatlas.geometry.denoising import flatten, noise_scale, settle, signal_axes
from fastatlas.geometry.graph_cells import cell_centres
from fastatlas.geometry.neighbours import find_neighbours
from fastatlas.geometry.pieces import join


def normal(seed, *shape):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


def test_the_axes_above_the_noise_are_the_signals():
    basis = torch.linalg.qr(normal(0, 50, 3)).Q
    axes = signal_axes(normal(1, 1000, 3) @ basis.T + 0.3 * normal(2, 1000, 50), 2)
    assert len(axes) == 3
    assert torch.linalg.svdvals(axes @ basis).min() > 0.98
    assert signal_axes(normal(3, 1000, 50), 2) is None


def test_flattening_takes_the_noise_off_a_circle():
    circle = torch.nn.functional.normalize(normal(0, 1000, 2)).float()
    noisy = circle + 0.1 * normal(1, 1000, 2).float()
    assert noise_scale(circle, 1)[0] == 0
    flat = flatten(noisy, 1, noise_scale(noisy, 1)[0])
    assert flat.norm(dim=1).std() < 0.03
    before, after = (each.norm(dim=1).mean() for each in (flat[:30], settle(flat[:30], noisy, flat)))
    assert abs(after - 1) < abs(before - 1) / 2


def test_no_cell_spans_a_gap():
    """Two lines that are closer together than a cell is long, where k-means puts centres between them."""
    along = torch.linspace(0, 1, 500).repeat(2)
    rows = torch.stack([along, 0.04 * (torch.arange(1000) >= 500)], 1)
    everyone, weights = torch.arange(1000), torch.ones(1000)
    centres = cell_centres(find_neighbours(rows), rows, everyone, weights, 10, np.random.default_rng(0))
    assert len(centres) == 10
    assert torch.minimum(centres[:, 1].abs(), (centres[:, 1] - 0.04).abs()).max() < 1e-6


@settings(max_examples=25)
@given(st.integers(0, 1000), st.lists(st.floats(-3, 0), min_size=2, max_size=4))
def test_a_joined_gate_is_each_pieces_own(seed, exponents):
    sizes = [10**exponent for exponent in exponents]
    pieces = [size * normal(seed + i, 50, 3) + 30 * i for i, size in enumerate(sizes)]
    covers = [Cover(piece[:5], 0.2 * size**2) for piece, size in zip(pieces, sizes, strict=True)]
    centres, temperature, offsets = join(covers, pieces)
    for index, (piece, own) in enumerate(zip(pieces, covers, strict=True)):
        logits = offsets - (piece[:, None] - centres).square().sum(2) / temperature
        expected = torch.zeros_like(logits)
        squares = (piece[:, None] - own.centres).square().sum(2)
        expected[:, 5 * index : 5 * index + 5] = (-squares / own.temperature).softmax(1)
        torch.testing.assert_close(logits.softmax(1), expected, rtol=0, atol=1e-3)

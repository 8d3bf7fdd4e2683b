import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

from examples import steer_gate
from fastatlas import Nerve, ops, soft_betti
from tests.topology.graphs import OVERLAP, TAU, glued_grid, overlaps, ring, wrapped_disc


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 9), st.floats(0.05, 2), st.integers(0, 10**6))
def test_it_is_the_exact_betti_curve_smoothed(n_charts, temperature, seed):
    upper = np.triu(np.random.default_rng(seed).integers(0, 12, (n_charts, n_charts)) / 100, 1)
    W = upper + upper.T
    levels = np.arange(13) / 100  # the nerve is constant between two of them
    chances = np.diff([0, *expit(np.log(levels[1:-1] / 0.05) / temperature), 1])
    expected = chances @ np.array([Nerve(W, level + 0.005).betti() for level in levels[:-1]])
    np.testing.assert_allclose(
        soft_betti(torch.tensor(W), 0.05, temperature=temperature), expected, atol=1e-9
    )


@pytest.mark.parametrize(
    ("W", "betti"),
    [
        (overlaps(1, []), (1, 0)),
        (np.zeros((3, 3)), (3, 0)),
        (ring(1024), (1, 1)),
        (np.full((4, 4), 0.25), (1, 0)),
        (glued_grid(16, 16), (1, 2)),
        (wrapped_disc(2), (1, 0)),
    ],
)
def test_no_bias_at_any_size(W, betti):
    np.testing.assert_allclose(soft_betti(torch.tensor(W), TAU, temperature=0.1), betti, atol=1e-6)


@pytest.mark.parametrize("temperature", [0.01, 0.3, 3])
def test_an_edge_counts_half_at_tau(temperature):
    W = torch.tensor(overlaps(2, [(0, 1)]))
    assert soft_betti(W, OVERLAP, temperature=temperature).tolist() == pytest.approx([1.5, 0])


def test_gradient_through_the_overlap_op_matches_finite_differences():
    logits = 3 * torch.randn(10, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def betti(logits):
        return soft_betti(ops.overlap(logits.softmax(-1)), 0.02, temperature=0.5)

    assert torch.autograd.gradcheck(betti, logits.requires_grad_())
    assert torch.autograd.functional.jacobian(betti, logits)[0].abs().sum() > 0


def test_equal_overlaps_share_the_gradient_and_zeros_get_none():
    W = torch.tensor(ring(8), dtype=torch.float32, requires_grad=True)
    betti = soft_betti(W, OVERLAP, temperature=0.5)
    betti[1].backward()
    slope = 0.25 / (0.5 * OVERLAP)  # of the sigmoid at its middle
    assert betti.dtype == torch.float32
    np.testing.assert_allclose(W.grad, (ring(8) == OVERLAP) * slope / 16, rtol=1e-5)


def test_the_example_steers_a_random_gate_to_a_loop():
    torch.manual_seed(0)
    gate = steer_gate.random_gate()
    rows = steer_gate.circle(256)
    assert Nerve(ops.overlap(gate(rows).softmax(-1)), steer_gate.TAU).betti() != (1, 1)
    assert steer_gate.steer(gate, rows, (1, 1)).betti() == (1, 1)


def test_bad_input():
    W = torch.eye(2)
    for temperature in (0, -1, math.nan, math.inf):
        with pytest.raises(ValueError, match="temperature must be positive"):
            soft_betti(W, TAU, temperature=temperature)
    with pytest.raises(ValueError, match="tau must be"):
        soft_betti(W, 1, temperature=1)
    with pytest.raises(ValueError, match="W must be finite"):
        soft_betti(W * math.nan, TAU, temperature=1)
    with pytest.raises(TypeError, match="W must be a torch"):
        soft_betti(W.numpy(), TAU, temperature=1)
    with pytest.raises(ValueError, match="limited to 32,768 pairs"):
        soft_betti(torch.ones(257, 257), TAU, temperature=1)

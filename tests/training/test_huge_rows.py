"""A few huge rows decide neither the fit nor the logs, and a far cluster is still fitted."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastatlas import AtlasAutoencoder, train
from fastatlas.layer.huge_rows import find_ball
from tests.training.helpers import DIM, circle

X, HELD_OUT = circle(4000), circle(500, seed=1)


@torch.no_grad()
def error(layer, rows):
    return float((layer.eval()(rows) - rows).square().sum(1).mean())


def trained(rows, **options):
    layer = AtlasAutoencoder(DIM, 24, 1, top_k=3)
    return layer, train(layer, rows, steps=60, log_every=60, progress=False, **options).history[-1]


def with_spikes(rows, every):
    """Every so often, a row that is 100 to 300 radii out in a direction of its own."""
    generator = torch.Generator().manual_seed(2)
    rows = rows.clone()
    directions = torch.nn.functional.normalize(torch.randn(rows[::every].shape, generator=generator))
    rows[::every] += directions * (100 + 200 * torch.rand(len(directions), 1, generator=generator))
    return rows


@pytest.fixture(scope="module")
def usual():
    return trained(X, validation=HELD_OUT)


@pytest.mark.parametrize("every", [500, 25])
def test_scattered_rows_get_no_chart_and_no_say(every, usual):
    usual_layer, usual_log = usual
    layer, log = trained(with_spikes(X, every), validation=with_spikes(HELD_OUT, every), revive_every=10)
    assert error(layer, HELD_OUT) < 1.1 * error(usual_layer, HELD_OUT)
    assert float(layer.scale) == pytest.approx(1, rel=0.02) and layer.gate.centres.norm(dim=1).max() < 1.5
    for name in ("unexplained_variance", "validation_unexplained_variance", "b0", "b1"):
        assert log[name] == pytest.approx(usual_log[name], rel=0.1)
    assert (log["huge_rows"], log["validation_huge_rows"]) == (4000 // every, 500 // every)
    assert (usual_log["huge_rows"], usual_log["validation_huge_rows"]) == (0, 0)


@pytest.mark.parametrize("n_rows", [20, 200])
def test_a_cluster_like_first_tokens_gets_a_chart_beside_scattered_rows(n_rows, usual):
    def first_tokens(n_rows, seed):
        lengths = 200 + 10 * torch.randn(n_rows, 1, generator=torch.Generator().manual_seed(seed))
        return -lengths * torch.eye(DIM)[4] + 0.02 * circle(n_rows, seed)

    layer, _ = trained(torch.cat([with_spikes(X, 500), first_tokens(n_rows, 3)]), revive_every=10)
    assert error(layer, HELD_OUT) < 1.25 * error(usual[0], HELD_OUT)
    assert error(layer, first_tokens(50, 4)) < 0.01 * 10**2


def test_a_curved_far_cluster_gets_several_charts():
    layer, log = trained(torch.cat([X, circle(200, seed=3) + 50]))
    assert error(layer, HELD_OUT + 50) < 0.02 and error(layer, HELD_OUT) < 0.003
    assert log["b0"] == 2


@pytest.mark.parametrize("gate", ["distance", "linear", torch.nn.Linear(DIM, 12)])
def test_initialize_sets_the_frame_by_the_ordinary_rows(gate):
    rows = with_spikes(X, 100)
    ordinary = rows[(rows == X).all(1)].double()
    layer = AtlasAutoencoder(DIM, 12, 1, gate=gate)
    layer.initialize(rows)
    torch.testing.assert_close(layer.centre, ordinary.mean(0).float())
    torch.testing.assert_close(layer.scale, ordinary.var(0, correction=0).sum().sqrt().float())
    assert error(layer, HELD_OUT) < 1


@settings(max_examples=25)
@given(st.integers(0, 2**31), st.integers(2, 30), st.floats(0.15, 0.85), st.floats(0, 1000))
def test_no_row_of_two_large_pieces_is_huge(seed, dim, share, gap):
    rows = torch.randn(400, dim, generator=torch.Generator().manual_seed(seed))
    rows[: int(400 * share)] += gap
    assert not find_ball(rows).is_huge(rows).any()


def test_no_row_is_huge_beside_one_that_is_repeated():
    rows = torch.cat([torch.zeros(950, DIM), X[:50]])
    assert not find_ball(rows).is_huge(rows).any()


def test_a_small_cluster_that_the_first_buffer_lacks_gets_a_chart():
    far = 0.1 * circle(8, seed=3) + 60
    layer, _ = trained(torch.cat([X, X, far]), buffer_rows=1024)
    assert error(layer, 0.1 * HELD_OUT + 60) < 0.05


def far_shape(kind, n_rows, seed):
    ring = circle(n_rows, seed) - 3
    if kind == "line":
        lengths = 8 + 30 * torch.rand(n_rows, 1, generator=torch.Generator().manual_seed(seed))
        return 3 + lengths * torch.eye(DIM)[2] + 0.02 * ring
    return 3 + 10 * ring if kind == "ring around" else 60 + 5 * ring


@pytest.mark.parametrize("kind", ["line", "ring around", "ring beside"])
def test_a_wide_far_shape_is_fitted_and_spoils_no_log(kind):
    layer, log = trained(torch.cat([X, far_shape(kind, 200, seed=3)]))
    held_out = far_shape(kind, 300, seed=4)
    assert error(layer, held_out) < 0.02 * held_out.var(0).sum() and error(layer, HELD_OUT) < 0.003
    assert (log["b0"], log["b1"], log["huge_rows"]) == (1, 1, 200)


def test_a_rare_wide_cluster_gets_a_chart():
    layer = AtlasAutoencoder(DIM, 24, 1)
    layer.initialize(torch.cat([circle(12_000), far_shape("ring beside", 12, seed=3)]))
    assert error(layer, far_shape("ring beside", 300, seed=4)) < 5**2


@pytest.mark.parametrize("dim", [2, 3])
def test_noise_that_fills_a_small_space_is_no_shape(dim):
    noise = 400 * torch.rand(300, dim, generator=torch.Generator().manual_seed(0)) - 200
    layer = AtlasAutoencoder(dim, 24, 1)
    layer.initialize(torch.cat([X[:, :dim], noise]))
    assert layer.gate.centres.norm(dim=1).max() < 1.5


def test_scattered_rows_attract_nothing_that_is_revived():
    layer = AtlasAutoencoder(DIM, 24, 1)
    layer.initialize(X)
    layer.gate.centres.data[:8] += 10
    clean = copy.deepcopy(layer)
    assert layer.revive(with_spikes(X, 50)) == clean.revive(X) == 8
    assert layer.gate.centres.norm(dim=1).max() < 1.1
    assert error(layer, HELD_OUT) < 1.5 * error(clean, HELD_OUT)

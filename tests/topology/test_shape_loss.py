import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.topology import shaping
from fastatlas import ShapeLoss


def two_rings(n_rows, apart):
    rings = shaping.ring(n_rows)
    rings[::2, 0] += apart
    return rings


SHAPES = {
    (1, 0): shaping.disc,
    (3, 0): shaping.three_blobs,
    (1, 1): shaping.ring,
    (1, 2): lambda n_rows: two_rings(n_rows, 2),
    (2, 2): lambda n_rows: two_rings(n_rows, 5),
}


@pytest.mark.parametrize("dim", [2, 50])
@pytest.mark.parametrize("betti", [(1, 0), (3, 0), (1, 1), (1, 2)])
def test_it_is_least_for_the_true_shape(betti, dim):
    torch.manual_seed(0)
    z = SHAPES[betti](512) @ torch.randn(2, dim) + 0.01 * torch.randn(512, dim)
    losses = {wanted: float(ShapeLoss(wanted)(z)) for wanted in SHAPES}
    own = losses.pop(betti)
    assert own < min(losses.values()) / 2


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(-30, 30), st.floats(-100, 100), st.sampled_from(list(SHAPES)))
def test_scale_place_rotation_and_order_change_nothing(seed, exponent, offset, betti):
    torch.manual_seed(seed)
    z = shaping.letter_c(200).double()
    rotation = torch.linalg.qr(torch.randn(2, 2).double()).Q
    moved = (z[torch.randperm(200)] @ rotation + offset) * 10.0**exponent
    assert float(ShapeLoss(betti)(moved.view(4, 50, 2))) == pytest.approx(
        float(ShapeLoss(betti)(z)), abs=1e-6
    )


def test_flattening_a_ring_does_not_hide_its_loop():
    torch.manual_seed(0)
    z = shaping.ring(256)
    assert ShapeLoss((1, 0))(z * torch.tensor([1, 0.01])) > 0.9 * ShapeLoss((1, 0))(z) > 0.5


@pytest.mark.parametrize("betti", [(1, 0), (1, 1), (2, 1)])
def test_its_gradient_is_that_of_finite_differences(betti):
    torch.manual_seed(0)
    z = (shaping.letter_c(64) @ torch.randn(2, 3)).double().requires_grad_()
    assert ShapeLoss(betti)(z) > 0
    assert torch.autograd.gradcheck(ShapeLoss(betti), z, fast_mode=True)


@pytest.mark.parametrize(
    "z",
    [
        torch.ones(1, 3),
        torch.ones(50, 3),
        torch.eye(2),
        torch.eye(3).repeat(40, 1),
        torch.arange(100.0)[:, None],
        torch.arange(100.0)[:, None].expand(100, 4),
        torch.eye(40).half() * 6e4,
        torch.eye(40).bfloat16() * 1e-30,
    ],
)
def test_degenerate_rows_give_a_finite_loss_and_gradient(z):
    z = z.clone().requires_grad_()
    loss = ShapeLoss((2, 1))(z)
    loss.backward()
    assert loss.dtype == torch.float32 and 0 < loss < torch.inf
    assert z.grad.isfinite().all()


def test_autocast_changes_nothing_and_no_random_number_is_drawn():
    z = shaping.letter_c(256)
    expected, state = ShapeLoss((1, 1))(z), torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        assert ShapeLoss((1, 1))(z) == expected
    assert torch.equal(torch.get_rng_state(), state)


def test_more_clusters_see_a_narrower_gap():
    angles = torch.linspace(0, 0.985 * 2 * torch.pi, 2048)
    nearly_a_ring = torch.stack([angles.cos(), angles.sin()], dim=1)
    assert ShapeLoss((1, 1))(nearly_a_ring) == 0
    assert ShapeLoss((1, 1), n_clusters=128)(nearly_a_ring) > 0.03


@pytest.mark.parametrize("n_clusters", [0, 2.5, 129])
def test_a_bad_number_of_clusters_is_refused(n_clusters):
    with pytest.raises((TypeError, ValueError), match="n_clusters"):
        ShapeLoss((1, 1), n_clusters=n_clusters)


@pytest.mark.parametrize("betti", [1, (1,), (1, 0, 0), (0, 1), (1, -1), (1.5, 0), (9, 8)])
def test_bad_betti_numbers_are_refused(betti):
    with pytest.raises((TypeError, ValueError), match="betti"):
        ShapeLoss(betti)


@pytest.mark.parametrize(
    "z", [torch.ones(5), torch.ones(0, 2), torch.eye(3).long(), torch.eye(3).log(), [[0.0, 1.0]]]
)
def test_bad_rows_are_refused(z):
    with pytest.raises((TypeError, ValueError), match="z must"):
        ShapeLoss((1, 0))(z)


@pytest.mark.parametrize(
    "name",
    [
        "Close a C",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("Join three blobs", "Fill a ring")),
    ],
)
def test_it_reshapes_an_autoencoders_latent_space(name):
    task = shaping.TASKS[name]
    model = shaping.pretrained(task, seed=0)
    assert model.judged().betti != task.betti
    model.fit(shaping.SHAPING_STEPS, shaping.WEIGHT)
    verdict = model.judged()
    assert verdict.betti[0] == task.betti[0]
    # Loops are judged by how long they last: one of sampling's brief ones may happen to span the radius.
    assert verdict.loop > 0.5 if task.betti[1] else verdict.loop < shaping.RADIUS
    assert verdict.unexplained_variance < 0.01

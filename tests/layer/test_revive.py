"""Charts and features that stay alive, and a shape that lasts, in a user's own loop."""

import copy

import pytest
import torch
from torch import nn

from benchmarks.models.own_loop import N_CHARTS, classifier, torus_readings
from fastatlas import AtlasAutoencoder, Cover, atlas_loss
from tests.layer.helpers import ring, take_steps


def arc(start, end, n_rows=1000):
    angle = torch.linspace(start, end, n_rows)
    return torch.stack([angle.cos(), angle.sin(), (2 * angle).sin()], 1)


def stranded(gate="distance", **options):
    """Placed on one stretch of a curve, and a sample of another, which leaves most charts without rows."""
    layer, x = (
        AtlasAutoencoder(
            3, 24, 1, gate="distance" if gate == "offsets" else gate, decoder_activation="identity", **options
        ),
        arc(0, 3),
    )
    cover = Cover(x[::42], 0.01, torch.full((24,), 50.0)) if gate == "offsets" else None
    layer.initialize(x, cover=cover)
    return layer, arc(2, 5)


def error(layer, x):
    return float(atlas_loss(x, layer(x, return_details=True)).reconstruction.detach())


def live(layer, x):
    return len(layer.route(x).main.unique())


@pytest.mark.parametrize("top_k", [None, 2])
@pytest.mark.parametrize("gate", ["distance", "linear", "offsets"])
def test_dead_charts_go_where_the_error_is(gate, top_k):
    layer, x = stranded(gate, top_k=top_k)
    before, was_live = error(layer, x), live(layer, x)
    assert layer.revive(x) >= 12
    assert live(layer, x) >= was_live + 8 and error(layer, x) < before / 5


def test_a_healthy_layer_is_left_alone():
    layer, _ = stranded(track_overlap=True)
    before = copy.deepcopy(layer.state_dict())
    assert layer.revive(arc(0, 3)) == 0
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.SGD])
def test_only_what_moved_loses_its_past(kind):
    layer, x = stranded(track_overlap=True)
    optimizer = kind(layer.parameters(), 1e-5, **({} if kind is torch.optim.Adam else {"momentum": 0.9}))
    atlas_loss(arc(0, 3), layer(arc(0, 3), return_details=True)).total.backward()
    optimizer.step()
    old, old_optimizer = copy.deepcopy((layer, optimizer))
    count = layer.revive(x, optimizer=optimizer)
    moved = (layer.gate.centres != old.gate.centres).any(1)
    assert moved.sum() == count > 0
    for weight, old_weight in zip(layer.parameters(), old.parameters(), strict=True):
        assert torch.equal(weight[~moved], old_weight[~moved]) and not weight.grad[moved].any()
        for key in optimizer.state[weight].keys() - {"step"}:
            now, then = optimizer.state[weight][key], old_optimizer.state[old_weight][key]
            expected = then[~moved].mean(0) * (key in ("exp_avg_sq", "square_avg"))
            assert torch.equal(now[~moved], then[~moved])
            torch.testing.assert_close(now[moved], expected.expand_as(now[moved]), rtol=1e-5, atol=0)
    torch.testing.assert_close(layer.overlap.compute(), old.overlap.compute() * ~moved * ~moved[:, None])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_dead_features_come_back_and_a_custom_gate_keeps_its_charts(dtype):
    x = torch.randn(500, 16)
    layer = AtlasAutoencoder(16, 4, 1, gate=nn.Linear(16, 4), n_features=40, feature_k=2)
    layer.initialize(x)
    layer, x = layer.to(dtype), x.to(dtype)
    layer.dictionary.enc_bias.detach()[5:] = -100
    before, mixed = error(layer, x), layer(x, features=False)
    assert layer.revive(x) == 35
    assert len(layer.features(x)[1].unique()) == 40 and error(layer, x) < 0.9 * before
    assert torch.equal(layer(x, features=False), mixed)


def test_it_depends_on_its_seed_alone():
    first, x = stranded(n_features=64, feature_k=1)
    second, before = copy.deepcopy(first), torch.get_rng_state()
    first.revive(x, seed=4)
    with torch.autocast("cpu"):
        second.revive(x.view(10, 100, 3), seed=4)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), before) and first.training


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sample": torch.ones(50, 4)}, "sample must have shape"),
        ({"sample": arc(2, 5, 10)}, "at least n_charts = 24 rows"),
        ({"sample": arc(2, 5).sqrt()}, "sample must be finite"),
        ({"sample": arc(2, 5) * 1e30}, "must give finite rows"),
        ({"sample": arc(2, 5), "optimizer": "adam"}, "optimizer must be"),
    ],
)
def test_bad_input_changes_nothing(arguments, message):
    layer, _ = stranded(n_features=8, feature_k=2)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises((TypeError, ValueError), match=message):
        layer.revive(**arguments)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
def test_most_charts_in_a_classifier_stay_alive():
    run = classifier(seed=7, revive_every=100)
    assert run["live"] >= N_CHARTS / 2 and run["accuracy"] > 0.9


@pytest.mark.slow
def test_training_does_not_erode_a_thinly_sampled_torus():
    assert set(torus_readings(seed=7)) == {(1, 2, 1)}


def trained_on_a_ring(**options):
    x = ring(4000)
    layer = AtlasAutoencoder(3, 24, 1, **options)
    layer.initialize(x)
    take_steps(layer, torch.optim.SGD(layer.parameters(), 1e-3), x[torch.randperm(4000)].split(500))
    return layer, x


@pytest.mark.parametrize("top_k", [None, 1, 4])
def test_what_training_uses_stays_though_the_sample_lacks_it(top_k):
    layer, x = trained_on_a_ring(top_k=top_k)
    assert layer.revive(x[:1000]) == 0
    with pytest.raises(ValueError, match="at least 192 rows to tell what is dead, got 100"):
        layer.revive(x[::40])

    loaded = AtlasAutoencoder(3, 24, 1, top_k=top_k)
    loaded.load_state_dict(layer.state_dict())
    assert loaded.revive(x[:1000]) == 0


@pytest.mark.parametrize("top_k", [None, 4])
def test_a_chart_dies_once_the_rows_that_count_have_long_left_it(top_k):
    layer, x = trained_on_a_ring(top_k=top_k)
    first_quarter = torch.arange(4000) < 1000
    for _ in range(2):
        layer(x, first_quarter)
    assert layer.revive(x[:1000]) == 0
    for _ in range(3):
        layer(x, first_quarter)
        with torch.no_grad():
            layer(x)  # scoring is no training
    assert layer.revive(x[:1000]) >= 12


def test_a_rare_feature_stays_and_a_dead_one_moves():
    layer = AtlasAutoencoder(8, 1, 1, n_features=8, feature_k=2, decoder_activation="identity")
    x = torch.randn(10_000, 8) * torch.tensor([1, 1, 1, 1, 1, 1, 0.01, 0.01])
    layer.initialize(x)
    layer.dictionary.enc_weight.detach().copy_(torch.eye(8))
    layer.dictionary.enc_bias.detach()[6:] = -1
    x[-1, 6] = 50  # one row in 10,000
    for expected in (0, 0, 0, 0, 1):
        layer(x)
        assert layer.revive(x[:1000]) == expected
    assert torch.equal(layer.dictionary.enc_weight[6], torch.eye(8)[6])


@pytest.mark.parametrize("given", ["none", "another"])
def test_the_optimizer_is_found_if_it_is_not_given(given):
    results = []
    for passed in (True, False):
        torch.manual_seed(0)
        layer, x = stranded()
        optimizer = torch.optim.Adam(layer.parameters())
        take_steps(layer, optimizer, [arc(0, 3)])
        other = None if given == "none" else torch.optim.Adam([nn.Parameter(torch.ones(1))])
        assert layer.revive(x, optimizer=optimizer if passed else other) > 0
        results.append(optimizer.state_dict()["state"])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [torch.optim.Adafactor, torch.optim.Rprop, torch.optim.Adamax])
def test_revived_charts_train_on_under_other_optimizers(kind):
    layer, x = stranded()
    optimizer = kind(layer.parameters(), 1e-4)
    take_steps(layer, optimizer, [x])
    layer.revive(x)
    revived = copy.deepcopy(layer)
    take_steps(layer, optimizer, [x] * 3)
    assert error(layer, x) < error(revived, x)

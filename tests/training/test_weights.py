"""`train` never loses weights, and a run's folder never stands in for other work."""

import copy

import pytest
import torch

from fastatlas import AtlasAutoencoder, atlas_loss, cache_activations, collect
from tests.training.helpers import DIM, Crash, blank, circle, crash_at, quick, same

X = circle(600)


def new():
    """Unlike `blank`, with other random weights each time."""
    return AtlasAutoencoder(DIM, 8, 1, top_k=2, track_overlap=True)


def pretrained(seed):
    quick(layer := new(), circle(300, seed), steps=3)
    return layer


def test_a_layer_that_was_trained_without_initialize_is_trained_on():
    layer = AtlasAutoencoder(DIM, 8, 1, decoder_activation="identity")
    atlas_loss(X, layer(X, return_details=True)).total.backward()
    torch.optim.SGD(layer.parameters(), lr=1e-3).step()
    before = copy.deepcopy(layer.state_dict())
    quick(layer, X, steps=2, lr=1e-6)
    torch.testing.assert_close(layer.state_dict(), before, atol=1e-5, rtol=0)


def test_a_pretrained_layer_learns_rows_below_its_frame_and_keeps_its_weights():
    layer, lower = pretrained(1), X - 0.5 * torch.eye(DIM)[4]
    before = layer(X)
    quick(layer, lower, steps=1, lr=1e-9)
    torch.testing.assert_close(layer(X), before)
    quick(layer, lower, steps=80, lr=0.02)
    assert (layer(lower) - lower).square().sum(1).mean() < 0.01


def test_a_finished_run_is_loaded_only_into_a_layer_that_loses_nothing(tmp_path):
    start = pretrained(1)
    steps = quick(finished := copy.deepcopy(start), X, checkpoint_dir=tmp_path).steps
    for other in (pretrained(2), new()):
        before = copy.deepcopy(other)
        with pytest.raises(ValueError, match="started from another layer"):
            quick(other, X, checkpoint_dir=tmp_path)
        assert same(other, before)
    for layer in (start, finished, AtlasAutoencoder.from_pretrained(next(tmp_path.iterdir()))):
        assert quick(layer, X, checkpoint_dir=tmp_path).resumed_from == steps
        assert same(layer, finished) and not layer.training
    quick(finished, X, steps=2)
    with pytest.raises(ValueError, match="started from another layer"):
        quick(finished, X, checkpoint_dir=tmp_path)


def test_an_interrupted_run_resumes_in_the_same_object_or_a_new_one(tmp_path):
    quick(unbroken := new(), X)
    saving = {"checkpoint_dir": tmp_path, "checkpoint_every": 4, "log_every": 1}
    with pytest.raises(Crash):
        quick(new(), X, on_log=crash_at(6), **saving)
    with pytest.raises(Crash):
        quick(layer := new(), X, on_log=crash_at(11), **saving)
    quick(trained_since := copy.deepcopy(layer), X, steps=1)
    with pytest.raises(ValueError, match="started from another layer"):
        quick(trained_since, X, **saving)
    assert quick(layer, X, **saving).resumed_from == 8 and same(layer, unbroken)


@pytest.mark.parametrize("form", [lambda rows: rows, lambda rows: iter(rows.split(70))])
def test_a_run_is_known_by_every_row(form, tmp_path):
    steps = quick(new(), form(X), checkpoint_dir=tmp_path).steps
    edited = X.clone()
    edited[555, 3] += 0.1
    swapped = X[[*range(400), 401, 400, *range(402, 600)]]
    for rows in (edited, swapped, X[:-1], torch.cat([X, X[:1]])):
        with pytest.raises(ValueError, match=r"on other data|with rows = "):
            quick(new(), form(rows), checkpoint_dir=tmp_path)
    rounded_otherwise = X.nextafter(X + 1)
    assert quick(new(), form(rounded_otherwise), checkpoint_dir=tmp_path).resumed_from == steps


def test_data_far_from_the_origin_is_told_apart(tmp_path):
    steps = quick(new(), X + 30_000, checkpoint_dir=tmp_path).steps
    with pytest.raises(ValueError, match="on other data"):
        quick(new(), circle(600, seed=1) + 30_000, checkpoint_dir=tmp_path)
    assert quick(new(), X.double() + 30_000, checkpoint_dir=tmp_path).resumed_from == steps


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_an_unfinished_run_allows_for_a_models_16_bits(is_cached, dtype, tmp_path):
    def activations(gain):
        model = torch.nn.Linear(DIM, DIM, bias=False, dtype=dtype)
        model.weight.data.copy_(gain * torch.eye(DIM))
        batches = (X - 3).to(dtype).split(200)
        if is_cached:
            return cache_activations(model, "", batches, tmp_path / str(gain))
        return collect(model, "", batches)

    saving = {"checkpoint_dir": tmp_path / "run", "checkpoint_every": 4, "log_every": 5}
    with pytest.raises(Crash):
        quick(new(), activations(1), on_log=crash_at(5), **saving)
    if dtype == torch.float32:
        with pytest.raises(ValueError, match="on other data"):
            quick(new(), activations(1.01), **saving)
    gain = 1 if dtype == torch.float32 else 1.01
    result = quick(new(), activations(gain), **saving)
    assert result.resumed_from == 4
    assert quick(new(), activations(gain), **saving).resumed_from == result.steps
    with pytest.raises(ValueError, match="on other data"):
        quick(new(), activations(1.02), **saving)


def test_a_custom_gates_weights_are_never_overwritten(tmp_path):
    def with_gate(gate):
        return AtlasAutoencoder(DIM, 8, 1, gate=copy.deepcopy(gate))

    first, second = torch.nn.Linear(DIM, 8), torch.nn.Linear(DIM, 8)
    steps = quick(with_gate(first), X, checkpoint_dir=tmp_path).steps
    with pytest.raises(ValueError, match="other weights in its custom gate"):
        quick(layer := with_gate(second), X, checkpoint_dir=tmp_path)
    assert torch.equal(layer.gate.weight, second.weight)
    assert quick(with_gate(first), X, checkpoint_dir=tmp_path).resumed_from == steps


@pytest.mark.parametrize("in_own_loop", [False, True])
def test_a_pretrained_chart_for_rare_rows_is_not_revived_away(in_own_loop):
    rare_row = X[:1] + 3 * torch.eye(DIM)[4]
    (source := new()).initialize(torch.cat([X, rare_row + 0.01 * X[:100]]))
    (layer := new()).load_state_dict(source.state_dict())
    rows = torch.cat([circle(20_000), rare_row])
    if in_own_loop:
        layer(rows[:2000])
        assert layer.revive(X) == 0
    else:
        quick(layer, rows, steps=30)
    assert (layer(rare_row) - rare_row).norm() < 0.3


def test_reviving_in_on_log_leaves_the_optimizer_alone():
    (expected := new()).initialize(X)
    expected.gate.centres.data[:2] += 10
    layer, n_moved = copy.deepcopy(expected), []
    quick(expected, X, revive_every=0)
    quick(layer, X, revive_every=0, log_every=4, on_log=lambda log: n_moved.append(layer.revive(X[:100] + 3)))
    assert any(n_moved) and same(layer, expected)


@pytest.mark.parametrize(
    "meddle",
    [
        lambda layer: layer(X).sum().backward(),
        lambda layer: layer.train()(X + 1),
        lambda layer: layer.state_dict(),
        lambda layer: layer.initialize(X + 1),
        lambda layer: layer.gate.requires_grad_(False),
        lambda layer: layer.bfloat16(),
        lambda layer: layer.register_forward_pre_hook(lambda _, inputs: (2 * inputs[0],)),
        lambda layer: setattr(layer, "top_k", 1),
    ],
)
def test_what_on_log_does_is_undone(meddle):
    quick(expected := blank(), X[:300])
    quick(layer := blank(), X[:300], log_every=4, on_log=lambda log: meddle(layer))
    assert same(layer, expected) and layer.top_k == 2


def test_scoring_rows_afterwards_leaves_the_overlaps_alone():
    quick(layer := new(), X, steps=3)
    before = layer.overlap.compute()
    layer(torch.randn(50, DIM))
    assert torch.equal(layer.overlap.compute(), before)


def test_float16_learns_as_float32_does_and_resumes(tmp_path):
    rows = 10_000 * torch.randn(512, DIM, generator=torch.Generator().manual_seed(0))
    options = {"steps": 20, "batch_size": 512, "lr": 0.01, "log_every": 5}
    plain = quick(blank(), rows, **options).history
    with torch.autocast("cpu", torch.float16):
        narrow = quick(unbroken := blank(), rows, **options).history
        options |= {"checkpoint_dir": tmp_path, "checkpoint_every": 7}
        with pytest.raises(Crash):
            quick(blank(), rows, on_log=crash_at(10), **options)
        quick(layer := blank(), rows, **options)
        with pytest.raises(ValueError, match=r"must fit float16.*bfloat16"):
            quick(blank(), 10 * rows)
    assert narrow[-1]["reconstruction"] == pytest.approx(plain[-1]["reconstruction"], rel=0.1)
    assert same(layer, unbroken)


def test_a_rare_feature_is_not_revived_away():
    generator = torch.Generator().manual_seed(0)
    rows = torch.nn.functional.pad(torch.randn(4000, 2, generator=generator), (0, 2))
    rows[::2000, 3] = 3
    layer = AtlasAutoencoder(4, 1, 1, n_features=3, feature_k=2, decoder_activation="identity")
    layer.initialize(rows)
    with torch.no_grad():
        layer.dictionary.enc_weight[0] = layer.dictionary.dec_weight[0] = torch.eye(4)[3]
        layer.dictionary.enc_bias[0] = -1
    quick(layer, rows, steps=100, batch_size=100, sample_rows=20)
    assert layer.dictionary.dec_weight[0, 3] > 0.9


@pytest.mark.parametrize("top_k", [1, 2])
def test_the_logged_shape_is_true_for_a_small_top_k(top_k):
    log = quick(AtlasAutoencoder(DIM, 16, 1, top_k=top_k), circle(2000), steps=5, sample_rows=2000).history[
        -1
    ]
    assert (log["b0"], log["b1"], log["b2"]) == (1, 1, 0)

import copy
import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastatlas
from benchmarks.memory import peak_bytes
from fastatlas import AtlasAutoencoder, train
from tests.training.helpers import DIM, blank, circle, quick, same

X = circle(1000)


def test_one_pass_of_a_generator_learns_a_circle_with_the_defaults(capsys):
    layer, held_out, logs = AtlasAutoencoder(DIM, 16, 1).eval(), circle(500, seed=999), []
    batches = (circle(1000, seed) for seed in range(100))
    result = train(layer, batches, validation=iter([held_out]), on_log=logs.append)
    assert (result.rows, result.steps, result.resumed_from) == (100_000, 391, 0)
    assert list(result.history) == logs == json.loads(json.dumps(logs))
    first, last = logs[0], logs[-1]
    assert (first["step"], last["step"], last["dead_share"]) == (0, 391, 0)
    assert (last["b0"], last["b1"], last["b2"]) == (1, 1, 0)
    error = (layer(held_out).detach() - held_out).square().sum() / (
        held_out - held_out.mean(0)
    ).square().sum()
    assert last["validation_unexplained_variance"] == pytest.approx(float(error), rel=1e-4)
    assert error < 1.1 * (DIM - 1) * 0.02**2  # the noise across the circle
    assert last["lr"] < 0.01 * max(log["lr"] for log in logs)
    assert "Training" in capsys.readouterr().err and not layer.training


def test_it_is_torchs_adam_on_the_loss():
    layer = AtlasAutoencoder(DIM, 8, 1, dtype=torch.float64)
    x = X[:100].double()
    layer.initialize(x)
    for weight in layer.parameters():  # off the local PCA, where some gradients are only rounding
        weight.data += 0.05 * torch.randn_like(weight)
    plain = copy.deepcopy(layer)
    quick(layer, x, steps=32, batch_size=100, lr=0.01, revive_every=0, entropy_weight=0.01)
    optimizer = torch.optim.Adam(plain.parameters(), betas=(0.9, 0.99), eps=1e-10)
    for step in range(32):
        optimizer.param_groups[0]["lr"] = 0.01 * min((step + 1) / 2, 1) * math.cos(math.pi * step / 64) ** 2
        optimizer.zero_grad()
        loss = fastatlas.atlas_loss(x, plain(x, return_details=True), chart_weight=0.1, entropy_weight=0.01)
        (loss.total / plain.scale**2).backward()
        optimizer.step()
    torch.testing.assert_close(layer.state_dict(), plain.state_dict())


def batches_seen(data, **options):
    layer, seen = AtlasAutoencoder(1, 1, 1), []
    layer.initialize(torch.arange(4.0)[:, None])
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][:, 0].long()))
    result = quick(layer, data, sample_rows=0, **options)
    assert (result.steps, result.rows) == (len(seen), sum(map(len, seen)))
    return seen


@pytest.mark.slow
@given(st.integers(1, 400), st.integers(1, 90), st.integers(5, 50), st.integers(1, 300))
def test_a_pass_takes_each_row_once_however_it_comes(n_rows, piece, batch_size, buffer_rows):
    rows = torch.randperm(n_rows, generator=torch.Generator().manual_seed(0))[:, None]
    whole, listed, split, one = (
        batches_seen(data, batch_size=batch_size, buffer_rows=buffer_rows)
        for data in (rows, rows.split(piece), iter(rows.split(piece)), iter([rows]))
    )
    for seen in (whole, split):
        assert torch.equal(torch.cat(seen).sort().values, torch.arange(n_rows))
        assert len(seen) == math.ceil(n_rows / batch_size) and max(map(len, seen)) <= batch_size
    assert torch.equal(torch.cat(split), torch.cat(one)) and torch.equal(torch.cat(listed), torch.cat(whole))


def test_sorted_rows_are_mixed_and_each_pass_anew():
    rows = torch.arange(20_003)[:, None]
    seen = batches_seen(rows, batch_size=500, buffer_rows=4000, steps=82)
    passes = torch.cat(seen).view(2, -1)
    assert torch.equal(passes.sort().values, rows.T.expand(2, -1)) and not torch.equal(*passes)
    assert min(batch.float().std() for batch in seen) > 0.85 * rows.float().std()
    streamed = batches_seen(iter(rows.split(100)), batch_size=500, buffer_rows=4000)
    assert min(batch.float().std() for batch in streamed) > 0.85 * rows.float().std()


@pytest.mark.slow
def test_every_container_gives_the_same_layer(tmp_path):
    np.save(tmp_path / "rows.npy", X)
    cache = fastatlas.cache_activations(nn.Identity(), "", X.split(90), tmp_path / "cache", shard_bytes=9000)

    def leaking(mode):
        with mode():
            yield from (batch + 0 for batch in X.split(77))

    tables = [X.double().numpy(), X.view(10, 100, DIM), pd.DataFrame(X), sparse.csr_array(X), cache]
    tables += [np.load(tmp_path / "rows.npy", mmap_mode="r"), X.clone().requires_grad_(), X.split(77)]
    streams = [iter(X.split(77)), leaking(torch.no_grad), leaking(torch.inference_mode)]
    for first, others in ((X, tables), (DataLoader(TensorDataset(X), 77), streams)):
        quick(expected := blank(), first)
        for data in others:
            quick(layer := blank(), data)
            assert same(layer, expected)
    quick(layer := blank(), iter(X.split(77)), seed=1)
    assert not same(layer, expected)


@pytest.mark.parametrize("gate", ["distance", "dropout"])
def test_neither_watching_nor_the_callers_state_changes_the_result(gate, tmp_path, capsys):
    loader = DataLoader(TensorDataset(X), 64, shuffle=True)
    quick(expected := blank(gate=gate), loader, steps=40)
    layer = blank(gate=gate)
    layer.gate.eval()
    before = torch.manual_seed(5).get_state()
    with torch.inference_mode():
        quick(layer, loader, steps=40, validation=X, log_every=3, checkpoint_dir=tmp_path, checkpoint_every=9)
    assert same(layer, expected) and not any(module.training for module in layer.modules())
    assert torch.equal(torch.get_rng_state(), before) and capsys.readouterr() == ("", "")


def test_it_trains_under_autocast():
    layer = blank(gate="dropout")
    with torch.autocast("cpu", torch.bfloat16):
        history = quick(layer, X, steps=60, lr=0.02).history
    assert history[-1]["reconstruction"] < 0.5 * history[0]["reconstruction"]


def test_dead_charts_are_revived_unless_something_is_frozen():
    layer = blank(n_features=None, feature_k=None)
    layer.initialize(X)
    layer.gate.centres.data[:6] += 10
    frozen, left = copy.deepcopy(layer), copy.deepcopy(layer)
    frozen.gate.requires_grad_(False)
    centres, charts = frozen.gate.centres.clone(), frozen.enc_weight.clone()
    assert [log["dead_share"] for log in quick(layer, X, log_every=99).history] == [0.5, 0]
    assert quick(left, X, revive_every=0).history[-1]["dead_share"] == 0.5
    quick(frozen, X)
    assert torch.equal(frozen.gate.centres, centres) and not torch.equal(frozen.enc_weight, charts)


@pytest.mark.parametrize(("data", "sample_rows"), [(X, 11), (X[:11], 256), (X[:1].repeat(50, 1), 256)])
def test_a_sample_that_can_place_no_chart_revives_none(data, sample_rows):
    (layer := blank()).initialize(X)
    quick(left := copy.deepcopy(layer), data, steps=20, sample_rows=sample_rows, revive_every=0)
    assert quick(layer, data, steps=20, sample_rows=sample_rows).steps == 20 and same(layer, left)


def test_features_keep_unit_length_unless_they_are_frozen():
    quick(layer := blank(), X, lr=0.05)
    decoder = layer.dictionary.dec_weight
    torch.testing.assert_close(decoder.norm(dim=1), torch.ones(16))
    before = decoder.requires_grad_(False).mul_(2).clone()
    quick(layer, X)
    assert torch.equal(decoder, before)


def test_steps_end_an_endless_stream_and_a_short_one_warns():
    assert quick(blank(), iter(lambda: [X], None), steps=9).steps == 9
    for short in (iter([X]), fastatlas.collect(nn.Identity(), "", iter([X]))):
        with pytest.warns(UserWarning, match="ends after 32 of 50 steps") as caught:
            assert quick(blank(), short, steps=50).rows == 1000
        assert Path(caught[0].filename).name == "helpers.py"


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
@pytest.mark.slow
def test_memory_is_bounded():
    layer, x = AtlasAutoencoder(256, 2, 1), torch.randn(2000, 256)
    quick(layer, x)
    options = {"batch_size": 1000, "buffer_rows": 4000, "log_every": 100}
    assert peak_bytes(lambda: quick(layer, (x + 0 for _ in range(150)), **options), "cpu") < 0.15 * 300e6


def test_rows_that_run_out_on_a_second_pass():
    class Once:
        batches = iter([X])

        def __iter__(self):
            return self.batches

    with pytest.raises(ValueError, match="re-iterable to last 50 steps, got no rows on pass 2"):
        quick(blank(), Once(), steps=50)


def spoilt(value):
    rows = X.clone()
    rows[917, 2] = value
    return rows


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        (spoilt(torch.nan), {}, ValueError, "^data must be finite.* nan at row 917, column 2"),
        (X, {"validation": [spoilt(-torch.inf)]}, ValueError, "^validation data.* -inf at row 917"),
        (X, {"validation": []}, ValueError, "^validation data must have at least one row"),
        ([X[:9], X[:, :2]], {}, ValueError, r"D = 5 in every batch, got shape \[1000, 2\]"),
        (X[:, :2], {}, ValueError, "D = 5"),
        (iter(()), {}, ValueError, "at least one row"),
        (X[:0], {"steps": 3}, ValueError, "at least one row"),
        (X[:5], {}, ValueError, "at least n_charts = 12 rows"),
        ("folder", {}, TypeError, "got str"),
        ([(X, X)], {}, TypeError, "labels"),
        (X, {"steps": 0}, ValueError, "steps must be at least 1"),
        (X, {"batch_size": 2.5}, TypeError, "batch_size must be an integer"),
        (X, {"seed": None}, TypeError, "seed must be an integer"),
        (X, {"lr": 0}, ValueError, "lr must be finite and above 0"),
        (X, {"lr": "1e-3"}, TypeError, "lr must be a number"),
        (X, {"on_log": []}, TypeError, "on_log must be a function"),
        (X, {"checkpoint_every": 5}, ValueError, "needs a checkpoint_dir"),
        (X, {"checkpoint_dir": __file__}, NotADirectoryError, "checkpoint_dir must be a directory"),
    ],
)
def test_bad_input_changes_nothing(data, options, error, message):
    layer = blank()
    with pytest.raises(error, match=message):
        quick(layer, data, **options)
    assert same(layer, blank())


def test_layers_that_cannot_be_trained():
    gate_frozen = blank()
    gate_frozen.gate.requires_grad_(False)
    for layer, message in [
        (nn.Linear(DIM, DIM), "must be an AtlasAutoencoder"),
        (blank().bfloat16(), "float32 or float64"),
        (blank(device="meta"), "meta"),
        (blank().requires_grad_(False), "a parameter to train"),
        (gate_frozen, r"initialised before \['gate.centres'\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            quick(layer, X)

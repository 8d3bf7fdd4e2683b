"""Features on the residual, as a part of the layer."""

import copy
import io
import json

import pytest
import torch

from fastatlas import AtlasAutoencoder, Cover, atlas_loss, check_parity
from tests.layer.helpers import (
    CHART_DIM,
    CHARTS,
    DIM,
    assert_near,
    backends,
    formula,
    gradients,
    loss_of,
    make,
    routing,
    rows,
)

FEATURES = {"n_features": 11, "feature_k": 3}


def formula_with_features(layer, x):
    """x_hat and the dense code [..., F] in float64, sharing no code with the library."""
    encoder, bias, decoder = (weight.double() for weight in layer.dictionary.parameters())
    mixed = formula(layer, x)[0]
    code = (((x.double() - mixed) / layer.scale) @ encoder.T + bias).relu()
    code = code * (code >= code.sort(-1).values[..., -layer.feature_k, None])
    return mixed + layer.scale * code @ decoder, code


def assert_is_the_formula(layer, x):
    x, upstream = x.requires_grad_(), torch.randn_like(x)
    (expected, code), x_hat = formula_with_features(layer, x), layer(x)
    assert_near(x_hat, expected)
    assert_near(*(gradients((each * upstream).sum(), layer, x) for each in (x_hat, expected)))
    values, indices = layer.features(x)
    assert_near(torch.zeros_like(code).scatter(-1, indices, values.double()), code)
    assert (values.diff() <= 0).all()


@backends
@routing
def test_values_and_gradients(backend, top_k):
    assert_is_the_formula(make(top_k=top_k, backend=backend, **FEATURES), rows(4, 9))


@pytest.mark.slow
def test_on_triton(triton_target):
    layer = make(top_k=2, **FEATURES).to(triton_target.device)
    layer.backend = "triton"
    assert_is_the_formula(layer, rows(2, 9).to(triton_target.device))


@routing
def test_the_charts_and_w_are_those_of_a_layer_without(top_k):
    layer, plain = (make(top_k=top_k, track_overlap=True, **options) for options in (FEATURES, {}))
    plain.load_state_dict(layer.state_dict(), strict=False)
    x = rows(30)
    ours, theirs = (each(x, return_details=True) for each in (layer, plain))
    torch.testing.assert_close(ours[1:], theirs[1:], rtol=0, atol=0)
    layer.features(rows(5, seed=1))
    assert torch.equal(layer.overlap.compute(), plain.overlap.compute())
    assert torch.equal(layer(x, features=False), plain(x)) and not torch.equal(layer(x), plain(x))


@backends
def test_nothing_in_a_masked_row_counts(backend):
    layer, x, mask = make(backend=backend, **FEATURES), rows(12), torch.arange(12) % 3 > 0
    x[0], x[3] = torch.nan, torch.inf
    torch.testing.assert_close(layer(x, mask)[~mask], x[~mask], rtol=0, atol=0, equal_nan=True)
    assert not layer.features(x, mask)[0][~mask].any()
    assert_near(gradients(loss_of(layer, x, mask), layer), gradients(loss_of(layer, x[mask]), layer))
    assert all(grad.isfinite().all() for grad in gradients(layer(x, mask).square().sum(), layer))


@pytest.mark.parametrize("mode", ["autocast", "bfloat16"])
def test_16_bits(mode):
    layer, x = make(top_k=2, **FEATURES), rows(200)
    expected = layer(x)
    if mode == "bfloat16":
        layer, x = layer.bfloat16(), x.bfloat16()
    with torch.autocast("cpu", enabled=mode == "autocast"):
        output = layer(x, return_details=True)
    assert output.x_hat.dtype == torch.bfloat16
    assert_near(output.x_hat, expected, 0.05)
    grads = gradients(atlas_loss(x, output).total, layer)
    assert all(grad.dtype == layer.enc_weight.dtype and grad.isfinite().all() for grad in grads)


@backends
@pytest.mark.slow
def test_one_graph_serves_every_length(backend):
    torch.compiler.reset()
    layer = make(top_k=2, track_overlap=True, backend=backend, **FEATURES)
    compiled = torch.compile(copy.deepcopy(layer), fullgraph=True, dynamic=True, backend="aot_eager")
    for n_rows in (19, 23):
        x = rows(n_rows)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_near(*(gradients(loss_of(each, x, x[:, 0] < 0), each) for each in (compiled, layer)))


def test_vmap_takes_the_reference():
    layer, x = make(**FEATURES), rows(3, 4)
    assert_near(torch.vmap(layer)(x), layer(x))


def test_meta_construction(poisoned_memory):
    layer = AtlasAutoencoder(DIM, CHARTS, CHART_DIM, device="meta", **FEATURES)
    assert not layer.initialized
    layer.to_empty(device="cpu").reset_parameters()
    assert not layer.initialized and layer.eval()(rows(5)).isfinite().all()


def test_initialize_depends_on_its_seed_alone():
    first, second = (AtlasAutoencoder(DIM, CHARTS, CHART_DIM, **FEATURES) for _ in range(2))
    before = torch.get_rng_state()
    for layer in (first, second):
        layer.initialize(rows(50), seed=3)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert first.initialized and torch.equal(torch.get_rng_state(), before)


def test_normalize_features():
    layer = make(**FEATURES)
    decoder = layer.dictionary.dec_weight.detach()
    decoder[0] = 0
    expected = torch.nn.functional.normalize(decoder)
    layer.normalize_features()
    torch.testing.assert_close(decoder, expected)


def test_check_parity_covers_them():
    errors = check_parity(make(top_k=2, **FEATURES), rows(20)).errors["cpu"]
    assert "dictionary.dec_weight.grad" in errors and max(errors.values()) < 1e-4


@pytest.mark.parametrize(
    ("options", "offsets", "version"),
    [({}, False, 1), (FEATURES, False, 2), ({}, True, 2), (FEATURES, True, 2)],
)
def test_a_checkpoint_takes_the_lowest_version_that_holds_it(options, offsets, version, tmp_path):
    layer, x, pickled = make(**options), rows(40), io.BytesIO()
    layer.initialize(x, cover=Cover(x[:CHARTS], 9.0, torch.randn(CHARTS) if offsets else None))
    layer.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["format_version"], "n_features" in config) == (version, version == 2)
    torch.save(layer, pickled)
    pickled.seek(0)
    for loaded in (AtlasAutoencoder.from_pretrained(tmp_path), torch.load(pickled, weights_only=False)):
        assert torch.equal(loaded(x), layer(x)) and loaded.initialized
        assert (loaded.n_features, loaded.feature_k) == (options.get("n_features"), options.get("feature_k"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_features": 4}, "given together, got 4 and None"),
        ({"feature_k": 4}, "given together, got None and 4"),
        ({"n_features": 0, "feature_k": 0}, "n_features must be at least 1"),
        ({"n_features": 4, "feature_k": 1.5}, "feature_k must be an integer"),
        ({"n_features": 4, "feature_k": 5}, "feature_k must be at most n_features = 4"),
    ],
)
def test_bad_sizes_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(**options)


def test_a_layer_without_features_says_so():
    with pytest.raises(ValueError, match="needs a layer with n_features"):
        make().features(rows(3))

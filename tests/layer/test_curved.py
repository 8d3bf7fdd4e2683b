"""Curved charts: a layer with `hidden_dim`."""

import copy
import io
import json

import pytest
import torch

import fastatlas
from benchmarks.models import curved_charts
from fastatlas import AtlasAutoencoder
from tests.layer.helpers import (
    CHART_DIM,
    CHARTS,
    DIM,
    assert_near,
    backends,
    dense_alpha,
    formula,
    gates,
    gradients,
    loss_of,
    make,
    ring,
    routing,
    rows,
    take_steps,
    unexplained,
)
from tests.training.helpers import Crash, blank, circle, crash_at, quick, same

HIDDEN = 7


def curved(*args, **options):
    return make(*args, hidden_dim=HIDDEN, **options)


def true_loss(layer, x):
    x_hat, _, error, entropy = formula(layer, x)
    return ((x_hat - x).square().sum(-1) + error + 0.3 * entropy).mean()


@backends
@routing
@pytest.mark.parametrize("activation", ["relu", "identity"])
@pytest.mark.parametrize(("gate", "placed"), [("distance", True), ("custom", True), ("linear", False)])
def test_values_and_gradients_follow_the_formula(backend, top_k, activation, gate, placed):
    layer = curved(gate, placed, top_k=top_k, decoder_activation=activation, backend=backend)
    x = (rows(3, 11) if placed else rows(3, 11).abs()).requires_grad_()
    output = layer(x, return_details=True)
    assert_near([output.x_hat, dense_alpha(output), output.chart_error], formula(layer, x)[:3])
    assert_near(gradients(loss_of(layer, x), layer, x), gradients(true_loss(layer, x), layer, x))
    with torch.no_grad():
        assert_near(layer.eval()(x), output.x_hat)


@backends
@routing
@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 1, 3)])
def test_any_leading_dimensions(backend, top_k, leading):
    layer, x = curved(top_k=top_k, backend=backend), rows(*leading)
    assert_near(layer(x), formula(layer, x)[0])
    assert all(gradient.isfinite().all() for gradient in gradients(loss_of(layer, x), layer))


@backends
@pytest.mark.parametrize("n_rows", [1, 2, 3])  # around as many (row, chart) pairs as there are charts
def test_a_few_routed_rows(backend, n_rows):
    layer, x = curved(top_k=2, backend=backend), rows(n_rows).requires_grad_()
    assert_near(layer(x), formula(layer, x)[0])
    assert_near(gradients(loss_of(layer, x), layer, x), gradients(true_loss(layer, x), layer, x))
    with torch.autocast("cpu"):
        x_hat = layer(x)
    assert_near(x_hat, formula(layer, x)[0], 4 * torch.finfo(torch.bfloat16).eps)


@backends
@routing
def test_masked_rows_pass_through_and_reach_no_gradient(backend, top_k):
    layer, x = curved(top_k=top_k, backend=backend), rows(20)
    mask = torch.arange(20) % 3 > 0
    x[0], x[3] = torch.nan, 1e30
    torch.testing.assert_close(layer(x, mask)[~mask], x[~mask], rtol=0, atol=0, equal_nan=True)
    assert_near(gradients(loss_of(layer, x, mask), layer), gradients(true_loss(layer, x[mask]), layer))


@gates
def test_initialize_leaves_it_flat_and_depends_on_the_seed_alone(gate):
    flat, layer, x = make(gate, placed=False), curved(gate, placed=False), rows(200)
    flat.initialize(x, seed=3)
    layer.initialize(x, seed=3)
    assert_near(layer(x), flat(x))

    twin = copy.deepcopy(layer)
    twin.hidden_weight.data += 1
    random_state = torch.get_rng_state()
    twin.initialize(x, seed=3)
    torch.testing.assert_close(twin.state_dict(), layer.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_hidden_units_start_to_bend_among_their_charts_rows():
    torch.manual_seed(0)
    layer, x = AtlasAutoencoder(3, 6, 1, hidden_dim=16), 1000 * ring(2000)
    layer.initialize(x)
    main = layer.route(x).main
    for chart in range(6):
        centred = layer.encode(x[main == chart], chart) - layer.code_origin[chart]
        is_active = centred @ layer.hidden_weight[chart].T + layer.hidden_bias[chart] > 0
        assert (is_active.any(0) & ~is_active.all(0)).sum() >= 12


@routing
def test_encode_and_decode_make_up_the_mix(top_k):
    layer, x = curved(top_k=top_k), rows(4, 5)
    coordinates = layer.encode(x)
    assert coordinates.shape == (4, 5, CHARTS, CHART_DIM)
    decoded = layer.decode(coordinates, torch.arange(CHARTS))
    x_hat, alpha = formula(layer, x)[:2]
    assert_near((alpha[..., None] * decoded).sum(-2), x_hat)
    assert_near(layer.decode(layer.encode(x, 3), 3), decoded[..., 3, :])
    assert_near(layer.decode(coordinates[0, 0, 3], 3), decoded[0, 0, 3])


def test_steer():
    layer, x = curved(), rows(30)
    main = layer.route(x).main
    own = layer.encode(x, main)
    assert torch.equal(layer.steer(x, main, own), x)
    moved = x + layer.decode(own + 0.3, main) - layer.decode(own, main)
    assert_near(layer.steer(x, main, own + 0.3), moved)


def test_the_analysis_sees_the_decoders_own_values_and_jacobians():
    layer, charts = curved(decoder_activation="identity"), torch.arange(CHARTS)
    assert_near(layer._decoded_origins() * layer.scale + layer.shift, layer.decode(layer.code_origin, charts))
    jacobians = torch.autograd.functional.jacobian(
        lambda coordinates: layer.decode(coordinates, charts).sum(0), layer.code_origin
    )
    assert_near(layer._tangents(charts) * layer.scale, jacobians.transpose(0, 1))


@routing
def test_describe_gives_the_curved_charts_errors(top_k, tmp_path):
    table, ids = rows(40), torch.arange(40).view(4, 10)
    cache = fastatlas.cache_activations(torch.nn.Embedding.from_pretrained(table), "", [ids], tmp_path)
    layer = curved(top_k=top_k, n_features=8, feature_k=2)
    main = formula(layer, table)[1].argmax(1)
    errors = (layer.decode(layer.encode(table, main), main) - table).norm(dim=1).detach()
    description = fastatlas.describe(layer, cache)
    assert len(description.features) == 8
    for chart in main.unique().tolist():
        best = description.charts[chart].examples[0]
        assert best.value == pytest.approx(float(errors[main == chart].min()), rel=1e-4)


@routing
def test_train_takes_features_and_autocast(top_k):
    torch.manual_seed(0)
    layer, x = (
        AtlasAutoencoder(3, 4, 1, hidden_dim=HIDDEN, top_k=top_k, n_features=8, feature_k=1),
        ring(1024),
    )
    with torch.autocast("cpu"):
        history = fastatlas.train(layer, x, steps=30, progress=False).history
    assert history[-1]["unexplained_variance"] < history[0]["unexplained_variance"]
    assert layer.dec_weight[:, :, 1:].flatten(1).any(1).all()  # every chart has bent


@routing
def test_features_code_what_the_curved_charts_leave(top_k):
    layer, x = curved(top_k=top_k, n_features=12, feature_k=3), rows(20)
    mixed = formula(layer, x)[0].float()
    assert_near(layer(x, features=False), mixed)
    values, indices = layer.features(x)
    added = (values[..., None] * layer.dictionary.dec_weight[indices]).sum(1)
    assert_near(layer(x), mixed + layer.scale * added)
    assert all(gradient.any() for gradient in gradients(loss_of(layer, x), layer))


@backends
@routing
@pytest.mark.parametrize("autocast", [True, False])
def test_bfloat16(backend, top_k, autocast):
    layer, x = curved(top_k=top_k, backend=backend), rows(200)
    layer, x = (layer, x) if autocast else (layer.bfloat16(), x.bfloat16())
    with torch.autocast("cpu", enabled=autocast):
        x_hat, loss, steered = layer(x), loss_of(layer, x), layer.steer(x, 1, layer.encode(x, 1))
    eps = torch.finfo(torch.bfloat16).eps
    assert x_hat.dtype == torch.bfloat16 and torch.equal(steered, x)
    assert_near(x_hat, formula(layer, x)[0], 4 * eps)
    assert_near(gradients(loss, layer), gradients(true_loss(layer, x), layer), 16 * eps)


@routing
def test_meta_construction(top_k):
    layer = curved(placed=False, top_k=top_k, device="meta")
    assert layer(torch.empty(3, 4, DIM, device="meta")).shape == (3, 4, DIM)
    for parameter in layer.to_empty(device="cpu").parameters():
        parameter.data.fill_(torch.nan)
    layer.reset_parameters()
    assert_near(layer(rows(20)), formula(layer, rows(20))[0])


@routing
def test_revived_charts_start_flat_again(top_k):
    torch.manual_seed(0)
    layer = AtlasAutoencoder(3, 12, 1, hidden_dim=HIDDEN, top_k=top_k, decoder_activation="identity")
    layer.initialize(ring(600))
    optimizer, x = torch.optim.Adam(layer.parameters()), ring(600, end=0.3)
    take_steps(layer, optimizer, [ring(300), x, x, x])
    before, error_before = layer.row_origin.clone(), unexplained(layer(x), x)

    count = layer.revive(x, optimizer=optimizer)
    moved = (layer.row_origin != before).any(1)
    assert count == moved.sum() > 0 and unexplained(layer(x), x) < error_before
    assert torch.equal(layer.dec_weight[:, :, 1:].flatten(1).any(1), ~moved)
    for parameter in (layer.hidden_weight, layer.hidden_bias):
        assert not optimizer.state[parameter]["exp_avg"][moved].any()


@routing
def test_it_is_saved_and_pickled(top_k, tmp_path):
    layer, x = curved(top_k=top_k, n_features=8, feature_k=2), rows(10)
    layer.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["format_version"], config["hidden_dim"]) == (3, HIDDEN)
    torch.save(layer, pickled := io.BytesIO())
    pickled.seek(0)
    for loaded in (AtlasAutoencoder.from_pretrained(tmp_path), torch.load(pickled, weights_only=False)):
        assert torch.equal(loaded(x), layer(x)) and f"hidden_dim={HIDDEN}" in repr(loaded)


def test_a_run_resumes_bit_for_bit_and_only_with_its_hidden_dim(tmp_path):
    x, options = circle(600), {"steps": 16, "log_every": 4}
    saving = {"checkpoint_dir": tmp_path, "checkpoint_every": 8, **options}
    with pytest.raises(Crash):
        quick(blank(hidden_dim=HIDDEN), x, on_log=crash_at(12), **saving)
    with pytest.raises(ValueError, match=f"with hidden_dim = {HIDDEN}, got None"):
        quick(blank(), x, **saving)
    assert quick(resumed := blank(hidden_dim=HIDDEN), x, **saving).resumed_from == 8
    quick(unbroken := blank(hidden_dim=HIDDEN), x, **options)
    assert same(resumed, unbroken)


@pytest.mark.parametrize(("value", "error"), [(0, ValueError), (2.0, TypeError), (True, TypeError)])
def test_a_bad_hidden_dim_is_refused(value, error):
    with pytest.raises(error, match="hidden_dim must be"):
        fastatlas.AtlasAutoencoder(DIM, CHARTS, CHART_DIM, hidden_dim=value)


@pytest.mark.slow
@routing
def test_one_compiled_graph_serves_every_length(top_k):
    torch.compiler.reset()
    layer = curved(top_k=top_k)
    step = torch.compile(loss_of, fullgraph=True, backend="aot_eager")
    for length in (7, 8, 30):
        x, mask = rows(3, length).requires_grad_(), rows(3, length, seed=1)[..., 0] > -4
        for tensor in (x, mask):
            torch._dynamo.mark_dynamic(tensor, 1)
        with torch.compiler.set_stance("default" if length == 7 else "fail_on_recompile"):
            found, expected = step(layer, x, mask), true_loss(layer, x[mask])
        assert_near([found, *gradients(found, layer, x)], [expected, *gradients(expected, layer, x)])


@pytest.mark.slow
@routing
def test_they_leave_a_tenth_of_the_error_of_flat_charts(top_k):
    training, held_out = curved_charts.bent_torus(82_000, seed=11).split(80_000)
    flat, bent = (
        curved_charts.held_out_errors(training, held_out, 11, chart_dim=2, hidden_dim=width, top_k=top_k)
        for width in (None, 32)
    )
    assert bent["mix"] < flat["mix"] / 10 and bent["main chart"] < flat["main chart"] / 10

"""The layer and its loss compute the method."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fastatlas
from fastatlas import AtlasAutoencoder, atlas_loss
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
    overlap_of,
    routing,
    rows,
)

activations = pytest.mark.parametrize("activation", ["relu", "identity"])


@backends
def test_a_new_layer_is_the_method_to_the_letter(backend):
    layer, x = make("linear", placed=False, backend=backend), rows(9)
    p = {name: parameter.double() for name, parameter in layer.named_parameters()}
    expected, losses = [], []
    for row in x.double():
        alpha = (p["gate.weight"] @ row + p["gate.bias"]).softmax(0)
        codes = (p["enc_weight"] @ row + p["enc_bias"]).relu()
        y = ((p["dec_weight"] @ codes[..., None])[..., 0] + p["dec_bias"]).relu()
        expected.append(alpha @ y)
        losses.append((alpha @ y - row).square().sum() - 0.7 * alpha @ alpha.log())
    assert_near(layer(x), torch.stack(expected))
    loss = atlas_loss(x, layer(x, return_details=True), entropy_weight=0.7, chart_weight=0)
    assert_near(loss.total, torch.stack(losses).mean())


@backends
@routing
@gates
@activations
def test_values_and_gradients_match_float64(backend, top_k, gate, activation):
    layer = make(gate, top_k=top_k, decoder_activation=activation, backend=backend)
    x = rows(3, 11).requires_grad_()
    output = layer(x, return_details=True)
    x_hat, alpha, error, entropy = formula(layer, x)
    assert_near([output.x_hat, dense_alpha(output), *output[2:4]], [x_hat, alpha, error, entropy])
    assert (output.charts is None) == (top_k is None)
    assert_near(layer(x), x_hat)

    loss = atlas_loss(x, output, entropy_weight=0.3, chart_weight=0.5)
    terms = (x_hat - x).square().sum(-1).mean(), entropy.mean(), error.mean()
    total = terms[0] + 0.3 * terms[1] + 0.5 * terms[2]
    assert_near(loss, [total, *terms])
    assert_near(gradients(loss.total, layer, x), gradients(total, layer, x))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.data())
def test_any_shape_matches_float64(data):
    dim, n_charts, chart_dim = (data.draw(st.integers(1, 9)) for _ in range(3))
    top_k = data.draw(st.none() | st.integers(1, n_charts))
    leading = data.draw(st.lists(st.integers(0, 3), max_size=3))
    torch.manual_seed(0)
    layer = AtlasAutoencoder(dim, n_charts, chart_dim, top_k=top_k, track_overlap=True)
    x = torch.randn(*leading, dim, requires_grad=True)
    found, expected = layer(x), formula(layer, x)[0]
    torch.testing.assert_close(found, expected.float())
    torch.testing.assert_close(gradients(found.sum(), layer, x), gradients(expected.sum(), layer, x))


@routing
def test_residual_use_and_a_second_backward_pass(top_k):
    layer, x = make(top_k=top_k), rows(20).requires_grad_()
    upstream = rows(20, seed=1)
    y = x + layer(layer(x))
    inputs = [x, *layer.parameters()]
    first = torch.autograd.grad(y, inputs, upstream, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(y, inputs, upstream)))
    assert torch.equal(upstream, rows(20, seed=1))
    assert_near(first, torch.autograd.grad(x + formula(layer, formula(layer, x)[0])[0], inputs, upstream))


@pytest.mark.parametrize("frozen", ["enc_weight", "dec_bias", "gate.centres"])
def test_a_frozen_parameter_leaves_the_other_gradients(frozen):
    layer, x = make(top_k=2), rows(20)
    names = [name for name, _ in layer.named_parameters()]
    expected = dict(zip(names, gradients(loss_of(layer, x), layer), strict=True))
    layer.get_parameter(frozen).requires_grad_(False)
    loss_of(layer, x).backward()
    for name, parameter in layer.named_parameters():
        assert parameter.grad is None if name == frozen else torch.allclose(parameter.grad, expected[name])


@activations
@pytest.mark.parametrize("placed", [False, True])
def test_encode_and_decode_are_the_charts(activation, placed):
    layer, x = make(placed=placed, decoder_activation=activation), rows(2, 7)
    codes, output = layer.encode(x), layer(x, return_details=True)
    framed = ((x - layer.shift) / layer.scale)[..., None, :] - layer.row_origin
    assert_near(codes, ((layer.enc_weight * framed[..., None, :]).sum(-1) + layer.enc_bias).relu())
    each = layer.decode(codes, torch.arange(CHARTS))
    assert_near((output.alpha[..., None] * each).sum(-2), output.x_hat)
    assert_near(layer.decode(codes[..., 3, :], 3), each[..., 3, :])
    best = output.alpha.argmax(-1)
    at_best = best[..., None, None]
    assert_near(
        layer.decode(codes.take_along_dim(at_best, -2)[..., 0, :], best),
        each.take_along_dim(at_best, -2)[..., 0, :],
    )


@routing
@gates
@activations
def test_initialize_reconstructs_a_signed_plane(top_k, gate, activation):
    plane = rows(600)[:, :CHART_DIM] @ rows(CHART_DIM, seed=1) - 40
    layer = make(gate, placed=False, top_k=top_k, decoder_activation=activation, track_overlap=True)
    layer(plane)
    layer.initialize(plane)
    assert not layer.overlap.compute().any()
    assert (layer(plane) - plane).square().sum() < 0.01 * (plane - plane.mean(0)).square().sum()


@pytest.mark.parametrize("unit", [2.0**-20, 2.0**20])
def test_results_are_in_the_datas_units(unit):
    ours, scaled, x = make(placed=False), make(placed=False), rows(300)
    ours.initialize(x)
    scaled.initialize(x * unit)
    expected, found = ours(x, return_details=True), scaled(x * unit, return_details=True)
    assert_near([found.x_hat / unit, found.alpha, found.chart_error / unit**2], expected[:3])
    assert_near(atlas_loss(x * unit, found).total / unit**2, atlas_loss(x, expected).total)
    assert (scaled.shift.shape, scaled.scale.shape) == ((DIM,), ())


@gates
def test_any_gate_sees_centred_scaled_rows(gate):
    layer, seen = make(gate, top_k=2), []
    layer.gate.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    layer(rows(200, seed=99))
    assert seen[0].mean(0).abs().max() < 1e-6
    assert seen[0].square().sum(-1).mean().item() == pytest.approx(1)


@backends
@routing
@gates
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e30])
def test_masked_rows_pass_through_and_reach_nothing(backend, top_k, gate, poison):
    layer = make(gate, top_k=top_k, track_overlap=True, backend=backend)
    x, mask = rows(4, 6), rows(4, 6, seed=1)[..., 0] > -2
    x[~mask] = poison
    output = layer(x.requires_grad_(), mask.long(), return_details=True)
    torch.testing.assert_close(output.x_hat[~mask], x[~mask], rtol=0, atol=0, equal_nan=True)
    assert_near(layer.overlap.compute(), overlap_of(layer, x[mask]))
    loss, expected = atlas_loss(x, output, entropy_weight=0.3).total, loss_of(layer, x[mask])
    assert_near(loss, expected)
    assert_near(gradients(loss, layer, x), gradients(expected, layer, x))


@backends
@routing
@pytest.mark.parametrize("n_rows", [0, 4], ids=["empty", "all masked"])
def test_no_rows_give_zeros(backend, top_k, n_rows):
    layer = make(top_k=top_k, track_overlap=True, backend=backend)
    x = torch.full((3, n_rows, DIM), torch.nan, requires_grad=True)
    mask = torch.zeros(3, n_rows, dtype=torch.bool) if n_rows else None
    loss = atlas_loss(x, layer(x, mask, return_details=True), entropy_weight=1.0)
    assert not any(
        tensor.any() for tensor in (*loss, *gradients(loss.total, layer, x), layer.overlap.compute())
    )


@backends
@routing
@pytest.mark.parametrize("entropy_weight", [-1.0, 0.0, 1.0])
def test_a_sharp_gate_trains(backend, top_k, entropy_weight):
    layer, x = make(top_k=top_k, backend=backend), rows(100)
    layer.gate.temperature.fill_(1e-3)
    assert (layer(x, return_details=True).alpha == 0).any()
    *charts, centres = layer.parameters()
    optimizer, losses = torch.optim.SGD([{"params": charts}, {"params": [centres], "lr": 1e-8}], 1e-3), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(loss_of(layer, x, entropy_weight=entropy_weight))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]


def test_a_sharp_gate_makes_no_subnormal_numbers():
    layer, x, found = make(), rows(2000), []
    layer.gate.temperature.fill_(0.01)
    tiny = torch.finfo(torch.float32).tiny
    exact = formula(layer, x)[1]
    assert ((exact > 1e-44) & (exact < tiny)).any()
    layer.gate.register_forward_hook(
        lambda module, inputs, logits: logits.register_hook(found.append) and None
    )
    output = layer(x, return_details=True)
    atlas_loss(x, output, entropy_weight=0.1).total.backward()
    assert not any(((t != 0) & (t.abs() < tiny)).any() for t in (output.alpha, found[0]))


def test_a_gate_may_rule_charts_out():
    class Gate(nn.Linear):
        def forward(self, x):
            return super().forward(x).masked_fill(torch.arange(CHARTS) > 2, -torch.inf)

    layer, x = make(Gate(DIM, CHARTS), placed=False), rows(10).abs()
    assert not layer(x, return_details=True).alpha[:, 3:].any()
    assert all(gradient.isfinite().all() for gradient in gradients(loss_of(layer, x), layer))


@backends
@routing
def test_nan_stays_in_its_row_and_is_never_an_address(backend, top_k):
    layer, x = make(top_k=top_k, track_overlap=True, backend=backend), rows(8)
    x[2, 1] = torch.nan
    output = layer(x, return_details=True)
    assert output.x_hat.isnan().any(-1).tolist() == [row == 2 for row in range(8)]
    assert top_k is None or set(output.charts.flatten().tolist()) <= set(range(CHARTS))
    assert gradients(atlas_loss(x, output).total, layer)[0].isnan().any()


def test_routing_is_the_dense_op_with_the_other_weights_zero():
    routed, dense, x = make(placed=False, top_k=3), make(placed=False), rows(30)
    alpha = dense(x, return_details=True).alpha
    kept = alpha * (alpha >= alpha.topk(3).values[:, -1:])
    weights = dense.enc_weight, dense.enc_bias, dense.dec_weight, dense.dec_bias
    expected = fastatlas.ops.atlas_mix(x, kept / kept.sum(-1, keepdim=True), *weights)
    assert_near(routed(x), expected)
    assert_near(gradients(routed(x).sum(), routed), gradients(expected.sum(), dense))
    assert_near(make(placed=False, top_k=CHARTS)(x), dense(x))


@pytest.mark.slow
def test_the_layer_loads_only_torch():
    script = """
import sys, torch
before = {name.partition(".")[0] for name in sys.modules}
import fastatlas
layer, x = fastatlas.AtlasAutoencoder(4, 3, 2, track_overlap=True), torch.rand(5, 4)
fastatlas.atlas_loss(x, layer(x, return_details=True)).total.backward()
print(sorted({name.partition(".")[0] for name in sys.modules} - before - sys.stdlib_module_names))
"""
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True)
    assert printed.stdout.strip() == "['fastatlas', 'fastatlas_kernels']"

"""Precision, checkpointing, construction and transforms: what a large model does to its layers."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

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
    overlap_of,
    routing,
    rows,
)

narrow = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def rounding(dtype):
    """The charts work some 4 radii from their origin, and round there twice."""
    return 8 * torch.finfo(dtype).eps / 2


@backends
@routing
@gates
@narrow
@pytest.mark.parametrize("narrow_input", [False, True])
def test_autocast(backend, top_k, gate, dtype, narrow_input):
    layer = make(gate, top_k=top_k, track_overlap=True, backend=backend)
    x = rows(200).to(dtype if narrow_input else torch.float32).requires_grad_()
    with torch.autocast("cpu", dtype):
        output = layer(x, return_details=True)
        assert output.x_hat.dtype == layer.decode(layer.encode(x), 0).dtype == dtype
        loss = loss_of(layer, x)
    assert {t.dtype for t in (output.alpha, output.chart_error, output.entropy, loss)} == {torch.float32}
    x_hat, alpha, error, entropy = formula(layer, x)
    assert_near([dense_alpha(output), layer.overlap.compute()], [alpha, overlap_of(layer, x)])
    assert_near(output.x_hat, x_hat, rounding(dtype))
    found = gradients(loss, layer, x)
    assert [gradient.dtype for gradient in found] == [t.dtype for t in (x, *layer.parameters())]
    exact = gradients(((x_hat - x).square().sum(-1) + error + 0.3 * entropy).mean(), layer, x)
    # A ReLU that rounding flips changes a gradient by the root of the share of rows that it happens to.
    assert_near(found, exact, rounding(dtype) ** 0.5)


@backends
@routing
@gates
@narrow
def test_a_cast_model_keeps_its_frame_gate_and_overlap_precise(backend, top_k, gate, dtype):
    layer, x = make(gate, top_k=top_k, track_overlap=True, backend=backend), rows(200)
    layer(x)
    buffers, overlap = dict(copy.deepcopy(layer).named_buffers()), layer.overlap.compute()
    model = nn.Sequential(layer).to(dtype)
    torch.testing.assert_close(dict(layer.named_buffers()), buffers, rtol=0, atol=0)
    assert torch.equal(layer.overlap.compute(), overlap)

    x = x.to(dtype)
    layer.overlap.reset()
    assert model(x).dtype == dtype
    assert_near(model(x), formula(layer, x)[0], rounding(dtype))
    assert_near(layer.overlap.compute(), overlap_of(layer, x))
    assert all(g.dtype == dtype and g.isfinite().all() for g in gradients(loss_of(layer, x), layer))


@routing
@gates
def test_float64(top_k, gate):
    layer, x = make(gate, top_k=top_k).double(), rows(20).double().requires_grad_()
    expected = formula(layer, x)[0]
    assert_near(layer(x), expected, 1e-13)
    assert_near(gradients(layer(x).sum(), layer, x), gradients(expected.sum(), layer, x), 1e-12)


def test_a_narrow_custom_gate_keeps_its_running_statistics():
    gate = nn.Sequential(nn.BatchNorm1d(DIM, momentum=1.0), nn.Linear(DIM, CHARTS))
    layer, x = make(gate, placed=False).bfloat16(), rows(50).bfloat16()
    layer(x).sum().backward()
    assert_near(gate[0].running_mean, x.float().mean(0), 2**-8)


@backends
@routing
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_counts_a_batch_once(backend, top_k, reentrant):
    plain, saved = (make(top_k=top_k, track_overlap=True, backend=backend) for _ in range(2))
    for layer in (plain, saved):
        layer.gate.centres.data[1:3] = layer.gate.centres.data[0]  # routing ties
    for size in (7, 30):
        x = rows(size, seed=size).requires_grad_()
        plain(x).square().sum().backward()
        checkpoint(saved, x, use_reentrant=reentrant).square().sum().backward()
    assert torch.equal(saved.overlap.compute(), plain.overlap.compute())
    assert all(
        torch.equal(a.grad, b.grad) for a, b in zip(saved.parameters(), plain.parameters(), strict=True)
    )


@routing
@gates
def test_meta_construction(top_k, gate):
    with torch.device("meta"):
        layer = make(gate, placed=False, top_k=top_k, track_overlap=True)
        assert layer(torch.empty(3, 4, DIM)).shape == (3, 4, DIM)
    layer.to_empty(device="cpu")
    for tensor in (*layer.parameters(), *layer.buffers(), layer.overlap.total, layer.overlap.count):
        tensor.data.fill_(torch.nan)
    layer.reset_parameters()
    assert layer.scale == 1 and not layer.shift.any()
    x = rows(20)
    assert_near(layer(x), formula(layer, x)[0])
    assert_near(layer.overlap.compute(), overlap_of(layer, x))


@narrow
def test_the_dtype_argument_narrows_only_parameters(dtype):
    layer = AtlasAutoencoder(DIM, CHARTS, CHART_DIM, dtype=dtype)
    layer.initialize(rows(100).to(dtype))
    assert {p.dtype for p in layer.parameters()} == {dtype}
    assert {b.dtype for b in layer.buffers()} == {torch.float32}


@routing
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_is_equal_and_independent(top_k, duplicate):
    layer, x = make(top_k=top_k, track_overlap=True), rows(20)
    loss_of(layer, x).backward()
    twin, overlap = duplicate(layer), layer.overlap.compute()
    assert torch.equal(twin.overlap.compute(), overlap)
    found = twin(x + 1)
    assert torch.equal(layer.overlap.compute(), overlap)
    assert torch.equal(found, layer(x + 1))


def _double_backward(function, x):
    x = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)[0]


def _dual(function, x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x.flip(0))
        return torch.autograd.forward_ad.unpack_dual(function(dual)).tangent


TRANSFORMS = {
    "vmap": lambda function, x: torch.func.vmap(function)(x),
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x.flip(0),))[1],
    "jacrev": lambda function, x: torch.func.jacrev(function)(x),
    "dual": _dual,
    "double backward": _double_backward,
}


@routing
@pytest.mark.parametrize("backend", ["auto", "cpu", "reference"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_match_float64_or_name_the_reference(top_k, backend, name):
    layer, x = make(top_k=top_k, track_overlap=True, backend=backend), rows(4)
    transform = TRANSFORMS[name]
    if backend == "cpu" or (backend, name) == ("auto", "double backward"):
        with pytest.raises(RuntimeError, match='backend="reference"'):
            transform(layer, x)
    else:
        assert_near(transform(layer, x), transform(lambda x: formula(layer, x)[0], x))


@routing
def test_second_derivatives_in_the_parameters(top_k):
    layer, x = make(top_k=top_k).double(), rows(10).double()

    def second(x_hat):
        first = torch.autograd.grad(x_hat.square().sum(), list(layer.parameters()), create_graph=True)
        return gradients(sum(gradient.square().sum() for gradient in first), layer)

    assert_near(second(layer(x)), second(formula(layer, x)[0]), 1e-11)


def test_initialize_leaves_a_custom_gates_statistics_alone():
    gate = torch.nn.Sequential(torch.nn.BatchNorm1d(DIM), torch.nn.Linear(DIM, CHARTS))
    AtlasAutoencoder(DIM, CHARTS, CHART_DIM, gate=gate).initialize(rows(200))
    assert gate.training and gate[0].num_batches_tracked == 0

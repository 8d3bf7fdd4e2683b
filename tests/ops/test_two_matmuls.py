"""Identity decoders as two matmuls, forced on any processor, against float64."""

import copy

import pytest
import torch

from fastatlas import AtlasAutoencoder, _blocks
from fastatlas.ops import _plain_mix, dispatch
from fastatlas_kernels.cpu import extension, processor
from fastatlas_kernels.interface import Frame
from tests.layer.helpers import formula
from tests.ops.oracle import assert_parity, distance, problem

PRECISIONS = [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, True)]


@pytest.fixture
def taken(monkeypatch):
    """A list that grows by one with each call that takes the matmuls."""
    calls, original = [], _plain_mix.by_two_matmuls
    monkeypatch.setattr(_plain_mix, "by_two_matmuls", lambda *given: calls.append(1) or original(*given))
    return calls


@pytest.fixture
def forced(monkeypatch):
    monkeypatch.setattr(dispatch, "use_two_matmuls", lambda backend, *_, **__: backend == "auto")


@pytest.fixture
def with_units(monkeypatch):
    """As on a processor with bfloat16 units other than AMX, for calls of 16 rows or more."""
    monkeypatch.setattr(dispatch, "has_amx", lambda: False)
    monkeypatch.setattr(processor, "has_bfloat16_units", lambda: True)
    monkeypatch.setattr(dispatch, "LEAST_MATMUL_SIDE", 16)
    monkeypatch.setattr(dispatch, "LEAST_CPU_MATMUL", 0)


def layer_and_rows(offset=2.0, spread=3.0, n_charts=6):
    layer = AtlasAutoencoder(20, n_charts, 4, decoder_activation="identity")
    sample = spread * torch.randn(360, 20) + offset
    layer.initialize(sample[:300])
    with torch.no_grad():  # off the local PCA, where several gradients vanish
        for parameter in layer.parameters():
            parameter += 0.02 * torch.randn(parameter.shape)
    return layer, sample[300:].view(3, 20, 20)


def results(layer, run, x, mask, upstream):
    """The counted rows of x_hat without and with autograd, and all gradients."""
    with torch.no_grad():
        inferred = run(x)
    x = x.detach().requires_grad_()
    x_hat = run(x)
    grads = torch.autograd.grad(x_hat, [x, *layer.parameters()], upstream.to(x_hat.dtype))
    assert inferred[~mask].isnan().all() and x_hat[~mask].isnan().all()
    return [inferred[mask], x_hat[mask].detach(), *grads]


@pytest.mark.parametrize(("dtype", "autocast"), PRECISIONS, ids=str)
@pytest.mark.parametrize(("offset", "spread"), [(2, 3), (40, 3), (0, 1e-3), (1e3, 1e3)])
@pytest.mark.parametrize("masked", [False, True])
def test_a_layer_is_as_accurate_as_plain_pytorch(forced, taken, dtype, autocast, offset, spread, masked):
    layer, x = layer_and_rows(offset, spread)
    layer, x = (layer, x) if autocast else (layer.to(dtype), x.to(dtype))
    mask = torch.rand(3, 20) > 0.3 * masked
    x[~mask] = torch.nan
    upstream, wide = (torch.randn(x.shape) / 16).to(dtype), copy.deepcopy(layer).double()

    def exact(rows):
        return torch.where(mask[..., None], formula(wide, rows.where(mask[..., None], 0))[0], rows)

    found = []
    for layer.backend in ("auto", "reference"):
        with torch.autocast("cpu", dtype, enabled=autocast):
            found.append(
                results(layer, lambda rows: layer(rows, mask if masked else None), x, mask, upstream)
            )
    assert len(taken) == 2
    for ours, plain, true in zip(*found, results(wide, exact, x.double(), mask, upstream), strict=True):
        assert ours.dtype == plain.dtype
        assert distance(ours, true) <= 2 * distance(plain, true) + 2 * torch.finfo(dtype).eps * true.norm()


def test_rounding_the_shift_biases_no_column(forced):
    x = torch.randn(2000, 4) @ torch.randn(4, 20) + 40
    layer = AtlasAutoencoder(20, 16, 4, decoder_activation="identity")
    layer.initialize(x)
    with torch.autocast("cpu", torch.bfloat16):
        x_hat = layer(x)
    errors = x_hat - formula(layer.double(), x.double())[0]
    assert errors.mean(0).abs().max() < 0.05  # near 40, one rounding is up to 0.125


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_op_is_as_accurate_as_plain_pytorch(forced, taken, dtype):
    assert_parity(
        *problem(70, 33, 5, 4, dtype=dtype), "auto", with_error=False, decoder_activation="identity"
    )
    assert taken


@torch.no_grad()
def test_inference_holds_a_block_of_many_codes(forced, monkeypatch):
    layer, x = layer_and_rows(n_charts=12)
    monkeypatch.setattr(_blocks, "CPU_BLOCK", 1)
    torch.testing.assert_close(layer(x), formula(layer, x)[0].float(), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not extension.available_isas(), reason="the C++ kernels are not built")
def test_only_many_bfloat16_rows_on_bfloat16_units_take_them(with_units, taken, monkeypatch):
    def takes_them(layer, x, **options):
        before = len(taken)
        layer(x, **options)
        with torch.no_grad():
            layer(x, **options)
        return {0: False, 2: True}[len(taken) - before]

    layer, x = layer_and_rows()
    assert not takes_them(layer, x)
    with torch.autocast("cpu", torch.bfloat16):
        assert takes_them(layer, x)
    layer, x = layer.bfloat16(), x.bfloat16()
    assert takes_them(layer, x)
    assert not takes_them(layer, x[0, :15])
    assert not takes_them(layer, x, return_details=True)
    monkeypatch.setattr(processor, "has_bfloat16_units", lambda: False)
    assert not takes_them(layer, x)


@pytest.mark.parametrize(
    ("n_rows", "dtype", "expected"),
    [
        (16384, torch.bfloat16, True),
        (16384, torch.float32, True),
        (16384, torch.float16, False),
        (1, torch.bfloat16, False),
    ],
    ids=str,
)
def test_a_large_layer_takes_them_on_a_gpu(n_rows, dtype, expected):
    x, enc_weight = torch.empty(n_rows, 4096, device="meta"), torch.empty(64, 16, 4096, device="meta")
    frame = Frame(None, None, None, None, None, dtype)
    assert dispatch.use_two_matmuls("auto", "triton", x, enc_weight, frame, needs_grad=False) == expected
    assert not dispatch.use_two_matmuls("triton", "triton", x, enc_weight, frame, needs_grad=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_chart_error_is_right_in_each_row_that_fits_closely(with_units, dtype):
    """Rows of length 100 that miss their chart by 0.01: Gram matrices would lose every digit."""
    layer = AtlasAutoencoder(32, 1, 16, decoder_activation="identity", dtype=dtype)
    with torch.no_grad():
        layer.enc_weight.copy_(torch.eye(16, 32))
        layer.dec_weight.copy_(torch.eye(32, 16))
        layer.enc_bias.zero_()
        layer.dec_bias.zero_()
    x = torch.cat([50 * torch.rand(100, 16), 0.0025 * torch.randn(100, 16)], 1).to(dtype)
    missed = x[:, 16:].double().square().sum(1)
    torch.testing.assert_close(layer(x, return_details=True).chart_error.double(), missed, rtol=1e-5, atol=0)


@pytest.mark.slow
def test_one_compilation_serves_every_number_of_rows(with_units):
    layer, x = layer_and_rows()
    layer, x = layer.bfloat16(), x.bfloat16().flatten(0, 1)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for n_rows in (50, 30, 9):
        rows, mask = x[:n_rows].clone(), torch.arange(n_rows) % 3 > 0
        with torch.compiler.set_stance("default" if n_rows == 50 else "fail_on_recompile"):
            x_hat = compiled(rows, mask)
        if n_rows >= dispatch.LEAST_MATMUL_SIDE:  # eager mode gives fewer to the kernels
            ours, eager = (torch.autograd.grad(y.sum(), layer.enc_weight) for y in (x_hat, layer(rows, mask)))
            torch.testing.assert_close(ours, eager)
        assert distance(x_hat[mask], formula(layer, rows[mask])[0].detach()) < 0.02 * rows.norm()

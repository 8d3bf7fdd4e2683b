"""The C++ kernel for identity decoders on AMX, against float64."""

import copy

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fastatlas import AtlasAutoencoder, ops, reference
from fastatlas_kernels.cpu import extension
from fastatlas_kernels.cpu.arguments import IDENTITY_ON_AMX
from fastatlas_kernels.interface import MixCall
from tests.layer.helpers import formula
from tests.ops.oracle import distance, problem

pytestmark = pytest.mark.skipif(not extension.has_amx(), reason="needs a processor with AMX")
ROUNDING = torch.finfo(torch.bfloat16).eps


@pytest.fixture
def on_amx(monkeypatch):
    """A list that says, for each forward call of a mix, whether it took AMX."""
    calls, original = [], extension.call

    def call(kernel, arguments):
        if kernel in ("mix_forward", "layer_forward"):
            calls.append(getattr(arguments, "mix", arguments).inputs.kernel == IDENTITY_ON_AMX)
        original(kernel, arguments)

    monkeypatch.setattr(extension, "call", call)
    return calls


def mixed(arguments, module=ops, **options):
    return module.atlas_mix(**arguments, decoder_activation="identity", **options)


def assert_each_row_is_right(shape):
    arguments, _ = problem(*shape, dtype=torch.bfloat16)
    true = mixed({name: value.double() for name, value in arguments.items()}, reference)
    errors = (mixed(arguments).double() - true).norm(dim=1)
    assert (errors <= ROUNDING * true.norm(dim=1)).all()


@pytest.mark.parametrize(
    "shape", [(13, 32, 32, 1), (700, 130, 9, 16), (33, 1100, 3, 47), (40, 33, 67, 128)], ids=str
)
def test_past_every_block_size(on_amx, shape):
    assert_each_row_is_right(shape)
    assert on_amx == [True]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(13, 300), st.integers(32, 100), st.integers(0, 20), st.integers(1, 40))
def test_any_shape(on_amx, n_rows, dim, more_charts, chart_dim):
    assert_each_row_is_right((n_rows, dim, 32 // chart_dim + 1 + more_charts, chart_dim))
    assert on_amx[-1]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("offset", "spread"), [(2, 3), (40, 3), (0, 1e-3), (1e3, 1e3)])
@torch.no_grad()
def test_a_masked_layer_is_as_accurate_as_plain_pytorch(on_amx, autocast, offset, spread):
    layer = AtlasAutoencoder(45, 7, 5, decoder_activation="identity")
    sample = spread * torch.randn(500, 45) + offset
    layer.initialize(sample[:400])
    layer, x = (layer, sample[400:]) if autocast else (layer.bfloat16(), sample[400:].bfloat16())
    mask = torch.rand(100) > 0.3
    true = formula(copy.deepcopy(layer).double(), x[mask].double())[0]
    x[~mask] = torch.nan
    x[~mask, 0] = 7

    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        ours, in_one_call = layer.train()(x, mask), layer.eval()(x, mask)
        layer.backend = "reference"
        plain = layer(x, mask)
    assert on_amx == [True, True]
    torch.testing.assert_close(ours, in_one_call, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(ours[~mask], x[~mask].bfloat16(), equal_nan=True)
    assert distance(ours[mask], true) <= 2 * distance(plain[mask], true)


@pytest.mark.parametrize("name", ["x", "alpha", "enc_weight", "enc_bias", "dec_weight", "dec_bias"])
def test_nan_spreads_as_in_pytorch(name):
    arguments, _ = problem(40, 35, 7, 5, dtype=torch.bfloat16)
    arguments[name].view(-1)[-1] = torch.nan
    assert torch.equal(mixed(arguments).isnan(), mixed(arguments, reference).isnan())


def test_a_gradient_or_a_chart_error_keeps_off_it(on_amx):
    arguments, _ = problem(40, 35, 7, 5, dtype=torch.bfloat16)
    ops.atlas_mix_with_error(**arguments, decoder_activation="identity")
    arguments["x"].requires_grad_()
    mixed(arguments).sum().backward()
    assert on_amx == [False, False]


def test_torch_can_use_the_units_between_our_calls():
    arguments, _ = problem(300, 128, 8, 16, dtype=torch.bfloat16)
    x, weight = arguments["x"], arguments["enc_weight"].flatten(0, 1)
    first, second = ((x @ weight.T, mixed(arguments)) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_call_that_was_traced_for_inference_can_be_trained(on_amx):
    arguments, (upstream, _) = problem(40, 35, 7, 5, dtype=torch.bfloat16)
    x = arguments["x"].requires_grad_()
    options = {"charts": None, "relu": False, "with_error": False, "dtype": torch.bfloat16}
    traced, trained = (
        torch.ops.fastatlas.mix(*MixCall("cpu", **arguments, **options, save=save))[0]
        for save in (False, True)
    )
    assert on_amx == [True, False]
    assert torch.equal(*(torch.autograd.grad(x_hat, x, upstream)[0] for x_hat in (traced, trained)))

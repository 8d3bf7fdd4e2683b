"""The GPU gate's own forms against float64: 16-bit pieces, sections of columns, and runs of one chart."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from benchmarks.gpu.cases import relative_error
from fastatlas_kernels import triton as kernels
from fastatlas_kernels.interface import FeaturesBackwardCall, FeaturesCall, GateBackwardCall, GateCall
from fastatlas_kernels.triton import config
from fastatlas_kernels.triton.routing import make_plan
from tests.targets import slow

pytestmark = pytest.mark.usefixtures("triton_target", "poisoned_memory")

DEVICE = "cpu" if config.INTERPRETED else "cuda"
HALVES = [torch.bfloat16, torch.float16]
EPS = torch.finfo(torch.float32).eps


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


def top_features(x, weight, top_k):
    return kernels.features_forward(FeaturesCall("triton", x, weight, weight[:, 0] * 0, weight, top_k))


def distance_gate(x, weight, temperature, centre=None, **options):
    centre = x.new_zeros(x.shape[1], dtype=torch.float32) if centre is None else centre
    number = centre.new_tensor
    return GateCall(
        "triton", x, weight, temperature=number(temperature), centre=centre, scale=number(2.0), **options
    )


def true_logits(call, weight):
    rows = (call.x.double() - call.centre) / call.scale
    return (2 * rows @ weight.T - weight.square().sum(1)) / call.temperature


def true_order(logits, top_k):
    return logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_row_keeps_all_24_bits_at_every_size(dtype):
    x = (1 + torch.rand(12, 8)) * torch.logspace(-30, 38, 12)[:, None]
    x[-1, 0] = torch.finfo(torch.float32).max
    found = top_features(x.to(DEVICE), torch.eye(8, dtype=dtype, device=DEVICE), 8)
    assert torch.equal(found.values.cpu(), x.sort(descending=True).values)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@given(seed=st.integers(0, 1000), size=st.sampled_from([1e-20, 1e-6, 1.0, 1e5, 1e25]))
@settings(max_examples=6)
def test_products_are_as_accurate_as_float32(dtype, seed, size):
    """The weights span all of float16's range, subnormals included, and x is far outside it."""
    torch.manual_seed(seed)
    x = randn(5, 40).abs() * size
    weight = (randn(7, 40).abs().clamp(max=3) * torch.logspace(-7, 4, 7, device=DEVICE)[:, None]).to(dtype)
    found = top_features(x, weight, 7)
    expected = (x.double() @ weight.double().T).gather(1, found.indices)
    torch.testing.assert_close(found.values.double(), expected, rtol=4 * EPS, atol=0)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_infinity_rank_as_in_float32(dtype, poison):
    x, weight = randn(6, 20), randn(9, 20).to(dtype)
    x[2, 3], weight[4, 5] = poison, poison
    logits = (x.double() @ weight.double().T).nan_to_num(torch.inf, torch.inf, -torch.inf)
    found = kernels.gate_forward(GateCall("triton", x, weight, top_k=9))
    assert torch.equal(found.charts, true_order(logits, 9))


@pytest.mark.parametrize(
    ("n_rows", "dim", "n_charts", "top_k", "dtype"),
    [
        (1, 700, 19, None, torch.bfloat16),
        (3, 700, 19, 3, torch.float16),
        (35, 330, 5, None, torch.float32),
        (2, 20, 300, None, torch.bfloat16),  # the charts alone are shared out
        slow(35, 330, 70, 2, torch.bfloat16),
        slow(1, 260, 2600, 40, torch.bfloat16),  # so many candidates that a row takes a whole program
    ],
    ids=str,
)
def test_few_rows_far_from_the_origin(n_rows, dim, n_charts, top_k, dtype):
    centre, mask = 1e4 * randn(dim), torch.arange(n_rows, device=DEVICE) != 1
    x = (centre + randn(n_rows, dim)).where(mask[:, None], torch.nan)
    call = distance_gate(x, randn(n_charts, dim).to(dtype), dim / 4, centre, mask=mask, top_k=top_k)
    found, logits = kernels.gate_forward(call), true_logits(call, call.weight.double())[mask]
    if top_k:
        assert torch.equal(found.charts[mask], true_order(logits, top_k))
        logits = logits.gather(1, found.charts[mask])
    rounding = 4 * EPS * float(logits.abs().max().clamp(min=1))
    torch.testing.assert_close(found.alpha[mask].double(), logits.softmax(1), rtol=rounding, atol=0)
    assert not found.alpha[~mask].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_charts_at_the_same_distance_tie_across_sections(dtype):
    """Each chart holds the same integers in another order, so only its whole sum equals the others'."""
    integers = torch.randint(-9, 10, (640,))
    weight = torch.stack([integers[torch.randperm(640)] for _ in range(12)]).to(DEVICE, dtype)
    found = kernels.gate_forward(
        distance_gate(torch.full((1, 640), 6.0, device=DEVICE), weight, 7.0, top_k=12)
    )
    assert found.charts.tolist() == [list(range(12))]
    assert found.alpha.unique().numel() == 1


@pytest.mark.parametrize("programs", [1, 3, 2048])
@pytest.mark.parametrize("masked", [False, True])
def test_the_gradients_of_a_chart_that_most_rows_choose(programs, masked):
    x, weight = randn(70, 12), 3 * randn(40, 12)
    weight[20] = 0
    mask = torch.arange(70, device=DEVICE) % 3 != 1 if masked else None
    call = distance_gate(x, weight, 50.0, mask=mask, top_k=2)
    found, upstream = kernels.gate_forward(call), randn(70, 2)
    assert (found.charts == 20).sum() > 40

    exact = weight.double().requires_grad_()
    alpha = true_logits(call, exact).gather(1, found.charts).softmax(1)
    [expected] = torch.autograd.grad(alpha, exact, upstream.double() * (mask[:, None] if masked else 1))
    if masked:
        x[~mask] = torch.nan
    tile = config.look_up(config.architecture(), "routed_gate_weight")
    with config.using_tiles({"routed_gate_weight": tile._replace(programs=programs)}):
        grads = kernels.gate_backward(
            GateBackwardCall(call, found.alpha, found.charts, upstream, None, False)
        )
    assert relative_error(grads.weight, expected) < 8 * EPS


def test_the_gradients_of_features_that_all_rows_choose():
    """As a layer's padded rows do, which are all zero."""
    x, weight, grad_y = randn(50, 12) / 100, randn(40, 12), randn(50, 12)
    bias = torch.linspace(0, 40, 40, device=DEVICE)
    call = FeaturesCall("triton", x, weight, bias, weight, top_k=3)
    _, values, indices = kernels.features_forward(call)
    assert indices.unique().tolist() == [37, 38, 39]
    grads = kernels.features_backward(FeaturesBackwardCall(call, values, indices, grad_y, None, True))

    leaves = [tensor.double().requires_grad_() for tensor in (x, weight, bias, weight)]
    y = torch.addmm(leaves[2], leaves[0], leaves[1].T)[:, 37:] @ leaves[3][37:]
    for found, expected in zip(grads, torch.autograd.grad(y, leaves, grad_y.double()), strict=True):
        assert relative_error(found, expected) < 8 * EPS


def test_no_chart_is_given_a_masked_row():
    charts = torch.tensor([[2, 0], [0, 1], [1, 2], [0, 1]], device=DEVICE)
    plan = make_plan(charts, 3, torch.tensor([True, False, True, False], device=DEVICE))
    starts, pairs = plan[:4].tolist(), plan[4:].tolist()
    assert [pairs[starts[chart] : starts[chart + 1]] for chart in range(3)] == [[1], [4], [0, 5]]

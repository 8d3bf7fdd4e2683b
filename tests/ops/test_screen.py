"""The C++ gate's 16-bit screen never changes the top k. Every kind of screen runs on every processor."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fastatlas import AtlasAutoencoder, ops
from fastatlas.ops._gate import run_gate
from fastatlas_kernels.cpu import processor, screen
from fastatlas_kernels.cpu.arguments import BFLOAT16, INT16, UNSCREENED
from fastatlas_kernels.interface import Gate

EPS = torch.finfo(torch.float32).eps
KINDS = {"bfloat16": BFLOAT16, "int16": INT16, "int16 without VNNI": INT16}


@pytest.fixture(params=KINDS)
def screened(request, cpu_kernels, monkeypatch):
    """Makes every routed call take one kind of screen."""
    monkeypatch.setattr(screen, "choose_screen", lambda *sizes: KINDS[request.param])
    if request.param == "int16 without VNNI":
        monkeypatch.setattr(processor, "has_vnni", lambda: False)


def random_gate(n_rows=70, dim=70, n_charts=300):
    return torch.randn(n_rows, dim), torch.randn(n_charts, dim) / dim**0.5, torch.randn(n_charts)


def assert_best_charts(x, weight, bias, top_k):
    """The charts are float64's, but for swaps within float32's rounding of the logits' terms."""
    alpha, charts = ops.gate(x, weight, bias, top_k=top_k, backend="cpu")
    x, weight, bias = x.double(), weight.double(), bias.double()
    logits = x @ weight.T + bias
    terms = x.abs() @ weight.abs().T + bias.abs().nan_to_num(posinf=0)
    chosen, best = logits.gather(1, charts), logits.topk(top_k)
    rounding = 2 * EPS * torch.maximum(terms.gather(1, charts), terms.gather(1, best.indices))
    assert (charts.sort().values.diff() > 0).all()
    assert ((chosen - best.values).abs() <= rounding).all()
    allowed = 4 * rounding.amax(1, keepdim=True) + 4 * EPS
    assert ((alpha - chosen.softmax(1)).abs() <= allowed).all()


# (N, D, m, k): one of each; an odd D; several strips and tasks, with ragged ends; k = m.
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (3, 33, 200, 2), (210, 130, 611, 8), (9, 5, 7, 7)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_random_rows(screened, shape, dtype):
    assert_best_charts(*(tensor.to(dtype) for tensor in random_gate(*shape[:3])), shape[3])


@pytest.mark.parametrize("gap", [1e-2, 1e-3, 1e-4, 1e-5])
def test_near_ties_that_16_bits_cannot_tell_apart(screened, gap):
    x, weight, _ = random_gate(n_charts=30)
    near_copies = weight.repeat(10, 1) * (1 + gap * torch.randn(300, 70))
    assert_best_charts(x, near_copies, torch.zeros(300), 4)


@pytest.mark.parametrize("sign", [1, -1])
def test_roundings_that_all_go_one_way(screened, sign):
    """The bound's worst case: in bfloat16, each term of the true winner shrinks, and its rival's grow."""
    nearly_half_a_step = 0.99 * 2.0**-8
    x = torch.zeros(1, 128)
    x[0, :64], x[0, 64:] = 1 + nearly_half_a_step, 1 + 2.0**-7 - nearly_half_a_step
    weight, bias = torch.zeros(300, 128), torch.full((300,), -1000.0)
    weight[:2] = sign * torch.block_diag(x[:, :64], x[:, 64:])
    bias[:2] = -(x @ weight[:2].T)[0]
    bias[int(sign < 0)] += 1e-3
    assert ops.gate(x, weight, bias, top_k=1, backend="cpu")[1].item() == int(sign < 0)


@pytest.mark.parametrize("offset", [30, 1e4])
def test_rows_far_from_the_origin(screened, offset):
    x, weight, bias = random_gate()
    assert_best_charts(x + offset, weight, bias - offset * weight.sum(1), 4)


@pytest.mark.parametrize(
    ("row_scale", "weight_scale"), [(1e30, 1), (1, 1e30), (1e30, 1e-30), (1e-25, 1e25), (1e-15, 1e-15)]
)
def test_huge_and_tiny_values(screened, row_scale, weight_scale):
    x, weight, _ = random_gate()
    assert_best_charts(x * row_scale, weight * weight_scale, torch.zeros(300), 4)


def test_rows_charts_and_columns_of_very_different_sizes(screened):
    x, weight, bias = random_gate()
    x, weight = (tensor * 10 ** (3 * torch.randn(len(tensor), 1)) for tensor in (x, weight))
    x[:, 5] *= 1e4
    assert_best_charts(x, weight, bias, 4)


@pytest.mark.parametrize("n_distinct", [1, 3, 50])
def test_the_lower_index_wins_a_tie(screened, n_distinct):
    x, weight, bias = random_gate(n_charts=n_distinct)
    x[::9] = 0
    copies = 300 // n_distinct
    winners = (x.double() @ weight.double().T + bias).argmax(1, keepdim=True)
    charts = ops.gate(x, weight.repeat(copies, 1), bias.repeat(copies), top_k=4, backend="cpu")[1]
    assert torch.equal(charts, winners + n_distinct * torch.arange(4))


@pytest.mark.parametrize("n_left", [4, 100])
def test_charts_that_an_infinite_bias_rules_out(screened, n_left):
    x, weight, bias = random_gate()
    bias[torch.randperm(300)[n_left:]] = -torch.inf
    assert_best_charts(x, weight, bias, 4)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("place", range(3), ids=["row", "weight", "bias"])
def test_values_that_are_not_finite(screened, poison, place):
    inputs = random_gate()
    inputs[place].view(-1)[211] = poison
    found, expected = (ops.gate(*inputs, top_k=4, backend=backend) for backend in ("cpu", "reference"))
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("n_rows", [3, 150])
def test_a_distance_gate_with_a_frame_a_mask_and_a_tracker(screened, n_rows):
    x, centres, bias = random_gate(n_rows)
    mask = torch.arange(n_rows) % 3 != 1
    x = torch.where(mask[:, None], x + 500, torch.nan)
    gate = Gate(centres, bias, torch.tensor(0.2), mask, torch.full((70,), 500.0), torch.tensor(8.0))
    found = run_gate(x, gate, 2, "cpu", n_tracked=5)

    logits = bias - torch.cdist((x[mask].double() - 500) / 8, centres.double()).square() / 0.2
    for top_k, alpha, charts in (2, *found[:2]), (5, found.tracked_alpha, found.tracked_charts):
        best = logits.topk(top_k)
        assert torch.equal(charts[mask], best.indices)
        torch.testing.assert_close(alpha[mask], best.values.softmax(1).float())
        assert not alpha[~mask].any()


@pytest.mark.parametrize("tied", [slice(None, None, 2), slice(100, 3000)], ids=["half", "most"])
def test_more_rows_than_one_block_holds(screened, tied):
    """Zero rows tie all the charts, so more rows stay undecided than are scored again at a time."""
    x, weight, _ = random_gate(4500, 8, 100)
    x[tied] = 0
    assert_best_charts(x, weight, torch.zeros(100), 2)


def test_features(screened):
    x, encoder, bias = random_gate()
    inputs = x, encoder, bias - 4, torch.randn(300, 70)  # so some of the best are negative
    true_y, true_values, true_indices = ops.top_features(*(tensor.double() for tensor in inputs), top_k=6)
    found = ops.top_features(*inputs, top_k=6, backend="cpu")
    torch.testing.assert_close(found, (true_y.float(), true_values.float(), true_indices))


def test_a_layer_in_inference_under_autocast(screened):
    layer, x = AtlasAutoencoder(70, 200, 3, top_k=2, backend="cpu").eval(), torch.randn(90, 70)
    with torch.inference_mode(), torch.autocast("cpu", torch.float16):
        found = layer(x)
    layer.backend = "reference"
    torch.testing.assert_close(found, layer.double()(x.double()).half())


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=10)
@given(st.tuples(*(st.integers(1, most) for most in (120, 100, 400))), st.integers(-5, 0), st.data())
def test_any_shape_and_spread(screened, shape, exponent, data):
    x, weight, bias = random_gate(*shape)
    spread = 10.0**exponent
    top_k = data.draw(st.integers(1, min(12, shape[2])))
    assert_best_charts(x, weight[:1] + spread * weight, spread * bias, top_k)


def test_an_interruption_during_the_product_reaches_the_caller(cpu_kernels, monkeypatch):
    def interrupted(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(screen, "choose_screen", lambda *sizes: BFLOAT16)
    monkeypatch.setattr(torch, "mm", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ops.gate(*random_gate(), top_k=2, backend="cpu")


@pytest.mark.parametrize(
    ("bfloat16", "int16", "expected"),
    [(True, True, BFLOAT16), (False, True, INT16), (False, False, UNSCREENED)],
)
def test_the_screen_suits_the_processor_and_one_token_has_none(monkeypatch, bfloat16, int16, expected):
    monkeypatch.setattr(processor, "has_bfloat16_units", lambda: bfloat16)
    monkeypatch.setattr(processor, "has_quick_int16", lambda: int16)
    assert screen.choose_screen(4096, 768, 4096, 8) == expected
    assert screen.choose_screen(1, 768, 4096, 8) == UNSCREENED


def test_a_matmul_that_rounds_its_partial_sums_is_not_trusted(cpu_kernels, monkeypatch, request):
    def in_two_halves(left, right, *, out):
        half = len(right) // 2
        first = (left[:, :half].float() @ right[:half].float()).bfloat16()
        return out.copy_(first.float() + left[:, half:].float() @ right[half:].float())

    monkeypatch.setattr(processor, "has_bfloat16_units", lambda: True)
    monkeypatch.setattr(torch, "mm", in_two_halves)
    screen._sums_in_float32.cache_clear()
    request.addfinalizer(screen._sums_in_float32.cache_clear)
    # The two halves of each logit nearly cancel.
    x, weight = torch.rand(128, 256) + 1, torch.rand(512, 256) + 1
    weight[:, 128:] *= -1
    assert_best_charts(x.bfloat16(), weight.bfloat16(), torch.zeros(512, dtype=torch.bfloat16), top_k=4)

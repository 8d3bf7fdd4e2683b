"""The gate on every backend, against float64 NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from fastatlas import ops, reference
from fastatlas.ops._gate import run_gate
from fastatlas_kernels.interface import Gate, GateCall
from tests.ops.oracle import distance, on_grid
from tests.targets import slow, slow_on_triton

# (N, D, m, k): few rows and many; small D; more than one block of depth, of charts and of parts; k = m.
SHAPES = [
    (1, 1, 1, None),
    (3, 100, 19, None),
    (70, 3, 21, None),
    (67, 50, 70, None),
    (1, 40, 300, 3),
    (70, 3, 9, 9),
    (90, 21, 150, 5),
    (5, 4, 140, 70),
]
LARGE = [
    (700, 3, 70, None),
    (1100, 70, 130, None),
    (600, 800, 200, 8),
    slow((7, 500, 32768, 8)),
    slow((300, 9, 32768, 4)),
]


def problem(n_rows, dim, n_charts, top_k=None, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(n_rows + 7 * dim + 31 * n_charts)
    x, weight, bias, upstream = (
        torch.randn(shape, generator=generator).to(device)
        for shape in ((n_rows, dim), (n_charts, dim), (n_charts,), (n_rows, top_k or n_charts))
    )
    return [x.to(dtype), (2 * weight / dim**0.5).to(dtype), bias.to(dtype)], upstream, top_k


def step(inputs, upstream, top_k, backend):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    alpha, charts = ops.gate(*inputs, top_k=top_k, backend=backend)
    return charts, [alpha, *torch.autograd.grad(alpha, inputs, upstream)]


def truth(inputs, upstream, top_k):
    x, weight, bias, g = (tensor.double().cpu().numpy() for tensor in (*inputs, upstream))
    logits = x @ weight.T + bias
    charts = np.argsort(-logits, 1, kind="stable")[:, :top_k] if top_k else np.indices(logits.shape)[1]
    alpha = softmax(np.take_along_axis(logits, charts, 1), 1) if len(x) else g
    grad = np.zeros_like(logits)
    np.put_along_axis(grad, charts, alpha * (g - (alpha * g).sum(1, keepdims=True)), 1)
    return charts, [torch.from_numpy(value) for value in (alpha, grad @ weight, grad.T @ x, grad.sum(0))]


def assert_parity(case, backend):
    """As near the truth as plain PyTorch, within a factor of two and the rounding of logits up to 8."""
    true_charts, true = truth(*case)
    (charts, ours), (_, plain) = step(*case, backend), step(*case, "reference")
    assert charts is None if case[2] is None else np.array_equal(charts.cpu(), true_charts)
    for found, baseline, expected in zip(ours, plain, true, strict=True):
        assert (found.shape, found.dtype) == (expected.shape, baseline.dtype)
        rounding = max(torch.finfo(found.dtype).eps, 4 * torch.finfo(torch.float32).eps)
        allowed = 2 * (baseline.cpu() - expected).norm() + rounding * expected.norm().clamp(min=1)
        assert (found.cpu() - expected).norm() <= allowed


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_reference_is_the_method(shape):
    inputs, upstream, top_k = problem(*shape, dtype=torch.float64)
    found = step(inputs, upstream.double(), top_k, "reference")[1]
    torch.testing.assert_close(found, truth(inputs, upstream, top_k)[1])
    assert torch.equal(reference.gate(*inputs, top_k=top_k)[0], found[0])


@pytest.mark.parametrize("shape", [*SHAPES, (0, 5, 4, None), (0, 5, 4, 2)], ids=str)
def test_float32(kernels, shape):
    assert_parity(problem(*shape, device=kernels.device), kernels.backend)


@pytest.mark.parametrize("shape", [(3, 40, 19, None), (70, 3, 9, None), (70, 37, 60, 3)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_inputs_give_float32_weights(kernels, shape, dtype):
    assert_parity(problem(*shape, dtype=dtype, device=kernels.device), kernels.backend)


@pytest.mark.parametrize("shape", LARGE, ids=str)
def test_past_every_block_size(cpu_kernels, shape):
    assert_parity(problem(*shape), "cpu")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.tuples(*(st.integers(1, 4) | st.integers(1, most) for most in (150, 70, 200))), st.data())
def test_any_shape(cpu_kernels, shape, data):
    """A tiny result can cancel, and PyTorch's error on it is luck. So this bound does not consult PyTorch.

    The logits are exact. What remains is the rounding of each later sum, which is in proportion to the root
    sum of squares of its terms. That equals the sum's own size on average, but does not shrink by chance.
    """
    inputs, upstream, top_k = problem(*shape, data.draw(st.none() | st.integers(1, shape[2])))
    x, weight, _ = inputs = [on_grid(tensor, 16) for tensor in inputs]
    charts, ours = step(inputs, upstream, top_k, "cpu")
    true_charts, true = truth(inputs, upstream, top_k)
    assert charts is None if top_k is None else np.array_equal(charts, true_charts)

    alpha, g = true[0].float(), upstream.abs()
    terms = alpha * (g + (alpha * g).sum(1, keepdim=True))  # the two terms of a logit's gradient
    squares = torch.zeros(len(x), len(weight)).scatter(1, torch.tensor(true_charts), terms.square())
    sums_of_squares = alpha.square(), squares @ weight.square(), squares.T @ x.square(), squares.sum(0)
    for found, expected, summed in zip(ours, true, sums_of_squares, strict=True):
        size = max(expected.norm(), summed.sum().sqrt())
        assert found.shape == expected.shape
        assert distance(found, expected) <= 4 * torch.finfo(torch.float32).eps * size


@pytest.mark.parametrize("n_rows", [2, 70])
@pytest.mark.parametrize("top_k", [1, 7, slow_on_triton(70)])
def test_the_lower_index_wins_a_tie(kernels, n_rows, top_k):
    """Small integers make exact logits, with many ties, zeros of both signs, and charts ruled out."""
    x, weight = (torch.randint(-1, 2, (size, 2)).float().to(kernels.device) for size in (n_rows, 130))
    bias = torch.where(torch.arange(130) % 2 == 0, -0.0, -torch.inf).to(kernels.device)
    expected = np.argsort(-(x @ weight.T + bias).cpu().numpy(), 1, kind="stable")[:, :top_k]
    for backend in (kernels.backend, "reference"):
        assert np.array_equal(ops.gate(x, weight, bias, top_k=top_k, backend=backend)[1].cpu(), expected)


def check_tracked_charts(shape, n_tracked, backend, device):
    """One call gives what two calls would, bit for bit, and only the narrower has a gradient."""
    (x, weight, bias), upstream, top_k = problem(*shape, device=device)
    terms = Gate(weight.requires_grad_(), bias, mask=torch.arange(len(x), device=device) % 3 != 1)
    both = run_gate(x, terms, top_k, backend, with_entropy=True, n_tracked=n_tracked)
    narrow = run_gate(x, terms, top_k, backend, with_entropy=True)
    wide = run_gate(x, terms, n_tracked, backend)
    torch.testing.assert_close(tuple(both), (*narrow[:3], *wide[:2]), rtol=0, atol=0)
    assert not both.tracked_alpha.requires_grad
    grads = [torch.autograd.grad(result.alpha, weight, upstream)[0] for result in (both, narrow)]
    assert torch.equal(*grads)


# Few rows with the charts split among tasks; several tiles; and all charts tracked.
TRACKED = [((2, 9, 300, 1), 4), ((70, 21, 9, 2), 5), ((20, 3, 4, 3), 4)]


@pytest.mark.parametrize(("shape", "n_tracked"), TRACKED, ids=str)
def test_more_charts_for_a_tracker(kernels, shape, n_tracked):
    check_tracked_charts(shape, n_tracked, kernels.backend, kernels.device)
    check_tracked_charts(shape, n_tracked, "reference", kernels.device)


@pytest.mark.parametrize("top_k", [None, 3])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_row_is_nan_alone_and_names_real_charts(kernels, top_k, poison):
    (x, weight, bias), _, _ = problem(20, 6, 70, device=kernels.device)
    x[7, 1] = poison
    alpha, charts = ops.gate(x, weight, bias, top_k=top_k, backend=kernels.backend)
    assert alpha.isnan().any(1).tolist() == [row == 7 for row in range(20)]
    assert top_k is None or torch.equal(charts, reference.gate(x, weight, bias, top_k=top_k)[1])


def test_tiny_weights_keep_their_digits_and_negligible_ones_are_zero(kernels):
    logits = torch.linspace(0, -60, 241).to(kernels.device)
    alpha = ops.gate(logits.new_ones(1, 1), logits[:, None], None, backend=kernels.backend)[0][0]
    expected = torch.where(logits > -50, logits.double().softmax(0), 0)
    torch.testing.assert_close(alpha.double(), expected, rtol=4e-6, atol=0)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_neither_autocast_nor_the_matmul_setting_rounds_it(backend):
    case = problem(256, 256, 64)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            alpha = ops.gate(*case[0], backend=backend)[0]
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(alpha.double(), truth(*case)[1][0], rtol=2e-5, atol=0)


@pytest.mark.parametrize("top_k", [None, 2])
def test_leading_dimensions_strides_and_opcheck(fused, top_k):
    (x, weight, bias), _, _ = problem(12, 6, 5, device=fused.device)
    x, weight = x.view(3, 4, 6).transpose(0, 1), weight.T.contiguous().T
    for rows in (x, x[0, 0]):
        expected = reference.gate(rows, weight, bias, top_k=top_k)
        torch.testing.assert_close(ops.gate(rows, weight, bias, top_k=top_k, backend=fused.backend), expected)
    leaves = x[0].clone().requires_grad_(), weight.requires_grad_(), bias
    arguments = tuple(GateCall(fused.backend, *leaves, top_k=top_k, n_tracked=top_k and 4, with_entropy=True))
    assert set(torch.library.opcheck(torch.ops.fastatlas.gate.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("module", [ops, reference], ids=["ops", "reference"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(4, 6)}, r"x must have shape .* \[4, 5\], got \[4, 6\]"),
        ({"weight": torch.ones(5)}, r"weight must have a non-empty shape \[m, D\]"),
        ({"bias": torch.ones(2)}, r"bias must have shape \[m\] = \[3\]"),
        ({"bias": torch.ones(3).long()}, "bias must have a floating-point dtype"),
        ({"top_k": 4}, "top_k must be at most n_charts = 3"),
        ({"top_k": 0}, "top_k must be at least 1"),
    ],
)
def test_bad_arguments_are_named(module, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        module.gate(**{"x": torch.ones(4, 5), "weight": torch.ones(3, 5), "bias": torch.ones(3)} | change)

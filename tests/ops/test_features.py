"""Top-k features on every backend, against float64 NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fastatlas import ops, reference
from fastatlas_kernels.interface import FeaturesCall
from tests.ops.oracle import on_grid
from tests.targets import slow

# (N, D, F, k): few rows and many; several blocks of columns; a feature in over 64 rows; k = F; k over 64.
SHAPES = [(0, 5, 4, 2), (1, 1, 1, 1), (3, 140, 70, 4), (70, 3, 5, 5), (37, 21, 100, 3), (2, 4, 140, 70)]
LARGE = [(600, 800, 200, 8), slow((5, 130, 70_000, 32)), (3000, 40, 6, 3)]


def problem(n_rows, dim, n_features, top_k, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(n_rows + 7 * dim + 31 * n_features)
    shapes = (
        (n_rows, dim),
        (n_features, dim),
        (n_features,),
        (n_features, dim),
        (n_rows, dim),
        (n_rows, top_k),
    )
    x, encoder, bias, decoder, *upstream = (torch.randn(s, generator=generator).to(device) for s in shapes)
    return [tensor.to(dtype) for tensor in (x, encoder / dim**0.5, bias, decoder)], upstream, top_k


def step(inputs, upstream, top_k, backend):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    y, values, indices = ops.top_features(*inputs, top_k=top_k, backend=backend)
    return indices, [y, values, *torch.autograd.grad((y, values), inputs, [g.to(y) for g in upstream])]


def truth(inputs, upstream, top_k):
    x, encoder, bias, decoder, g, g_values = (t.double().cpu().numpy() for t in (*inputs, *upstream))
    logits = x @ encoder.T + bias
    indices = np.argsort(-logits, 1, kind="stable")[:, :top_k]
    values = np.take_along_axis(logits, indices, 1).clip(min=0)
    code, grad_logits = np.zeros_like(logits), np.zeros_like(logits)
    np.put_along_axis(code, indices, values, 1)
    np.put_along_axis(grad_logits, indices, g_values, 1)
    grad_logits = (grad_logits + g @ decoder.T) * (code > 0)
    results = code @ decoder, values, grad_logits @ encoder, grad_logits.T @ x, grad_logits.sum(0), code.T @ g
    return indices, [torch.from_numpy(result) for result in results]


def assert_parity(case, backend):
    """As near the truth as plain PyTorch, within a factor of two and two roundings."""
    true_indices, true = truth(*case)
    (indices, ours), (_, plain) = step(*case, backend), step(*case, "reference")
    assert np.array_equal(indices.cpu(), true_indices)
    for found, baseline, expected in zip(ours, plain, true, strict=True):
        assert (found.shape, found.dtype) == (expected.shape, baseline.dtype)
        rounding = 2 * torch.finfo(found.dtype).eps * expected.norm().clamp(min=1)
        assert (found.cpu() - expected).norm() <= 2 * (baseline.cpu() - expected).norm() + rounding


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_reference_is_the_formula(shape):
    case = problem(*shape, dtype=torch.float64)
    torch.testing.assert_close(step(*case, "auto")[1], truth(*case)[1])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_float32(kernels, shape):
    assert_parity(problem(*shape, device=kernels.device), kernels.backend)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_inputs_give_float32_results(kernels, dtype):
    assert_parity(problem(35, 37, 20, 3, dtype, kernels.device), kernels.backend)


@pytest.mark.parametrize("shape", LARGE, ids=str)
def test_past_every_block_size(cpu_kernels, shape):
    assert_parity(problem(*shape), "cpu")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.tuples(*(st.integers(1, 4) | st.integers(1, most) for most in (150, 170, 200))), st.data())
def test_any_shape(cpu_kernels, shape, data):
    """Every sum is exact here, in any order. So the results are too, whatever the processor or the BLAS."""
    inputs, upstream, top_k = problem(*shape, data.draw(st.integers(1, shape[2])))
    inputs = [on_grid(tensor, steps) for tensor, steps in zip(inputs, (4, 16, 4, 4), strict=True)]
    case = inputs, [on_grid(grad, 4) for grad in upstream], top_k
    (indices, ours), (true_indices, true) = step(*case, "cpu"), truth(*case)
    assert np.array_equal(indices, true_indices)
    torch.testing.assert_close([result.double() for result in ours], true, rtol=0, atol=0)


@pytest.mark.parametrize("output", [0, 1], ids=["y", "values"])
def test_one_output_alone_through_a_sum_with_constant_rows(fused, output):
    (x, *weights), _, _ = problem(9, 6, 12, 3, device=fused.device)
    weights = [weight.requires_grad_() for weight in weights]
    found, expected = (
        torch.autograd.grad(
            ops.top_features(x, *weights, top_k=3, backend=backend)[output].sum(),
            weights,
            materialize_grads=True,
        )
        for backend in (fused.backend, "reference")
    )
    torch.testing.assert_close(found, expected)


def test_a_bad_row_spoils_only_itself(fused):
    (x, *weights), _, _ = problem(20, 6, 70, 3, device=fused.device)
    x[7, 1] = torch.nan
    y, _, indices = ops.top_features(x, *weights, top_k=3, backend=fused.backend)
    assert y.isfinite().any(1).tolist() == [row != 7 for row in range(20)]
    assert torch.equal(indices, reference.top_features(x, *weights, top_k=3)[2])


def test_the_bits_do_not_depend_on_the_thread_count():
    case, before, results = problem(600, 130, 200, 8), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(step(*case, "cpu"))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_leading_dimensions_strides_and_opcheck(fused):
    (x, encoder, bias, decoder), _, _ = problem(12, 6, 5, 2, device=fused.device)
    x, weights = x.view(3, 4, 6).transpose(0, 1), (encoder.T.contiguous().T, bias, decoder.T.contiguous().T)
    for rows in (x, x[0, 0]):
        found = ops.top_features(rows, *weights, top_k=2, backend=fused.backend)
        torch.testing.assert_close(found, reference.top_features(rows, *weights, top_k=2))
    leaves = [tensor.clone().requires_grad_() for tensor in (x[0], *weights)]
    arguments = tuple(FeaturesCall(fused.backend, *leaves, top_k=2))
    assert set(torch.library.opcheck(torch.ops.fastatlas.features.default, arguments).values()) == {"SUCCESS"}


def test_a_named_backend_refuses_too_many_features():
    weight = torch.ones(2**20 + 1, 1)
    with pytest.raises(RuntimeError, match=r"F = 1048576 .*got D = 1 and F = 1048577"):
        ops.top_features(torch.ones(1, 1), weight, weight[:, 0], weight, top_k=1, backend="cpu")


@pytest.mark.parametrize("module", [ops, reference], ids=["ops", "reference"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(4, 6)}, r"x must have shape .* \[4, 5\], got \[4, 6\]"),
        ({"enc_weight": torch.ones(5)}, r"enc_weight must have a non-empty shape \[F, D\]"),
        ({"enc_bias": torch.ones(2)}, r"enc_bias must have shape \[F\] = \[3\]"),
        ({"dec_weight": torch.ones(5, 3)}, r"dec_weight must have shape \[F, D\] = \[3, 5\]"),
        ({"dec_weight": torch.ones(3, 5).half()}, "dec_weight must have enc_weight's dtype"),
        ({"top_k": 4}, "top_k must be at most F = 3"),
        ({"top_k": None}, "top_k must be an integer"),
    ],
)
def test_bad_arguments_are_named(module, change, message):
    weights = {"enc_weight": torch.ones(3, 5), "enc_bias": torch.ones(3), "dec_weight": torch.ones(3, 5)}
    with pytest.raises((TypeError, ValueError), match=message):
        module.top_features(**{"x": torch.ones(4, 5), **weights, "top_k": 2} | change)

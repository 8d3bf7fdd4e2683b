import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fastatlas import ops, reference
from fastatlas.ops._overlap import overlap_sum
from tests.targets import slow_on_triton


def check(alpha, backend, tolerance=4 * 2**-23):
    """Entry by entry against float64 NumPy, since the smallest overlaps decide the topology."""
    alpha = alpha.detach().requires_grad_()
    upstream = torch.rand(alpha.shape[1], alpha.shape[1]).to(alpha.device)
    w = ops.overlap(alpha, backend=backend)
    (grad,) = torch.autograd.grad(w, alpha, upstream)
    a, g = alpha.detach().cpu().double().numpy(), upstream.cpu().double().numpy()
    own, other, count = a[:, :, None], a[:, None, :], max(len(a), 1)
    assert w.dtype == torch.float32 and grad.dtype == alpha.dtype and torch.equal(w, w.T)
    np.testing.assert_allclose(w.detach().cpu(), np.minimum(own, other).sum(0) / count, rtol=tolerance)
    true = (((own < other) + 0.5 * (own == other)) * (g + g.T)).sum(2) / count
    terms = alpha.shape[1] ** 0.5  # the roundings of m additions add up as a random walk
    rtol = tolerance * terms + torch.finfo(alpha.dtype).eps
    np.testing.assert_allclose(grad.cpu().double(), true, rtol=rtol)


@pytest.mark.parametrize(
    "shape", [(0, 3), (1, 1), (5, 2), slow_on_triton((300, 33)), slow_on_triton((130, 70))], ids=str
)
def test_ragged(kernels, shape):
    check((3 * torch.randn(shape)).softmax(1).to(kernels.device), kernels.backend)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_weights_give_float32(fused, dtype):
    check(torch.rand(40, 9).to(fused.device, dtype), fused.backend)


def test_ties_and_strides(kernels):
    check((torch.randint(3, (14, 50)) / 2).to(kernels.device).T[::2], kernels.backend)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 600), st.integers(1, 80), st.integers(0, 100))
def test_any_shape(cpu_kernels, n_rows, n_charts, seed):
    torch.manual_seed(seed)
    check(torch.rand(n_rows, n_charts) ** 4, "cpu")


def test_error_does_not_grow_with_rows(cpu_kernels):
    alpha = torch.rand(1_000_000, 2) * torch.tensor([1, 1e-7])
    true = torch.minimum(alpha[:, :, None], alpha[:, None, :]).double().mean(0)
    torch.testing.assert_close(ops.overlap(alpha, backend="cpu").double(), true, rtol=2**-23, atol=0)


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64, torch.float32], ids=str)
def test_masked_rows_reach_nothing(fused, mask_dtype):
    alpha = torch.rand(2, 10, 5, device=fused.device)
    mask = torch.arange(20, device=fused.device).view(2, 10) % 3 > 0
    alpha[~mask] = torch.nan
    w = ops.overlap(alpha.requires_grad_(), mask=mask.to(mask_dtype), backend=fused.backend)
    torch.testing.assert_close(w, reference.overlap(alpha[mask]))
    torch.testing.assert_close(w, reference.overlap(alpha, mask=mask.to(mask_dtype)))
    (grad,) = torch.autograd.grad(w.sum(), alpha)
    assert not grad[~mask].any() and grad[mask].gt(0).all()
    assert not ops.overlap(alpha, mask=mask & False, backend=fused.backend).any()


def test_nan_spreads_as_in_pytorch(kernels):
    alpha = torch.rand(9, 40, device=kernels.device)
    alpha[4, 20] = torch.nan
    torch.testing.assert_close(
        ops.overlap(alpha, backend=kernels.backend), reference.overlap(alpha), equal_nan=True
    )


def test_float64_is_chunked_through_the_reference():
    alpha = torch.rand(300, 256, dtype=torch.float64)
    torch.testing.assert_close(ops.overlap(alpha), reference.overlap(alpha), rtol=1e-13, atol=0)


def test_routed_equals_dense():
    alpha, charts = torch.rand(50, 9).topk(3)
    mask = torch.rand(50) < 0.7
    dense = torch.zeros(50, 9).scatter(1, charts, alpha).double()
    total, count = torch.ones(9, 9, dtype=torch.float64), torch.zeros((), dtype=torch.float64)
    torch.ops.fastatlas.track(
        total, count, total.new_ones(9), alpha, mask, charts.masked_fill(~mask[:, None], -1), 0.5, "auto"
    )
    torch.testing.assert_close((total - 1, count.long()), overlap_sum(dense, mask, "reference"))


@pytest.mark.parametrize("chart", [-1, 9])
def test_a_stray_chart_raises_and_changes_nothing(chart):
    total = torch.ones(9, 9, dtype=torch.float64)
    with pytest.raises(IndexError, match=f"got {chart}"):
        torch.ops.fastatlas.track(
            total,
            total[0, 0],
            total.new_ones(9),
            torch.ones(1, 2),
            None,
            torch.tensor([[0, chart]]),
            0.5,
            "auto",
        )
    assert (total == 1).all()

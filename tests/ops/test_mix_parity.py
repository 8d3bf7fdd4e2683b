"""Every backend against the float64 oracle, in values and all six gradients."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.ops.oracle import INPUTS, assert_parity, call, distance, on_grid, problem, step, truth
from tests.targets import slow_on_triton

# (N, D, m, d, k): sizes that fit no tile, and one that fits them all.
RAGGED = [
    (1, 1, 1, 1, None),
    (3, 100, 2, 12, None),
    (70, 3, 5, 2, None),
    (64, 64, 4, 16, None),
    (70, 3, 5, 2, 2),
]
RAGGED_LARGER = [(131, 67, 3, 17, None), (90, 70, 6, 12, 3)]
# Past each blocking of the C++ kernels: fused tiles, encoder passes, panels of codes, cut runs of tiles;
# then few rows with blocks of weights, unused and repeated charts; then small D with stages of charts.
LARGE = [
    (2100, 50, 19, 3, None),
    (70, 1100, 5, 8, None),
    (33, 70, 70, 9, None),
    (20, 20, 66, 128, None),
    (700, 130, 3, 5, 2),
    (300, 530, 40, 16, 4),
    (4, 2100, 11, 19, None),
    (30, 37, 200, 5, 16),
    (2, 9, 40, 3, 70),
    (1100, 4, 70, 3, None),
]
# One shape for each C++ kernel: tiled, few rows and small D.
PATHS = [(20, 20, 3, 4), (3, 21, 3, 5), (20, 3, 3, 2)]


def exact_problem(*shape):
    """Sums are exact, so a tiny result cannot fail on one unlucky entry."""
    arguments, upstream = problem(*shape, grid=True)
    arguments["alpha"] = on_grid(arguments["alpha"], 4)
    return arguments, upstream


@pytest.mark.parametrize("shape", RAGGED + RAGGED_LARGER, ids=str)
@pytest.mark.parametrize("activation", ["relu", "identity"])
def test_reference_is_the_method(shape, activation):
    arguments, upstream = problem(*shape, dtype=torch.float64)
    arguments["alpha"], upstream = arguments["alpha"].double(), [grad.double() for grad in upstream]
    results = step(arguments, upstream, backend="reference", decoder_activation=activation)
    torch.testing.assert_close(results, truth(arguments, upstream, decoder_activation=activation))


@pytest.mark.parametrize("shape", [*RAGGED, *map(slow_on_triton, RAGGED_LARGER)], ids=str)
@pytest.mark.parametrize("activation", ["relu", "identity"])
@pytest.mark.parametrize("with_error", [False, True])
def test_float32(kernels, shape, activation, with_error):
    arguments, upstream = problem(*shape, device=kernels.device)
    assert_parity(arguments, upstream, kernels.backend, with_error=with_error, decoder_activation=activation)


@pytest.mark.parametrize(
    "shape", [(70, 67, 3, 12), (50, 3, 4, 2), (70, 40, 5, 8, 2), (3, 67, 9, 12), (3, 40, 20, 8, 2)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("grid", [slow_on_triton(False), True])
def test_16_bit(fused, shape, dtype, grid):
    assert_parity(*problem(*shape, dtype=dtype, device=fused.device, grid=grid), fused.backend)


@pytest.mark.parametrize("shape", LARGE, ids=str)
def test_past_every_block_size(cpu_kernels, shape):
    arguments, upstream = problem(*shape, grid=True)
    assert_parity(arguments, upstream, "cpu")
    assert_parity(arguments, upstream, "cpu", with_error=False, decoder_activation="identity")
    trained = step(arguments, upstream, backend="cpu")
    x_hat, error = call(arguments, backend="cpu")  # keeps no codes
    assert torch.equal(x_hat, trained["x_hat"]) and torch.equal(error, trained["error"])


@pytest.mark.parametrize("n_rows", [2, 5])
@pytest.mark.parametrize("shape", [(16384, 1, 2), (2, 4096, 1), (5, 4096, 1), (5, 2, 128)], ids=str)
def test_at_the_limits(cpu_kernels, n_rows, shape):
    assert_parity(*problem(n_rows, *shape, grid=True), "cpu")


@pytest.mark.parametrize("n_rows", [2, 5])
def test_sums_over_the_widest_rows_are_within_two_roundings(cpu_kernels, n_rows):
    """That is what `assert_parity` would allow beside an exact BLAS, so it holds beside any."""
    arguments, upstream = problem(n_rows, 16384, 1, 2, grid=True)
    ours = step(arguments, upstream, backend="cpu")
    for name, true in truth(arguments, upstream).items():
        assert distance(ours[name], true) <= 2 * torch.finfo(torch.float32).eps * true.norm(), name


@pytest.mark.parametrize("chart_dim", [1, 2, 3, 4, 8, 16])
def test_sizes_with_code_of_their_own(cpu_kernels, chart_dim):
    for dim in (1, 2, 3, 4, 13):
        for with_error in (False, True):
            assert_parity(*exact_problem(70, dim, 3, chart_dim), "cpu", with_error=with_error)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shape=st.tuples(*(st.integers(1, 4) | st.integers(1, most) for most in (200, 150, 20, 20))),
    top_k=st.none() | st.integers(1, 4),
    activation=st.sampled_from(["relu", "identity"]),
    with_error=st.booleans(),
)
def test_any_shape(cpu_kernels, shape, top_k, activation, with_error):
    arguments, upstream = exact_problem(*shape, top_k)
    assert_parity(arguments, upstream, "cpu", with_error=with_error, decoder_activation=activation)


@pytest.mark.parametrize("shape", [(1, 64, 4, 8), (300, 64, 4, 8), (300, 3, 4, 2), (512, 512, 2, 8)], ids=str)
@pytest.mark.parametrize("activation", ["relu", "identity"])
def test_auto(shape, activation):
    assert_parity(*problem(*shape), "auto", with_error=False, decoder_activation=activation)


@pytest.mark.parametrize("top_k", [None, 2])
def test_no_rows(kernels, top_k):
    results = step(*problem(0, 20, 3, 4, top_k, device=kernels.device), backend=kernels.backend)
    assert results["x_hat"].shape == (0, 20) and results["error"].shape == (0,)
    assert not any(results[name].any() for name in INPUTS)


def test_all_rows_on_one_chart_and_the_rest_unused(kernels):
    arguments, upstream = problem(150, 20, 5, 4, 1, device=kernels.device)
    arguments["charts"].fill_(3)
    assert_parity(arguments, upstream, kernels.backend)


def test_subnormal_and_zero_weights(kernels):
    arguments, upstream = problem(40, 20, 6, 4, device=kernels.device)
    arguments["alpha"][:, :2] = 0
    arguments["alpha"][:, 2:4] = 1e-42
    assert_parity(arguments, upstream, kernels.backend)
    assert torch.tensor(1e-42) * 2 > 0  # the thread's floating-point mode is as it was


def test_chart_error_does_not_cancel(kernels):
    """Rows near 1000 that a chart misses by 1/16: expanding the square would lose every digit."""
    arguments, _ = problem(5, 20, 1, 2, device=kernels.device)
    arguments["x"].fill_(1000)
    arguments["alpha"].fill_(1)
    arguments["dec_weight"].zero_()
    arguments["dec_bias"].fill_(1000 + 1 / 16)
    assert call(arguments, backend=kernels.backend)[1].tolist() == [20 / 256] * 5


@pytest.mark.parametrize("shape", PATHS, ids=str)
@pytest.mark.parametrize("name", INPUTS)
def test_nan_spreads_as_in_pytorch(kernels, name, shape):
    arguments, _ = problem(*shape, device=kernels.device)
    arguments[name].view(-1)[5] = torch.nan
    for ours, plain in zip(
        *(call(arguments, backend=b) for b in (kernels.backend, "reference")), strict=True
    ):
        assert plain.isnan().any() and torch.equal(ours.isnan(), plain.isnan())

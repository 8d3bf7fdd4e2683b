"""Forces each path through the launchers, and compares it with float64. Runs on a GPU if there is one."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from benchmarks.gpu import cases, checks, sweep
from benchmarks.gpu.cases import Case, check_mix, check_overlap, make_inputs, step
from benchmarks.gpu.interpreter import repair_interpreter
from fastatlas_kernels.triton import config, dense, mix, routed
from fastatlas_kernels.triton.config import Tile
from tests.targets import slow

DEVICE = "cpu" if config.INTERPRETED else "cuda"
TABLES = list(json.loads(config.TABLE_PATH.read_text()))
FORMS = {"one launch": 1, "split": 1 << 30}


@pytest.fixture(autouse=True, scope="module")
def repaired_interpreter():
    if config.INTERPRETED:
        repair_interpreter()


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """An output that a kernel leaves unwritten shows as NaN, or as a wild index."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        tensor = new_empty(*args, **kwargs)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 1 << 40)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


def changed(kernel, **fields):
    tiles = config.table(config.architecture())
    return config.using_tiles(
        {key: tiles[key]._replace(**fields) for key in tiles if key.split()[0] == kernel}
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("with_error", [False, True])
@pytest.mark.parametrize(("dtype", "chart_dim"), [("bfloat16", 12), slow("float16", 40), slow("float32", 3)])
def test_dense_forms(form, with_error, dtype, chart_dim):
    with changed("forward", programs=FORMS[form]):
        check_mix(make_inputs(Case(67, 70, 3, chart_dim, None, dtype, with_error), DEVICE))


@pytest.mark.slow
@pytest.mark.skipif(not config.INTERPRETED, reason="another card's tiles need not fit this one")
@pytest.mark.parametrize("arch", TABLES[1:])
@pytest.mark.parametrize(
    ("chart_dim", "with_error", "form"),
    [(16, False, "one launch"), (16, True, "split"), (64, False, "split")],
)
def test_each_architectures_tiles(arch, chart_dim, with_error, form, monkeypatch):
    monkeypatch.setattr(config, "architecture", lambda: arch)
    with changed("forward", programs=FORMS[form]):
        check_mix(make_inputs(Case(40, 80, 5, chart_dim, with_error=with_error), DEVICE))


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("with_error", [False, True])
def test_bias_by_dot(relu, with_error):
    with (
        changed("decode", bias_by_dot=True),
        changed("backward_codes", bias_by_dot=True),
        changed("backward_decoder", bias_by_dot=True),
    ):
        check_mix(make_inputs(Case(40, 20, 3, 5, None, "float32", with_error, relu), DEVICE))


@pytest.mark.parametrize("with_error", [slow(False), True])
@pytest.mark.parametrize(
    ("dtype", "relu"), [("bfloat16", True), slow("float16", False), slow("float32", True)]
)
def test_the_sweeps_switches(with_error, dtype, relu):
    once = {"chosen": True, "rows": 32, "cols": 32, "charts": 4, "programs": 4, "bias_by_dot": relu}
    with changed("forward", programs=1), changed("backward_once", **once):
        check_mix(make_inputs(Case(100, 40, 6, 5, None, dtype, with_error, relu), DEVICE))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("once", [False, True])
def test_the_regrouped_chart_error_does_not_cancel(dtype, once):
    """Rows near 8 that each chart misses by about a hundredth of that, as in a trained layer's frame."""
    inputs = make_inputs(Case(64, 64, 2, 16, None, dtype, with_error=True), DEVICE)
    inputs.x.mul_(1 / 16).add_(8)
    inputs.weights.dec_weight.mul_(1 / 16)
    inputs.weights.dec_bias.fill_(8)
    inputs.grad_x_hat.zero_()
    with changed("backward_codes", bias_by_dot=True), changed("backward_once", chosen=once, bias_by_dot=True):
        check_mix(inputs)


@pytest.mark.parametrize("n_rows", [0, 1, dense.FEW_ROWS])
@pytest.mark.parametrize("top_k", [None, 2])
def test_few_rows(n_rows, top_k):
    check_mix(make_inputs(Case(n_rows, 40, 3, 16, top_k, with_error=True), DEVICE))


@pytest.mark.parametrize(
    ("dim", "chart_dim", "dtype"),
    [(1, 1, "float32"), (3, 2, "bfloat16"), slow(4, 4, "float32"), slow(8, 2, "float16")],
)
def test_small_path(dim, chart_dim, dtype):
    inputs = make_inputs(Case(35, dim, 19, chart_dim, None, dtype, with_error=dim != 4), DEVICE)
    assert cases.forward(inputs).codes.numel() == 0
    check_mix(inputs)


@pytest.mark.parametrize("programs", [1, 3, 1000])
@pytest.mark.parametrize(("kernel", "dim"), [("backward_decoder", 16), ("small_backward", 3)])
def test_row_slices(kernel, dim, programs):
    with changed(kernel, programs=programs):
        check_mix(make_inputs(Case(100, dim, 1, 2, None, "float32", with_error=True), DEVICE))


@given(st.integers(1, 2**40), st.integers(1, 5000), st.integers(1, 2048))
@settings(derandomize=True, deadline=None, database=None)
def test_partial_sums_stay_bounded_for_any_n(n_rows, per_slice, programs):
    length = config.slice_rows(n_rows, per_slice, Tile(programs=programs), 32)
    assert length % 32 == 0
    assert config.cdiv(n_rows, length) * per_slice <= max(programs, per_slice)


@pytest.mark.parametrize("case", [Case(40, 20, 3, 4), Case(40, 3, 3, 2), Case(40, 20, 3, 4, top_k=2)])
def test_nan_stays_in_its_row_and_inference_matches_training(case):
    inputs = make_inputs(replace(case, with_error=True), DEVICE)
    trained = cases.forward(inputs)
    inputs.x[7, 1] = torch.nan
    x_hat, error, *saved = cases.forward(inputs, save=False)
    others = torch.arange(case.n_rows, device=DEVICE) != 7
    assert x_hat[7].isnan().all() and error[7].isnan()
    assert torch.equal(x_hat[others], trained[0][others]) and torch.equal(error[others], trained[1][others])
    assert all(tensor.numel() == 0 for tensor in saved)


@pytest.mark.parametrize(
    ("dtype", "chart_dim", "relu"),
    [("bfloat16", 16, True), slow("float16", 20, False), slow("float32", 3, True)],
)
@pytest.mark.parametrize("with_error", [False, True])
def test_routed_in_several_chunks_of_columns(dtype, chart_dim, relu, with_error, monkeypatch):
    monkeypatch.setattr(routed, "BUFFER_BYTES", 0)
    check_mix(make_inputs(Case(12, 150, 3, chart_dim, 3, dtype, with_error, relu), DEVICE))


@pytest.mark.slow
@given(
    st.lists(st.sampled_from([0, 1, 15, 16, 17, 32, 50]), min_size=1, max_size=4).filter(any),
    st.sampled_from([1, 3, 1000]),
)
@settings(derandomize=True, deadline=None, database=None, max_examples=10)
def test_routed_charts_of_any_size(counts, programs):
    """Empty charts, one chart with all rows, and runs that end on and beside a segment's edge."""
    inputs = make_inputs(Case(sum(counts), 16, len(counts), 4, 1, "float32", with_error=True), DEVICE)
    charts = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    inputs.charts[:, 0] = charts[torch.randperm(len(charts), generator=torch.Generator().manual_seed(0))]
    with changed("routed_weights", programs=programs):
        check_mix(inputs)


@pytest.mark.parametrize("index", [-1, 3, slow(2**16), slow(2**32 + 1), slow(-(2**63))])
@pytest.mark.parametrize("n_bad", [1, slow(35)])
def test_a_chart_out_of_range_makes_only_its_row_nan(index, n_bad):
    inputs = make_inputs(Case(40, 16, 3, 4, 2, with_error=True), DEVICE)
    inputs.alpha[:n_bad, 0] = 0
    expected = step(inputs)
    inputs.charts[:n_bad, 0] = index
    results = step(inputs)
    for name in ("x_hat", "error", "grad_x"):
        assert results[name][:n_bad].isnan().all(), name
        assert torch.equal(results[name][n_bad:], expected[name][n_bad:]), name
    assert results["grad_alpha"][:n_bad, 0].isnan().all()
    for name in cases.RESULTS[4:]:
        torch.testing.assert_close(results[name], expected[name])


@pytest.mark.parametrize(
    ("n_rows", "n_charts", "programs"), [(1, 1, 512), (600, 5, 1), (600, 5, 512), slow(40, 70, 512)]
)
def test_overlap_slices_and_tiles(n_rows, n_charts, programs):
    generator = torch.Generator().manual_seed(0)
    alpha = torch.randint(4, (n_rows, n_charts), generator=generator) / 3  # full of ties
    with changed("overlap_sums", programs=programs):
        check_overlap(alpha.to(DEVICE), torch.randn(n_charts, n_charts, generator=generator).to(DEVICE))


def test_the_gpu_commands_parity_check_catches_a_wrong_gradient(monkeypatch):
    case = Case(70, 16, 3, 4, dtype="float32")
    checks.tail_parity(case, 2, DEVICE)
    monkeypatch.setattr(dense, "_add_slices", lambda slices, dtype: 1.001 * slices.sum(0))
    with pytest.raises(AssertionError, match="grad_dec_weight"):
        checks.tail_parity(case, 2, DEVICE)


def test_the_sweep_rewrites_one_entry_of_one_table(tmp_path):
    path = tmp_path / "tiles.json"
    path.write_bytes(config.TABLE_PATH.read_bytes())
    tile = Tile(rows=32, cols=16, programs=7)
    sweep.write_entry(path, "sm_87", "forward half d16", tile)
    assert config.read_table(path, "sm_87") == config.table("default") | {"forward half d16": tile}
    assert config.read_table(path, "sm_90") == config.table("sm_90")


@pytest.mark.parametrize("top_k", [None, slow(2)])
def test_inference_in_chunks_of_rows(top_k, monkeypatch):
    inputs = make_inputs(Case(300, 9, 3, 16, top_k, with_error=True), DEVICE)
    expected = cases.forward(inputs)[:2]
    monkeypatch.setattr(mix, "CHUNK_BYTES", 0)
    torch.testing.assert_close(cases.forward(inputs, save=False)[:2], expected)

import decimal

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.topology.shapes import SHAPES, cloud
from fastatlas import fit, plots
from fastatlas.fitting import dataset
from fastatlas.fitting.source import Source
from tests.fitting.helpers import slow_but_first

CIRCLE = cloud(SHAPES["circle"], 0, rows=400, dim=3)


def quick(data, chart_dim=1, **options):
    return fit(data, chart_dim, **{"steps": 5, "progress": False, **options})


def same_layer(first, second):
    ours, theirs = dict(first.layer.named_parameters()), dict(second.layer.named_parameters())
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


def test_every_container_gives_the_same_fit(tmp_path):
    np.save(tmp_path / "rows.npy", CIRCLE)
    rows = torch.from_numpy(CIRCLE)
    expected = quick(CIRCLE)
    for data in (
        np.load(tmp_path / "rows.npy", mmap_mode="r"),
        np.asfortranarray(CIRCLE.astype(">f8")),
        rows.clone().requires_grad_().view(20, 20, 3),
        [rows[:7], rows[:0], CIRCLE[7:]],
        DataLoader(TensorDataset(rows), batch_size=64),
    ):
        assert same_layer(quick(data), expected)
    assert not same_layer(quick(CIRCLE, seed=1), expected)


def test_the_callers_state_is_left_alone(capsys):
    rows = torch.from_numpy(CIRCLE.copy())
    before = torch.get_rng_state(), np.random.get_state()[1]
    expected = quick(rows)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert same_layer(quick(rows.clone()), expected)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert np.array_equal(np.random.get_state()[1], before[1])
    assert np.array_equal(rows, CIRCLE)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(("scale", "shift"), [(1e-8, 0), (1e8, 0), (1, -300)])
def test_units_do_not_matter(scale, shift):
    result, expected = quick(CIRCLE * scale + shift), quick(CIRCLE)
    assert result.topology.betti == (1, 1, 0)
    assert result.unexplained_variance == pytest.approx(expected.unexplained_variance, rel=0.3)


def test_rows_that_float32_has_already_blurred_are_reported():
    topology = quick(CIRCLE + np.float32(1e6)).topology
    assert topology.reliable is False
    assert "Subtract their mean" in " ".join(topology.warnings)


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [
        (CIRCLE.astype(float) + 1e4, torch.float32),
        (CIRCLE.astype(float) + np.array([5e6, 0, 1e11]), torch.float64),
        ((CIRCLE * 1000).astype(np.int64) + 10**12, torch.float64),
    ],
    ids=["near enough", "float64", "int64"],
)
@pytest.mark.parametrize(
    "hold", slow_but_first([np.asarray, torch.from_numpy, pd.DataFrame, lambda rows: np.split(rows, 400)])
)
def test_far_off_rows_keep_their_digits(rows, dtype, hold):
    result, x = quick(hold(rows)), torch.from_numpy(rows).to(dtype)
    assert (result.topology.betti, result.topology.reliable) == ((1, 1, 0), True)
    assert (result.layer(x) - x).square().sum(1).mean() < 0.01 * x.var(0).sum()


FRAME = pd.DataFrame(CIRCLE.astype(float), columns=list("xyz"))


@pytest.mark.parametrize(
    "table",
    slow_but_first(
        [
            FRAME,
            FRAME.convert_dtypes(),
            FRAME.map(decimal.Decimal),
            FRAME.astype({"x": "category"}),
            sparse.coo_matrix(CIRCLE),
            sparse.csr_array(CIRCLE),
            torch.from_numpy(CIRCLE).to_sparse(),
            CIRCLE.astype(np.longdouble),
        ]
    ),
    ids=["frame", "nullable", "decimal", "category", "coo", "csr", "sparse tensor", "long double"],
)
def test_every_table_gives_the_same_fit_and_picture(table):
    result, expected = quick(table), quick(CIRCLE)
    assert same_layer(result, expected) and same_layer(quick([table]), expected)
    drawn = [
        plots.nerve(result.layer, rows, result.topology).axes[0].collections[0] for rows in (table, CIRCLE)
    ]
    assert np.array_equal(*(points.get_offsets() for points in drawn))


def test_a_boolean_column_is_a_number():
    assert same_layer(quick(FRAME.assign(flag=True)), quick(np.c_[CIRCLE, np.ones(400)]))


@pytest.mark.parametrize("share", [0.6, 0.9, 0.99])
@pytest.mark.parametrize(
    ("copied", "betti"), [(CIRCLE[0], (1, 1, 0)), (np.full(3, 5, "f"), (2, 1, 0))], ids=["on it", "off it"]
)
def test_data_that_is_mostly_one_row(share, copied, betti):
    result = quick(np.concatenate([CIRCLE, np.tile(copied, (round(400 * share / (1 - share)), 1))]), steps=0)
    assert (result.topology.betti, result.n_outliers) == (betti, 0)
    assert result.unexplained_variance < 0.01


@pytest.mark.slow
def test_training_lowers_the_error_on_new_rows():
    rows = cloud(SHAPES["circle"], 0, rows=2500)
    new = torch.from_numpy(rows[2000:])
    placed, trained = (quick(rows[:2000], steps=steps) for steps in (0, None))
    errors = [float((each.layer(new).detach() - new).square().sum(1).mean()) for each in (placed, trained)]
    assert errors[1] < 0.8 * errors[0]
    assert trained.unexplained_variance == pytest.approx(errors[1] / float(new.var(0).sum()), rel=0.5)
    assert [checkpoint.step for checkpoint in placed.history] == [0]


def test_a_sorted_stream_larger_than_the_sample(monkeypatch):
    monkeypatch.setattr(dataset, "_SAMPLE_ROWS", 1000)
    monkeypatch.setattr(dataset, "_OVERLAP_ROWS", 1000)
    rows = cloud(SHAPES["two circles"], 0, rows=10_000)
    rows = rows[rows[:, 0].argsort()]
    rows[7777] = 50
    result = quick(np.split(rows, 20), steps=20)
    assert (result.topology.betti, result.n_rows) == ((2, 2, 0), 10_000)
    assert 7777 in result.outliers
    assert result.layer.overlap.count == 10_000 - result.n_outliers


@given(st.integers(1, 200), st.integers(1, 50), st.integers(1, 200))
def test_a_sample_ignores_batching_and_knows_its_positions(n_rows, batch_rows, size):
    rows = torch.arange(n_rows)[:, None]
    whole, split = (
        Source(data, 0).sample(size, 10**6, 1, np.random.default_rng(0))
        for data in (rows, rows.split(batch_rows))
    )
    assert whole.rows[:, 0].tolist() == split.rows[:, 0].tolist() == split.positions.tolist()
    assert len(set(split.positions)) == min(size, n_rows)


@pytest.mark.slow
@settings(max_examples=20)
@given(
    st.integers(14, 80), st.integers(1, 4), st.integers(2, 80), st.sampled_from([None, 1, 2, 12]), st.data()
)
def test_tiny_and_repetitive_data(n_rows, dim, distinct, n_charts, data):
    rows = np.random.default_rng(n_rows).normal(size=(distinct, dim))[np.arange(n_rows) % distinct]
    result = quick(rows, data.draw(st.none() | st.integers(1, dim)), n_charts=n_charts, steps=2)
    assert np.isfinite(result.unexplained_variance)
    assert result.topology.betti[0] >= 1
    assert result.topology.reliable is False
    assert n_charts in (None, result.layer.n_charts)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("jitter", [0, 1e-6])
def test_copies_of_rows_change_nothing(seed, jitter):
    rng = np.random.default_rng(seed)
    rows = cloud(SHAPES["circle"], seed, rows=200)
    for copied in (rows.repeat(4, axis=0), rng.choice(rows, 2000)):
        result = quick(rng.normal(copied, jitter), steps=0, seed=seed)
        assert (result.topology.betti, result.n_outliers) == ((1, 1, 0), 0)


def test_copies_add_no_confidence():
    topology = quick(CIRCLE[:40].repeat(20, axis=0)).topology
    assert topology.reliable is False
    assert "40 distinct rows" in " ".join(topology.warnings)


def test_one_much_repeated_row_is_a_piece():
    result = quick(np.concatenate([CIRCLE, np.full((40, 3), 5)]))
    assert (result.topology.betti, result.n_outliers) == ((2, 1, 0), 0)


def test_a_shuffled_loader_keeps_one_order_and_leaves_the_generator_alone():
    loader = DataLoader(TensorDataset(torch.from_numpy(CIRCLE)), batch_size=64, shuffle=True)
    source, before = Source(loader, 0), torch.get_rng_state()
    assert torch.equal(torch.cat(list(source)), torch.cat(list(source)))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_column_that_drowns_the_others_is_named():
    assert "Column 1 (from 0)" in " ".join(quick(CIRCLE * [1, 1000, 1]).topology.warnings)


def test_the_inliers_error_ignores_outliers():
    rows = np.concatenate([CIRCLE, np.random.default_rng(0).uniform(-30, 30, (40, 3))])
    result = quick(rows)
    assert result.inlier_unexplained_variance < 0.01 < result.unexplained_variance


def with_entry(value):
    rows = CIRCLE.astype(float)
    rows[317, 2] = value
    return np.split(rows, 4)


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        (with_entry(np.nan), {}, ValueError, "nan at row 317, column 2"),
        (with_entry(1e300), {}, ValueError, "row 317, column 2"),
        (np.ma.masked_greater(CIRCLE, 0.5), {}, ValueError, "masked entries"),
        (CIRCLE.tolist(), {}, TypeError, "nested lists"),
        (FRAME.convert_dtypes().mask(FRAME.eq(CIRCLE[9, 1])), {}, TypeError, "<NA> at row 9, column 1"),
        (FRAME.assign(name="1.5"), {}, TypeError, "'1.5' at row 0, column 3"),
        (FRAME.assign(time=pd.Timestamp(0)), {}, TypeError, "Timestamp.* column 3"),
        (FRAME.to_records(), {}, TypeError, "structured_to_unstructured"),
        (CIRCLE[:5], {}, ValueError, "at least 10 rows, got 5"),
        ([], {}, ValueError, "at least 10 rows, got 0"),
        (np.ones((50, 3)), {}, ValueError, "must vary"),
        (np.r_[np.zeros((100, 3)), np.ones((1, 3))], {}, ValueError, "data must vary.*outliers"),
        (CIRCLE[:, 0], {}, ValueError, r"shape \[rows, D\]"),
        ([CIRCLE, CIRCLE[:, :2]], {}, ValueError, "D = 3 in every batch"),
        (CIRCLE.astype(complex), {}, TypeError, "real numbers"),
        (iter([CIRCLE]), {}, TypeError, "re-iterable"),
        ("rows.npy", {}, TypeError, "got str"),
        (CIRCLE, {"chart_dim": 4}, ValueError, "chart_dim must be at most"),
        (CIRCLE, {"n_charts": 1000}, ValueError, "rows left for training"),
        (CIRCLE, {"n_charts": 4, "top_k": 5}, ValueError, "top_k must be at most"),
        (CIRCLE, {"n_charts": 10**13}, ValueError, "n_charts must be at most 32,768"),
        (CIRCLE, {"top_k": 10**30}, ValueError, "top_k must be at most 32,768"),
        (CIRCLE, {"steps": 10**30}, ValueError, "steps must be at most"),
        (CIRCLE, {"chart_dim": 10**30}, ValueError, "chart_dim must be at most"),
        (np.eye(30, 500), {"chart_dim": 400}, ValueError, "chart_dim must be at most the number of rows"),
        (np.eye(400, 3000), {"chart_dim": 400, "n_charts": 9000}, ValueError, r"n_charts \* chart_dim \* D"),
        (np.eye(3, 10**6), {}, ValueError, "at least 10 rows, got 3"),
        (sparse.eye(100, 10**10), {}, ValueError, "too wide.*D = 10,000,000,000"),
        (CIRCLE, {"steps": -1}, ValueError, "steps must be at least 0"),
        (CIRCLE, {"seed": 0.5}, TypeError, "seed must be an integer"),
        (CIRCLE, {"backend": "gpu"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_input(data, options, error, message):
    with pytest.raises(error, match=message):
        quick(data, **options)


@pytest.mark.parametrize(("stray", "offset"), [(1e8, 0), (0, 1e9)])
def test_a_stray_first_batch_does_not_set_the_origin(stray, offset):
    result = quick([np.full((1, 3), float(stray)), CIRCLE.astype(float) + offset])
    assert (result.topology.betti, result.topology.reliable, result.outliers.tolist()) == (
        (1, 1, 0),
        True,
        [0],
    )

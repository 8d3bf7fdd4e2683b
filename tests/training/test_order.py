"""The order in which rows come does not decide the fit."""

import collections
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from fastatlas import AtlasAutoencoder
from tests.training.helpers import DIM, Crash, blank, circle, crash_at, file_size_limit, quick, same

SHUFFLED = circle(6000)
ORDERED = SHUFFLED[torch.atan2(SHUFFLED[:, 1] - 3, SHUFFLED[:, 0] - 3).argsort()]
OPTIONS = {"batch_size": 128, "buffer_rows": 1024, "sample_rows": 1024, "log_every": 1000}


def trained(data, **options):
    layer = AtlasAutoencoder(DIM, 24, 1)
    return layer, quick(layer, data, **OPTIONS | options)


@torch.no_grad()
def error(layer, rows):
    return float((layer(rows) - rows).square().sum(1).mean())


@pytest.mark.parametrize("form", [list, iter, lambda batches: DataLoader(batches, None)])
@pytest.mark.parametrize("steps", [None, 10])
def test_sorted_batches_give_the_layer_that_one_array_gives(form, steps):
    expected, _ = trained(ORDERED, steps=steps)
    layer, _ = trained(form(ORDERED.split(100)), steps=steps)
    assert same(layer, expected) and error(layer, SHUFFLED) < 2 * DIM * 0.02**2


@pytest.mark.parametrize("form", [iter, lambda batches: DataLoader(batches, None)])
@pytest.mark.parametrize(
    "later",
    [circle(2000, 1) + 2, SHUFFLED[:60] * torch.eye(DIM)[0] + 100, ORDERED[:600].repeat(5, 1)],
    ids=["new", "far", "narrow"],
)
def test_a_stream_that_moves_on_late_is_fitted_whole(form, later):
    rows = torch.cat([SHUFFLED[:3000], later])
    layer, _ = trained(form(rows.split(100)))
    for part in (SHUFFLED[3000:], later):
        assert error(layer, part) < 0.01  # of a variance of about 1


def test_steps_end_an_endless_stream_that_drifts():
    layer, result = trained(itertools.cycle(ORDERED.split(500)), steps=10)
    assert result.steps == 10 and error(layer, SHUFFLED) < 2 * DIM * 0.02**2


@settings(max_examples=10)
@given(st.integers(0, 2**31), st.sampled_from([1, 2, 20]), st.sampled_from([0, 0.03]), st.booleans())
def test_a_steady_stream_is_never_stored(seed, dim, huge_share, is_discrete):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randn(3000, dim, generator=generator)
    rows[torch.rand(3000, generator=generator) < huge_share] *= 100
    rows = rows.round() if is_discrete else rows
    with file_size_limit(0):
        result = quick(
            AtlasAutoencoder(dim, 2, 1), iter([rows]), batch_size=512, buffer_rows=1024, sample_rows=0
        )
    assert result.rows == 3000


def test_a_drifting_stream_that_the_disk_cannot_hold_is_refused():
    with file_size_limit(50_000), pytest.raises(OSError, match=r"rows drift.*Shuffle"):
        quick(layer := blank(), iter(ORDERED.split(100)))
    assert same(layer, blank())


@pytest.mark.slow
def test_a_run_that_starts_over_resumes_from_any_step(tmp_path):
    batches = torch.cat([SHUFFLED[:500], circle(300, 1) + 4]).split(70)
    expected = quick(unbroken := blank(), iter(batches), log_every=2)
    assert expected.rows > 800
    saving = {"checkpoint_dir": tmp_path, "checkpoint_every": 2, "log_every": 2}
    for step in range(6, expected.steps, 4):
        with pytest.raises(Crash):
            quick(blank(), iter(batches), on_log=crash_at(step), **saving)
    for _ in range(2):
        result = quick(layer := blank(), iter(batches), **saving)
        assert same(layer, unbroken) and result.history == expected.history


@pytest.mark.parametrize(
    ("form", "repeats"),
    [
        (lambda rows: DataLoader(rows, 7), 1),
        (lambda rows: DataLoader(rows, 500), 8),
        (lambda rows: collections.deque(rows.split(500)), 1),
    ],
)
def test_steps_that_end_within_the_first_class_fit_every_class(form, repeats):
    rows = torch.cat([SHUFFLED.repeat(repeats, 1), SHUFFLED.repeat(repeats, 1) + 2])
    layer, result = trained(form(rows), steps=10)
    assert result.steps == 10 and error(layer, SHUFFLED) < 0.01 and error(layer, SHUFFLED + 2) < 0.01


def test_a_steady_loader_is_never_stored():
    with file_size_limit(0):
        assert trained(DataLoader(SHUFFLED, 1500), steps=10)[1].steps == 10

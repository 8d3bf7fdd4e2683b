"""Memory follows the data, and not the sizes that are allowed for."""

import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.memory import peak_bytes
from fastatlas import AtlasAutoencoder, fit
from fastatlas.training import Reservoir

on_linux = pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")


def ring(n_rows, dim):
    angles = np.linspace(0, 2 * np.pi, n_rows, endpoint=False)
    return np.c_[np.cos(angles), np.sin(angles)] @ np.random.default_rng(0).normal(size=(2, dim))


@given(st.integers(0, 60), st.lists(st.integers(0, 40), max_size=6))
def test_a_growing_reservoir_draws_as_the_textbook_one(size, lengths):
    rows = torch.arange(sum(lengths), dtype=torch.float64)[:, None]
    reservoir = Reservoir(size, 1, np.random.default_rng(0))
    for batch in rows.split(lengths):
        reservoir.add(batch)
    expected = list(range(min(size, len(rows))))
    for row, lot in enumerate(np.random.default_rng(0).random(len(rows))):
        if row >= size and (slot := int(lot * (row + 1))) < size:
            expected[slot] = row
    assert reservoir.rows[:, 0].tolist() == reservoir.positions.tolist() == expected


def test_nothing_is_reserved_for_absent_rows():
    rows = ring(40, 2000)  # 8,192 such rows would take 131 MB
    fit(rows, 1, steps=0, progress=False)  # which imports what it needs
    tracemalloc.start()  # it sees NumPy's memory, touched or not
    try:
        fit([rows[:20], rows[20:]], 1, steps=0, progress=False)
        assert tracemalloc.get_traced_memory()[1] < 20 * rows.nbytes
    finally:
        tracemalloc.stop()


@on_linux
@pytest.mark.slow
def test_placing_charts_stays_far_below_a_table_of_rows_by_charts():
    rows, layer = torch.randn(65536, 4), AtlasAutoencoder(4, 1024, 2, top_k=8)
    assert peak_bytes(lambda: layer.initialize(rows), "cpu") < 65536 * 1024 * 4 / 2


@on_linux
@pytest.mark.slow
def test_rows_that_are_too_wide_for_the_kernels():
    rows, results = ring(400, 16400).astype(np.float32), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        peak = peak_bytes(lambda: results.append(fit(rows, 1, steps=1, progress=False)), "cpu")
    assert peak < 700e6
    assert sum("reference" in str(warning.message) for warning in caught) == 1
    assert (results[0].backend, results[0].layer.backend) == ("reference", "auto")

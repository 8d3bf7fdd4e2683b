"""`fastatlas.sklearn.Atlas`."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import make_swiss_roll
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastatlas
from fastatlas.sklearn import Atlas
from tests.analysis.helpers import ring

TURNS = np.random.default_rng(0).uniform(0, 2 * np.pi, 1200)
SIDES = np.arange(1200) % 2
RINGS = ring(TURNS) + 4 * SIDES[:, None]


@pytest.fixture(scope="module")
def fitted():
    return Atlas(chart_dim=1, random_state=3, steps=0).fit(RINGS[:800])


@parametrize_with_checks([Atlas(steps=2)])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_it_gives_the_shape_and_the_pieces_of_new_rows(fitted):
    assert (fitted.betti_, fitted.reliable_, fitted.chart_dim_) == ((2, 2, 0), True, 1)
    assert adjusted_rand_score(SIDES[:800], fitted.labels_) == 1
    assert adjusted_rand_score(SIDES[800:], fitted.predict(RINGS[800:])) == 1


def test_it_agrees_with_the_functions_for_the_same_seed(fitted):
    result = fastatlas.fit(RINGS[:800], 1, steps=0, seed=3, progress=False)
    expected = fastatlas.layout(result.layer, result.topology, RINGS).numpy()
    np.testing.assert_allclose(fitted.transform(RINGS), expected, atol=1e-4)
    np.testing.assert_array_equal(
        fitted.predict(RINGS), fastatlas.pieces(result.layer, result.topology, RINGS)
    )


def test_clones_pickles_and_other_kinds_of_table_give_the_same_map(fitted):
    expected = fitted.transform(RINGS[:800])
    np.testing.assert_array_equal(clone(fitted).fit_transform(RINGS[:800]), expected)
    np.testing.assert_array_equal(clone(fitted).fit_predict(RINGS[:800]), fitted.labels_)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).transform(RINGS[:800]), expected)
    for table in (RINGS[:800].tolist(), sparse.coo_array(RINGS[:800])):
        np.testing.assert_array_equal(fitted.transform(table), expected)


def test_a_pipeline_unrolls_a_swiss_roll_for_a_linear_model():
    rows, along = make_swiss_roll(3000, random_state=0)
    pipeline = make_pipeline(
        StandardScaler(), Atlas(chart_dim=2, random_state=0, steps=0), LinearRegression()
    )
    assert pipeline.fit(rows[:2500], along[:2500]).score(rows[2500:], along[2500:]) > 0.95


def test_data_frames_keep_their_index_and_their_columns_are_checked():
    frame = pd.DataFrame(RINGS, columns=["x", "y"], index=np.arange(1200) + 7)
    atlas = Atlas(chart_dim=1, random_state=0, steps=0).set_output(transform="pandas")
    positions = atlas.fit_transform(frame)
    assert list(positions.columns) == list(atlas.get_feature_names_out()) == ["atlas0", "atlas1"]
    assert positions.index.equals(frame.index)
    with pytest.raises(ValueError, match="same order"):
        atlas.predict(frame[["y", "x"]])


def test_a_fit_that_is_refused_leaves_the_estimator_unfitted():
    atlas = Atlas(chart_dim=0)
    with pytest.raises(ValueError, match="chart_dim"):
        atlas.fit(RINGS)
    with pytest.raises(NotFittedError):
        atlas.transform(RINGS)


@pytest.mark.slow
def test_scikit_learn_is_optional():
    program = """
import sys, torch
sys.modules["sklearn"] = None  # importing it now fails
import fastatlas
from fastatlas import *
angle = torch.linspace(0, 2 * torch.pi, 300)
circle = torch.stack([angle.cos(), angle.sin()], 1)
result = fit(circle, 1, steps=0, progress=False)
assert layout(result.layer, result.topology, circle).shape == (300, 2)
fastatlas.sklearn
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError: fastatlas.sklearn needs scikit-learn" in done.stderr.splitlines()[-1]

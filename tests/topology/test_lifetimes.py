import numpy as np
import pytest
from scipy.spatial.distance import cdist

from fastatlas.topology.lifetimes import lasting_features


def ring(n_charts, x=0.0):
    """Charts on a circle around (x, 0), each 1 from the next."""
    angles = 2 * np.pi * np.arange(n_charts) / n_charts
    return np.c_[np.cos(angles), np.sin(angles)] / (2 * np.sin(np.pi / n_charts)) + (x, 0)


def flat_torus(side):
    return np.c_[np.repeat(ring(side), side, axis=0), np.tile(ring(side), (side, 1))]


@pytest.mark.parametrize(
    ("charts", "betti"),
    [
        (ring(20), (1, 1, 0)),
        (ring(20)[:14], (1, 0, 0)),
        (np.r_[ring(20), ring(12, x=30)], (2, 2, 0)),
        (ring(4), (1, 0, 0)),
        (flat_torus(10), (1, 2, 1)),
    ],
    ids=["ring", "arc", "two rings", "the crack between four charts", "torus"],
)
def test_features_that_outlive_chance(charts, betti):
    count = lasting_features(cdist(charts, charts), rows_per_chart=30)
    assert count.betti == betti
    assert count.clarity > 0.9


def test_a_loop_near_the_limit_of_chance_is_unclear():
    assert lasting_features(cdist(ring(6), ring(6)), rows_per_chart=30).clarity < 0.6


def test_a_nerve_with_no_geometry_is_not_read():
    distances = np.random.default_rng(0).uniform(1, 2.5, (600, 600))
    distances = np.triu(distances, 1) + np.triu(distances, 1).T
    assert lasting_features(distances, rows_per_chart=30) is None

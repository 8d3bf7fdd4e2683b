"""Data on which an answer may be wrong: it must then not be reliable, and the warning must name the cause."""

import numpy as np
import pytest
from numpy import cos, pi, sin
from sklearn.datasets import make_moons

from benchmarks.topology.noisy_shapes import NOISY, noisy_cloud
from benchmarks.topology.shapes import SHAPES, cloud, klein_bottle, torus
from fastatlas import circular_coordinates, fit
from tests.fitting.helpers import slow_but_first

RING, TORUS = (1, 1, 0), (1, 2, 1)


def read(rows, chart_dim=None, **options):
    return fit(rows, chart_dim, steps=0, progress=False, **options).topology


def assert_doubted(topology, cause):
    assert topology.reliable is False
    assert cause in " ".join(topology.warnings)


def angles(count, seed=0):
    return np.random.default_rng(seed).uniform(0, 2 * pi, (2, count))


@pytest.mark.parametrize(
    ("radius", "n_rows"), slow_but_first([(25, 1500), (6, 4000), (10, 4000), (15, 20_000), (25, 20_000)])
)
def test_a_thin_torus_is_never_a_reliable_ring(radius, n_rows):
    topology = read(torus(radius)(np.random.default_rng(0), n_rows))
    if topology.betti != TORUS:
        assert_doubted(topology, "hollow")


@pytest.mark.slow
def test_finer_covers_resolve_a_thin_torus_and_no_advice_asks_for_rows_that_would_not_be_used():
    rng = np.random.default_rng(0)
    assert read(torus(6)(rng, 50_000), 2).betti == TORUS
    too_thin = read(torus(60)(rng, 50_000), 2)
    assert_doubted(too_thin, "a part of the data alone")
    assert "More rows" not in " ".join(too_thin.warnings)


def test_a_noisy_tube_is_doubted_when_it_is_called_a_curve():
    u, v = angles(1500)
    rows = np.c_[cos(u), sin(u), 0.3 * cos(v), 0.3 * sin(v), np.zeros((1500, 16))]
    topology = read(np.random.default_rng(1).normal(rows, 0.05), 1)
    assert topology.betti == TORUS or not topology.reliable


@pytest.mark.parametrize("noise", slow_but_first([0, 0.001, 0.005, 0.1]))
def test_a_bent_curve_is_not_hollow(noise):
    topology = read(cloud(SHAPES["trefoil knot"], 0, rows=1500, noise=noise))
    assert (topology.betti, topology.reliable) == (RING, True)


@pytest.mark.parametrize(("radius", "n_rows"), slow_but_first([(1.5, 2000), (1.2, 4000)]))
def test_a_fat_klein_bottle_is_right_or_not_reliable(radius, n_rows):
    topology = read(klein_bottle(radius)(np.random.default_rng(0), n_rows))
    assert topology.betti == RING or not topology.reliable


@pytest.mark.parametrize("scales", slow_but_first([[100, 1, 0], [100, 1, 80]]))
def test_units_that_hide_a_loop_are_named(scales):
    x, y = cloud(SHAPES["circle"], 0, rows=1500, noise=0.004).T
    assert_doubted(read(np.c_[x, y, x] * scales), "units decide the answer")


def test_a_column_of_faint_noise_raises_no_doubt():
    rows = cloud(SHAPES["uneven circle"], 0, rows=1500)
    assert rows[:, 2].std() < rows[:, 1].std() / 20
    topology = read(rows)
    assert (topology.betti, topology.reliable) == (RING, True)


def test_a_gap_that_chance_could_leave_is_doubted_and_a_wide_one_is_not():
    def arc(gap):
        """A circle of 1,500 rows, less an arc of `gap` row spacings."""
        t = angles(1500)[0] * (1 - gap / 1500)
        return read(np.c_[cos(t), sin(t)])

    narrow, wide = arc(22), arc(100)
    assert narrow.betti == wide.betti == (1, 0, 0)
    assert_doubted(narrow, "has a gap")
    assert wide.reliable


@pytest.mark.slow
def test_scan_lines_are_not_reliable_pieces():
    u, v = (each.ravel() for each in np.meshgrid(np.arange(40) * pi / 20, np.arange(40) * pi / 20))
    assert_doubted(read(np.c_[6 * cos(u), 6 * sin(u), cos(v), sin(v)]), "scan lines")


@pytest.mark.parametrize("seed", slow_but_first([1, 2, 3]))
def test_a_tube_whose_ends_fade_out_is_not_a_reliable_sphere(seed):
    t = angles(1000, seed)[0]
    rows = np.c_[cos(t), sin(t), np.random.default_rng(seed + 1).normal(0, 1.5, 1000)]
    topology = read(rows, seed=seed)
    assert topology.betti == RING or not topology.reliable


@pytest.mark.parametrize(
    ("name", "seed"), slow_but_first([("cylinder", 1), ("cylinder", 0), ("circle", 0), ("flat torus", 0)])
)
def test_shuffled_columns_give_no_reliable_loop_or_void(name, seed):
    rows = np.random.default_rng(seed).permuted(cloud(SHAPES[name], seed, rows=1000), axis=0)
    topology = read(rows, 2, seed=seed)
    assert not (topology.reliable and any(topology.betti[1:]))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "sigma"), [("eyeglasses", 0.3), ("linked circles", 0.3), ("circle", 1.0)])
def test_what_noise_hides_is_not_marked_reliable(name, sigma):
    topology = read(noisy_cloud(NOISY[name], 0, sigma), 1)
    if topology.betti != NOISY[name].betti:
        assert_doubted(topology, "can hide a loop")


@pytest.mark.slow
def test_a_wrong_chart_dim_is_not_marked_reliable():
    assert_doubted(read(cloud(SHAPES["torus"], 0, rows=2000), 1), "Try chart_dim=2")
    assert_doubted(read(noisy_cloud(NOISY["circle"], 0, 0.35), 2), "too thick")


@pytest.mark.parametrize(("name", "n_rows"), [("torus", 300), ("Klein bottle", 500)])
def test_few_rows_are_not_reliable(name, n_rows):
    assert_doubted(read(cloud(SHAPES[name], 0, rows=n_rows), 2), "too few")


@pytest.mark.parametrize(("height", "n_rows"), slow_but_first([(0.9, 1500), (0.95, 1500), (0.95, 4000)]))
def test_a_sphere_with_a_small_hole_is_not_a_reliable_sphere(height, n_rows):
    rows = np.random.default_rng(1).normal(size=(n_rows, 3))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    topology = read(rows[rows[:, 2] < height])
    if topology.betti != (1, 0, 0):
        assert_doubted(topology, "a small hole")


def test_a_small_piece_needs_as_many_rows_as_it_would_alone():
    t = angles(1070)[0]
    rows = np.c_[cos(t), sin(t)]
    rows[1000:] = 0.3 * rows[1000:] + 4
    assert_doubted(read(rows), "too few")


@pytest.mark.parametrize(("seed", "cause"), [(0, "has a gap"), (3, "too few")])
def test_chance_gaps_do_not_cut_a_line_into_reliable_pieces(seed, cause):
    topology = read(np.random.default_rng(seed).exponential(size=(1000, 1)) * [1, 2, 3])
    if topology.betti != (1, 0, 0):
        assert_doubted(topology, cause)


@pytest.mark.parametrize(("noise", "seed"), slow_but_first([(0.15, 0), (0.15, 4), (0.12, 2), (0.18, 3)]))
def test_two_arcs_that_noise_joins_are_not_a_reliable_ring(noise, seed):
    topology = read(make_moons(1000, noise=noise, random_state=seed)[0])
    if topology.betti != (2, 0, 0):
        assert_doubted(topology, "has tails")


@pytest.mark.parametrize("height", [0, 0.001])
def test_a_spare_column_does_not_make_noisy_rows_look_clean(height):
    flat = make_moons(1000, noise=0.15, random_state=1)[0]
    assert_doubted(read(np.c_[flat, np.random.default_rng(0).normal(0, height, 1000)]), "too thick")


def test_a_doubt_says_which_piece_it_is_about():
    blob = np.random.default_rng(0).normal(10, 1, (1000, 2))
    rows = np.r_[cloud(SHAPES["circle"], 0, rows=3000), blob]
    assert_doubted(read(rows), "In the piece that holds 24.")


def test_a_layer_that_cannot_show_the_answer_says_so_and_gives_no_angles():
    rows = cloud(SHAPES["flat torus"], 0, rows=2000)
    result = fit(rows, n_charts=5, steps=0, progress=False)
    assert result.topology.betti == TORUS
    assert_doubted(result.topology, "Change n_charts")
    assert not any(word in " ".join(result.topology.warnings) for word in ("window", "were placed"))
    with pytest.warns(UserWarning, match="not reliable"), pytest.raises(ValueError, match="must show"):
        circular_coordinates(result.layer, result.topology, rows)

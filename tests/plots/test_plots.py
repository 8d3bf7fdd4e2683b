import dataclasses
import io

import matplotlib
import numpy as np
import pytest
import torch

from examples.angle_errors import angle_errors
from fastatlas import AtlasAutoencoder, layout, ops, plots, read_topology
from fastatlas.fitting.result import Checkpoint
from fastatlas.plots import _camera
from tests.analysis.helpers import atlas, ring, shape_atlas

CIRCLE = ring(np.linspace(0, 2 * np.pi, 400, endpoint=False))


def circle_atlas(dim=2, n_charts=12, chart_dim=1, **options):
    angles = torch.linspace(0, 2 * torch.pi, 400)
    basis = torch.linalg.qr(torch.randn(max(dim, 2), 2, generator=torch.Generator().manual_seed(0))).Q[:dim]
    rows = torch.stack([angles.cos(), angles.sin()], 1) @ basis.T
    layer = AtlasAutoencoder(dim, n_charts, chart_dim, track_overlap=True, **options)
    layer.initialize(rows)
    with torch.no_grad():
        layer(rows)
    return layer, rows, read_topology(layer.overlap.compute())


@pytest.mark.parametrize("dim", [2, 3, 20])
def test_the_nerve_is_drawn_on_the_data(dim):
    layer, rows, topology = circle_atlas(dim)
    tracked = layer.overlap.compute()
    figure = plots.nerve(layer, rows, topology)
    points, edges, *_, loop, _ = figure.axes[0].collections
    assert figure.get_suptitle() == "1 piece, 1 loop, 0 voids"
    np.testing.assert_allclose(np.linalg.norm(np.asarray(points.get_offsets()), axis=1), 1, atol=0.02)
    assert len(edges.get_segments()) == len(topology.nerve.edges)
    np.testing.assert_allclose(np.linalg.norm(loop.get_segments(), axis=-1), 1, atol=0.1)
    assert len(loop.get_segments()) == len(topology.nerve.loops()[0])
    assert layer.training and torch.equal(layer.overlap.compute(), tracked)


@pytest.mark.parametrize(
    "options", [{"dim": 1, "n_charts": 1}, {"dim": 5, "n_charts": 6, "chart_dim": 2, "top_k": 2}]
)
def test_every_picture_renders_and_leaves_matplotlib_alone(options):
    layer, rows, topology = circle_atlas(**options)
    settings = dict.copy(matplotlib.rcParams)
    figures = [
        plots.nerve(layer, rows.numpy(), topology),
        plots.coordinates(layer.bfloat16(), rows.bfloat16().view(4, 100, -1)),
        plots.layout(layer, rows, topology),
        plots.barcode(topology),
        plots.overlap(layer.overlap.compute()),
        plots.history([Checkpoint(0, 0.1, 0.2, 0.0, topology.betti)]),
    ]
    for figure in figures:
        figure.savefig(io.BytesIO(), dpi=30)
        assert figure.canvas.manager is None  # pyplot doesn't hold it
    assert dict.copy(matplotlib.rcParams) == settings


def test_rows_are_coloured_by_their_angle():
    layer, rows, topology = circle_atlas(3)
    dots = plots.angles(layer, rows, topology).axes[0].collections[0]
    x, y = np.asarray(dots.get_offsets()).T
    assert angle_errors(np.radians(np.asarray(dots.get_array()))[:, None], np.arctan2(y, x)).max() < 6


def test_the_map_is_drawn_with_a_colour_and_a_label_for_each_piece():
    rows = np.vstack([CIRCLE, CIRCLE + 5])
    layer, topology = atlas(rows, 30, 1)
    axes = plots.layout(layer, rows, topology, outliers=[0]).axes[0]
    dots = axes.collections[0]
    np.testing.assert_allclose(dots.get_offsets(), layout(layer, topology, rows[1:]).numpy(), atol=1e-5)
    first, second = (np.unique(part, axis=0) for part in np.split(dots.get_facecolors(), [len(CIRCLE) - 1]))
    assert len(first) == len(second) == 1 and (first != second).any()
    assert [label.get_text() for label in axes.texts] == ["piece 0", "piece 1"]


def test_the_map_says_when_its_pieces_are_not_those_of_its_title():
    rows = np.vstack([CIRCLE, CIRCLE + 5])
    layer, topology = atlas(rows, 30, 1)
    assert plots.layout(layer, rows, topology).axes[0].get_title() == "coloured by piece"
    of_the_covers = dataclasses.replace(topology, betti=(1, 2, 0))  # as when `fit` finds no gate to show it
    assert "charts form 2 pieces" in plots.layout(layer, rows, of_the_covers).axes[0].get_title()


def test_each_loop_is_seen_face_on_with_only_its_own_rows():
    rows = np.zeros((2, len(CIRCLE), 5))
    rows[0, :, :2], rows[1, :, 2:4], rows[1, :, 4] = CIRCLE, CIRCLE, 10  # in planes at right angles
    layer, topology = atlas(rows.reshape(-1, 5), 30, 1)
    for axes in plots.loops(layer, rows, topology).axes[:2]:
        points = np.asarray(axes.collections[0].get_offsets())
        assert len(points) == len(CIRCLE)
        np.testing.assert_allclose(np.linalg.norm(points - points.mean(0), axis=1), 1, atol=0.01)
    for axes in plots.angles(layer, rows, topology).axes[:2]:
        coloured, grey = axes.collections
        assert len(coloured.get_offsets()) == len(grey.get_offsets()) == len(CIRCLE)
    # Rows of one piece alone leave the other loop's panel empty.
    for draw in (plots.loops, plots.angles):
        figure = draw(layer, rows[0], topology)
        assert sorted(len(axes.collections[0].get_offsets()) for axes in figure.axes[:2]) == [0, len(CIRCLE)]
        figure.savefig(io.BytesIO(), dpi=30)


def test_both_loops_of_a_torus_show_their_holes():
    layer, topology, rows = shape_atlas("torus", 150)
    for axes in plots.loops(layer, rows, topology).axes[:2]:
        middle = axes.patches[0].get_xy()[:-1].mean(0)
        assert np.linalg.norm(np.asarray(axes.collections[0].get_offsets()) - middle, axis=1).min() > 0.5


def test_panels_hold_the_charts_own_coordinates():
    layer, rows, _ = circle_atlas(3, chart_dim=2)
    with torch.no_grad():
        expected = layer.encode(rows[layer(rows, return_details=True).alpha.argmax(1) == 7])[:, 7]
    dots = plots.coordinates(layer, rows, charts=[7]).axes[0].collections[0]
    np.testing.assert_allclose(dots.get_offsets(), expected, atol=1e-5)


def test_overlaps_are_labelled_with_their_charts():
    W = ops.overlap(torch.randn(50, 6, generator=torch.Generator().manual_seed(0)).softmax(1)).numpy()
    axes = plots.overlap(W).axes[0]
    order = [int(label.get_text()) for label in axes.get_yticklabels()]
    np.testing.assert_allclose(axes.images[0].get_array(), W[np.ix_(order, order)])


def test_an_empty_tracker_can_be_drawn():
    W = np.zeros((4, 4))
    for figure in (plots.overlap(W), plots.barcode(read_topology(W))):
        figure.savefig(io.BytesIO(), dpi=30)
    assert figure.get_suptitle().endswith("0 pieces, 0 loops, 0 voids")


def test_the_far_side_of_a_sphere_is_hidden():
    points = np.random.default_rng(0).normal(size=(2000, 3))
    seen = _camera.view(points / np.linalg.norm(points, axis=1, keepdims=True), [], 40)
    visible = _camera.visibility(seen)
    assert visible[seen[:, 2] > 0.6].min() > 0.7 and visible[seen[:, 2] < -0.6].mean() < 0.05


def test_bad_input():
    layer, rows, topology = circle_atlas()
    with pytest.raises(ValueError, match=r"\[..., 2\], got \[400, 1\]"):
        plots.nerve(layer, rows[:, :1], topology)
    with pytest.raises(TypeError, match="got list"):
        plots.nerve(layer, [rows], topology)
    with pytest.raises(ValueError, match="this layer's 3 charts"):
        plots.nerve(AtlasAutoencoder(2, 3, 1), rows, topology)
    with pytest.raises(ValueError, match="between 0 and 11"):
        plots.coordinates(layer, rows, charts=[12])
    rows[5] = torch.nan
    with pytest.raises(ValueError, match="row 5"):
        plots.coordinates(layer, rows)


def test_outliers_are_left_out():
    layer, rows, topology = circle_atlas(3)
    rows[7] = 30
    points = plots.nerve(layer, rows, topology, outliers=[7]).axes[0].collections[0].get_offsets()
    assert len(points) == 399 and np.abs(points).max() < 1.1

"""Charts along the neighbour graph, and the gate that imitates them."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastatlas.geometry import Cover
from fastatlas.geometry.graph_charts import (
    assign_charts,
    chart_distances,
    chart_means,
    neighbour_graph,
    spread_weights,
)
from fastatlas.geometry.graph_gate import train_gate
from fastatlas.geometry.neighbours import find_neighbours


def two_close_lines():
    """They are closer together than a chart is long, so plain k-means would put centres between them."""
    along = torch.linspace(0, 1, 500).repeat(2)
    return torch.stack([along, 0.04 * (torch.arange(1000) >= 500)], 1)


def test_no_chart_and_no_overlap_spans_a_gap():
    graph = neighbour_graph(find_neighbours(two_close_lines()))
    labels = assign_charts(graph, 10, np.random.default_rng(0))
    is_upper = chart_means(graph.rows, labels)[:, 1] > 0.02
    assert len(is_upper) == 10
    assert np.array_equal(is_upper[labels], np.arange(1000) >= 500)
    assert np.array_equal(chart_distances(graph, labels).isinf(), is_upper[:, None] != is_upper)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(20, 300), st.integers(1, 12), st.integers(2, 8))
def test_distances_are_symmetric_and_weights_sum_to_one(seed, n_rows, dim, n_charts):
    rng = np.random.default_rng(seed)
    graph = neighbour_graph(find_neighbours(torch.from_numpy(rng.normal(size=(n_rows, dim))).float()))
    labels = assign_charts(graph, n_charts, rng)
    distances = chart_distances(graph, labels)
    assert np.bincount(labels).all()
    assert torch.equal(distances, distances.T) and not distances.diagonal().any() and (distances >= 0).all()
    np.testing.assert_allclose(spread_weights(graph, labels, 3).sum(1), 1, rtol=1e-5)


def test_even_steps_are_told_from_random_ones():
    def circle(angles):
        return find_neighbours(torch.stack([angles.cos(), angles.sin()], 1))

    assert circle(torch.arange(200) * torch.pi / 100).is_evenly_spaced()
    random = torch.from_numpy(np.random.default_rng(0).uniform(0, 2 * np.pi, 200)).float()
    assert not circle(random).is_evenly_spaced()


def test_a_trained_gate_finds_the_linear_gate_that_made_its_targets():
    rng = np.random.default_rng(0)
    rows, centres = (torch.from_numpy(rng.normal(size=(n, 3))).float() for n in (1000, 6))

    def weights(cover):
        offsets = 0 if cover.offsets is None else cover.offsets
        return (offsets - torch.cdist(rows, cover.centres).square() / cover.temperature).softmax(1)

    targets = weights(Cover(centres + 0.3 * rows[:6], 2.0, rows[6:12, 0]))
    start = Cover(centres, 1.0)
    assert (weights(start) - targets).abs().max() > 0.3
    assert (weights(train_gate(start, rows, targets)) - targets).abs().max() < 0.02

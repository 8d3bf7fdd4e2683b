"""The tracked W gives the data's Betti numbers, or says that it cannot."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from fastatlas import AtlasAutoencoder, OverlapTracker, read_topology
from tests.layer.helpers import (
    CHARTS,
    DIM,
    assert_near,
    gates,
    make,
    overlap_of,
    ring,
    routing,
    rows,
    take_steps,
    torus,
)


def circle_times_sphere(n_rows):
    return torch.cat([nn.functional.normalize(torch.randn(n_rows, width)) for width in (2, 3)], 1)


def placed(x, n_charts, chart_dim, **options):
    layer = AtlasAutoencoder(x.shape[1], n_charts, chart_dim, track_overlap=True, **options)
    layer.initialize(x)
    return layer


def reading_after(layer, x, batch_size=250):
    layer.overlap.reset()
    with torch.no_grad():
        for batch in x.split(batch_size):
            layer(batch)
    return read_topology(layer.overlap.compute())


@pytest.mark.parametrize(
    ("shape", "n_charts", "chart_dim", "betti"),
    [(ring, 32, 1, (1, 1, 0)), (torus, 96, 2, (1, 2, 1)), (circle_times_sphere, 128, 3, (1, 1, 1))],
)
def test_a_small_top_k_reads_the_shape(shape, n_charts, chart_dim, betti):
    x = shape(5000)
    layer = placed(x, n_charts, chart_dim)
    for layer.top_k in (1, 2, 3):
        assert reading_after(layer, x).betti == betti


@pytest.mark.parametrize("gate", ["distance", "dropout", "hooked"])
@pytest.mark.parametrize("top_k", [1, 2])
def test_tracking_more_charts_leaves_the_output_as_it_was(gate, top_k):
    results = []
    for track_overlap in (False, True):
        torch.manual_seed(0)
        module = nn.Sequential(nn.Dropout(), nn.Linear(DIM, CHARTS)) if gate == "dropout" else "distance"
        layer = make(module, top_k=top_k, track_overlap=track_overlap)
        if gate == "hooked":
            layer.gate.register_forward_hook(lambda *_: None)
        output = layer(rows(30), return_details=True)
        results.append((output.x_hat, output.alpha, output.charts, output.entropy, torch.get_rng_state()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    if gate != "dropout":
        assert_near(layer.overlap.compute(), overlap_of(layer, rows(30)))


@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("batch_size", [8, 100, 2560])
def test_memory_is_measured_in_the_rows_that_count(routed, batch_size):
    tracker = OverlapTracker(2, momentum=0.05)

    def feed(chart, n_rows, counted=True):
        charts, mask = torch.full((n_rows, 1), chart), torch.full((n_rows,), counted)
        if routed:
            tracker.update(torch.ones(n_rows, 1), mask, charts=charts)
        else:
            tracker.update(torch.eye(2)[charts[:, 0]], mask)

    feed(0, 100_000)
    for batch in torch.arange(2560).split(batch_size):
        feed(1, len(batch))
        feed(1, 50, counted=False)
    assert tracker.compute()[0, 0].item() == pytest.approx(0.95**10, rel=5e-3)


@routing
def test_threads_give_the_overlaps_of_one_thread(top_k):
    layer, x = make(top_k=top_k, track_overlap=True), rows(2000)

    @torch.no_grad()
    def serve(_):
        for _ in range(25):
            layer(x)
            assert_near(layer.overlap.compute(), expected)

    expected = overlap_of(layer, x)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))


@pytest.mark.parametrize("top_k", [None, 1])
def test_part_of_a_ring_is_marked_or_read_as_the_ring(top_k):
    layer = placed(ring(4000), 32, 1, top_k=top_k)
    parts = [ring(3000, 0.1, 0.1 + share) for share in (0.2, 0.5, 0.75, 0.85, 0.9)]
    in_order = [ring(n_rows) for n_rows in (20_000, 26_000, 35_000, 80_000)]
    for x in (*parts, *in_order):
        topology = reading_after(layer, x, 1000)
        if topology.betti != (1, 1, 0):
            assert topology.reliable is False
            assert "covers only part of the atlas" in topology.warnings[-1]
    assert reading_after(layer, ring(4000)).reliable is None


def test_so_is_a_torus_with_a_hole_and_a_piece_that_has_faded():
    x = torus(6000)
    assert reading_after(placed(x, 64, 2), x[x[:, 0] < 2]).reliable is False
    x = torch.cat([ring(12_000) + torch.tensor([3.0 * piece, 0, 0]) for piece in range(5)])
    topology = reading_after(placed(x[::10], 80, 1), x)
    assert topology.betti != (5, 5, 0) and topology.reliable is False


@pytest.mark.parametrize(
    ("shape", "chart_dim", "betti"),
    [(ring, 1, (1, 1, 0)), (torus, 2, (1, 2, 1)), (lambda n_rows: ring(n_rows, 0, 0.5), 1, (1, 0, 0))],
    ids=["ring", "torus", "arc"],
)
def test_a_few_dead_charts_cast_no_doubt(shape, chart_dim, betti):
    x = shape(5000)
    layer = placed(x, 64, chart_dim)
    layer.gate.centres.detach()[:6] += 20
    topology = reading_after(layer, x)
    assert len(topology.charts) < 64 and topology.reliable is None


@gates
@routing
@pytest.mark.parametrize("frozen_gate", [False, True])
def test_an_averaged_copy_does_not_pass_off_its_old_overlaps(gate, top_k, frozen_gate):
    layer = make(gate, top_k=top_k, track_overlap=True)
    layer.gate.requires_grad_(not frozen_gate)
    optimizer = torch.optim.Adam(layer.parameters())
    take_steps(layer, optimizer, rows(9000).split(3000))
    averaged = AveragedModel(layer)
    average = averaged.module
    average.state_dict()
    assert torch.equal(average.overlap.compute(), layer.overlap.compute())

    take_steps(layer, optimizer, [rows(50, seed=1)])
    averaged.update_parameters(layer)
    loaded = make(gate, top_k=top_k, track_overlap=True)
    loaded.load_state_dict(average.state_dict())
    for stale in (pickle.loads(pickle.dumps(average)), copy.deepcopy(average).double(), loaded, average):
        with pytest.raises(RuntimeError, match="W is out of date"):
            stale.overlap.compute()
        stale(rows(20, seed=2).to(stale.enc_weight))
        assert_near(stale.overlap.compute(), overlap_of(stale, rows(20, seed=2)))


def test_a_copy_that_is_cast_or_trained_keeps_its_overlaps():
    layer = make(track_overlap=True)
    layer(rows(50))
    twin = copy.deepcopy(layer).bfloat16().float()
    assert torch.equal(twin.overlap.compute(), layer.overlap.compute())
    take_steps(twin, torch.optim.Adam(twin.parameters()), [rows(10)])
    assert twin.overlap.compute().any() and twin.overlap.count == 60

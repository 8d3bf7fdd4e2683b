import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastatlas import OverlapTracker
from tests.layer.helpers import assert_near, backends, make, overlap_of, routing, rows


@backends
@settings(max_examples=20, deadline=None, derandomize=True)
@given(sizes=st.lists(st.integers(0, 9), max_size=5), momentum=st.sampled_from([None, 0.0, 0.3, 1.0]))
def test_updates_scale_both_sums_and_then_add(backend, sizes, momentum):
    torch.manual_seed(0)
    tracker = OverlapTracker(4, momentum=momentum, backend=backend)
    total, count = torch.zeros(4, 4, dtype=torch.float64), 0
    for size in sizes:
        alpha, mask = torch.rand(size, 4, requires_grad=True), torch.rand(size) < 0.7
        tracker.update(alpha, mask)
        total, count = total * (1 - (momentum or 0)), count * (1 - (momentum or 0))
        for row in alpha.detach()[mask]:
            total, count = total + torch.minimum(row[:, None], row), count + 1
    assert_near(tracker.compute(), total / (count or 1), 1e-6)
    assert not tracker.compute().requires_grad
    assert torch.equal(tracker.compute(sync=True), tracker.compute())
    tracker.reset()
    assert not tracker.compute().any()


@backends
def test_a_tiny_late_overlap_is_not_lost(backend):
    tracker = OverlapTracker(2, backend=backend)
    tracker.update(torch.full((4096, 2), 0.5))
    tracker.update(torch.tensor([[1.0, 2.0**-24]]))
    assert tracker.compute()[0, 1].item() == (2048 + 2.0**-24) / 4097


@routing
def test_the_layer_feeds_it_in_training_mode_only(top_k):
    layer, x = make(top_k=top_k, track_overlap=True), rows(30)
    layer.eval()(x)
    assert not layer.overlap.compute().any()
    layer.train()(x[:10])
    layer(x[10:])
    expected = (0.95 * 10 * overlap_of(layer, x[:10]) + 20 * overlap_of(layer, x[10:])) / 29.5
    assert_near(layer.overlap.compute(), expected)
    assert make().overlap is None


@pytest.mark.parametrize("assign", [False, True])
def test_state_dicts_keep_the_total_and_the_count(assign):
    source = make(track_overlap=True)
    target = make(placed=False, track_overlap=True, device="meta" if assign else "cpu")
    source(rows(30))
    target.load_state_dict(source.state_dict(), assign=assign)
    for layer in (source, target):
        layer(rows(5, seed=1))
    assert torch.equal(target.overlap.compute(), source.overlap.compute())


def test_it_follows_its_module_and_its_input_between_devices():
    assert make(track_overlap=True).to("meta").overlap.compute().is_meta
    tracker = OverlapTracker(2, device="meta")
    tracker.update(torch.ones(3, 2))
    assert tracker.compute().tolist() == [[1, 1], [1, 1]]


def test_it_survives_inference_mode():
    layer, x = make(track_overlap=True), rows(10)
    with torch.inference_mode():
        layer(x)
    layer(x).sum().backward()
    assert_near(layer.overlap.compute(), overlap_of(layer, x))

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastatlas import OverlapTracker
from fastatlas.ops._track import _forgetting_factor
from tests.layer.helpers import assert_near, backends, make, overlap_of, routing, rows


def factor_for(count, n_rows, momentum):
    """Scales `count` old rows to at most the share that momentum leaves them beside `n_rows` new ones."""
    share = (1 - (momentum or 0)) ** (n_rows / 256)
    return 1 if share == 1 or not count else min(1, share * n_rows / (1 - share) / count)


@backends
@settings(max_examples=20, deadline=None, derandomize=True)
@given(sizes=st.lists(st.integers(0, 400), max_size=5), momentum=st.sampled_from([None, 0.0, 0.3, 0.9, 1.0]))
def test_updates_scale_both_sums_and_then_add(backend, sizes, momentum):
    torch.manual_seed(0)
    tracker = OverlapTracker(4, momentum=momentum, backend=backend)
    total, count = torch.zeros(4, 4, dtype=torch.float64), 0
    for size in sizes:
        alpha, mask = torch.rand(size, 4, requires_grad=True), torch.rand(size) < 0.7
        tracker.update(alpha, mask)
        counted = alpha.detach()[mask].double()
        factor = factor_for(count, len(counted), momentum)
        total = total * factor + torch.minimum(counted[:, None], counted[..., None]).sum(0)
        count = count * factor + len(counted)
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
    expected = overlap_of(layer, x)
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


@pytest.mark.parametrize("momentum", [0.05, 0.9, 1 - 1e-7, 1 - 1e-12, 1.0])
def test_routed_momentum_is_deferred_without_overflow_or_asymmetry(momentum):
    """The steps are enough for 0.9 and above to scale the total by less than 1e-308."""
    tracker, total, count = OverlapTracker(9, momentum=momentum), torch.zeros(9, 9, dtype=torch.float64), 0
    for step in range(400):
        alpha, charts = torch.rand(300, 9).topk(2)
        charts = charts.where(torch.tensor(step < 5), torch.tensor([0, 1]))  # the other pairs only fade
        dense = torch.zeros(300, 9).scatter(1, charts, alpha)
        tracker.update(dense) if step % 100 == 50 else tracker.update(alpha, charts=charts)
        factor = factor_for(count, 300, momentum)
        total = total * factor + torch.minimum(dense[:, None], dense[..., None]).double().sum(0)
        count = count * factor + 300
    overlap = tracker.compute()
    assert torch.equal(overlap, overlap.T)
    torch.testing.assert_close(overlap, total / count, rtol=2e-7, atol=1e-150)
    torch.testing.assert_close(tracker.total, total, rtol=2e-7, atol=1e-150)


@pytest.mark.parametrize("rate", [1e-4, 0.1, math.inf])
def test_a_gpu_forgets_as_a_cpu_does(rate):
    class Elsewhere(torch.Tensor):
        is_cpu = False

    for count, n_rows in itertools.product([0.0, 5.0, 1e7], [0, 1, 300, 10**8]):
        count, n_rows = torch.tensor(count, dtype=torch.float64), torch.tensor(n_rows)
        on_device = _forgetting_factor(count.as_subclass(Elsewhere), n_rows, rate) * count
        assert on_device.item() == pytest.approx(_forgetting_factor(count, n_rows, rate) * count.item())


def test_a_routed_update_touches_no_more_than_a_few_rows_of_the_total():
    tracker, (alpha, charts) = OverlapTracker(512, momentum=0.05), torch.rand(4, 512).topk(3)
    with torch.profiler.profile(record_shapes=True) as profile:
        tracker.update(alpha, charts=charts)
    whole = {event.name for event in profile.events() if [512, 512] in event.input_shapes}
    indexing = ("index", "select", "as_strided", "view", "reshape")
    assert all(name == "fastatlas::track" or any(word in name for word in indexing) for name in whole), whole


def test_a_tracker_that_saved_its_state_goes_on_as_one_that_loads_it():
    saved, loaded = (OverlapTracker(6, momentum=0.05) for _ in range(2))
    for step in range(12):
        if step == 7:
            loaded.load_state_dict(saved.state_dict())
        alpha, charts = torch.rand(2000, 6).topk(2)
        for tracker in (saved, loaded):
            tracker.update(alpha, charts=charts)
    assert torch.equal(saved.compute(), loaded.compute())

"""What goes wrong in a user's own training loop, and with repeated rows, outside loaders and large sizes."""

import pytest
import torch

from fastatlas import AtlasAutoencoder, OverlapTracker, record_losses
from tests.layer.helpers import (
    CHART_DIM,
    CHARTS,
    DIM,
    assert_near,
    backends,
    gradients,
    loss_of,
    make,
    overlap_of,
    routing,
    rows,
)

CURE = r"never initialised.*layer\.initialize\(sample\)"


@pytest.mark.parametrize("reset", [False, True])
def test_the_loss_refuses_rows_that_an_uninitialised_layer_cannot_reach(reset):
    layer = make(placed=reset)
    layer.reset_parameters()
    loss_of(layer, rows(9).abs()).backward()
    layer.zero_grad()
    with record_losses(layer) as record:
        layer(rows(9))
    for loss in (loss_of(layer, rows(9)), loss_of(layer.eval(), rows(9)), record.total):
        with pytest.raises(ValueError, match=CURE):
            loss.backward()
    assert all(weight.grad is None for weight in layer.parameters())


@pytest.mark.slow
def test_so_does_a_compiled_loss_until_the_layer_is_initialised():
    torch.compiler.reset()
    layer, step = make(placed=False), torch.compile(loss_of, fullgraph=True, backend="aot_eager")
    step(layer, rows(9).abs()).backward()
    with pytest.raises(RuntimeError, match=CURE):
        step(layer, rows(9))
    layer.initialize(rows(100))
    step(layer, rows(9)).backward()


@pytest.mark.filterwarnings("error")
def test_a_layer_that_can_do_its_job_is_not_refused():
    loaded, overwritten, signed = make(placed=False), make(placed=False), rows(9)
    loaded.load_state_dict(make().state_dict())
    loss_of(overwritten, signed.abs())
    for own, other in zip(overwritten.buffers(), loaded.buffers(), strict=True):
        own.copy_(other)  # as DDP does
    identity = make(placed=False, decoder_activation="identity")
    for layer in (make(), loaded, overwritten, identity):
        assert gradients(loss_of(layer, signed), layer)[0].any()
    loss_of(make(placed=False), torch.cat([signed, signed.abs()]), torch.arange(18) >= 9).backward()
    make(placed=False)(signed).sum().backward()  # a task's loss
    assert loss_of(make(placed=False), signed).isfinite()  # scoring


def test_unset_memory_is_not_an_initialised_frame():
    assert not make(placed=False, device="meta").to_empty(device="cpu").initialized
    for junk in (torch.nan, 0.0, 1e-40, -3.0):
        layer = make(placed=False)
        for buffer in layer.buffers():
            buffer.fill_(junk)
        assert not layer.initialized


@backends
@routing
@pytest.mark.parametrize("poison", [torch.inf, -torch.inf, torch.nan])
def test_a_row_that_is_not_finite_stays_out_of_the_overlap(backend, top_k, poison):
    layer, x = make(top_k=top_k, track_overlap=True, backend=backend), rows(20)
    x[3, 1] = poison
    layer(x, torch.arange(20) > 0)
    layer(torch.full_like(x, poison))
    assert_near(layer.overlap.compute(), overlap_of(layer, x[[1, 2, *range(4, 20)]]))


def test_nor_does_an_infinite_weight():
    tracker = OverlapTracker(2)
    tracker.update(torch.tensor([[torch.inf, 0], [0.5, 0.25]]))
    assert tracker.compute().tolist() == [[0.5, 0.25], [0.25, 0.25]]


@pytest.mark.parametrize("top_k", [None, 4])
@pytest.mark.parametrize("gate", ["distance", "linear"])
@pytest.mark.parametrize(("distinct", "n_charts"), [(50, 256), (3, 100), (2, 9)])
def test_more_charts_than_distinct_rows(distinct, n_charts, gate, top_k):
    x = torch.randn(distinct, 16)[torch.randint(distinct, (1500,))]
    layer = AtlasAutoencoder(16, n_charts, 2, gate=gate, top_k=top_k)
    layer.initialize(x)
    assert (layer(x) - x).square().sum() < 1e-4 * (x - x.mean(0)).square().sum()


@routing
def test_accelerate_loads_a_tracked_layer_and_its_dtype_is_refused(top_k, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    layer, x = make(top_k=top_k, track_overlap=True), rows(30)
    layer(x)
    layer.save_pretrained(tmp_path)

    def load(**options):
        with accelerate.init_empty_weights():
            empty = AtlasAutoencoder(DIM, CHARTS, CHART_DIM, top_k=top_k, track_overlap=True)
        file = str(tmp_path / "model.safetensors")
        return accelerate.load_checkpoint_and_dispatch(empty, file, device_map={"": "cpu"}, **options)

    torch.testing.assert_close(load().state_dict(), layer.state_dict(), rtol=0, atol=0)
    assert torch.equal(load().bfloat16().overlap.compute(), layer.overlap.compute())
    assert dict(load().eval().named_buffers()).keys() == dict(layer.named_buffers()).keys()
    with pytest.raises(TypeError, match=r"at least float32, got torch.bfloat16.*\.to\(dtype\)"):
        load(dtype=torch.bfloat16)(x.bfloat16())


def test_a_frame_that_was_rounded_is_refused_unless_nothing_was_lost():
    placed, blank, x = make(), make(placed=False), rows(9)
    expected = blank(x)
    for layer in (placed, blank):
        for buffer in layer.buffers():
            buffer.data = buffer.bfloat16()
    assert torch.equal(blank(x), expected)
    with pytest.raises(TypeError, match="frame must be at least float32"):
        placed(x)

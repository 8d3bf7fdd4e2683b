"""What a layer asks of a GPU: how many launches, and that none of them waits for the device."""

import pytest
import torch
from torch.profiler import profile, record_function

from fastatlas import AtlasAutoencoder, atlas_loss
from fastatlas.ops._track import TrackCall, _track
from tests.targets import slow

jit = pytest.importorskip("triton.runtime.jit")

# They allocate, or make another view, and so launch nothing.
FREE = {
    "empty",
    "new_empty",
    "empty_like",
    "empty_strided",
    "view",
    "view_as",
    "reshape",
    "flatten",
    "detach",
    "as_strided",
    "_reshape_alias",
    "to",
    "alias",
}
# They read a value on the host, or have a shape that depends on one.
WAITING = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "_unique2", "bincount"}


@pytest.fixture
def launches(triton_target, monkeypatch):
    """A function that gives the Triton kernels and the torch ops of a call, in order."""
    indexed = jit.KernelInterface.__getitem__

    def noted(kernel, grid):
        def launch(*arguments, **options):
            with record_function(f"triton::{kernel.fn.__name__}"):
                return indexed(kernel, grid)(*arguments, **options)

        return launch

    def is_the_interpreters(event):
        parent = event.cpu_parent
        return parent is not None and (parent.name.startswith("triton::") or is_the_interpreters(parent))

    def of(call):
        call()
        with profile(activities=[torch.profiler.ProfilerActivity.CPU]) as recorded:
            call()
        names = [event.name.partition("::") for event in recorded.events() if not is_the_interpreters(event)]
        return [name for space, _, name in names if space in ("triton", "aten") and name not in FREE]

    monkeypatch.setattr(jit.KernelInterface, "__getitem__", noted)
    return of


@pytest.mark.parametrize("mode", [slow("float32"), slow("bfloat16"), "autocast"])
@pytest.mark.parametrize(
    ("n_rows", "dim", "mix"),
    [(1, 20, ["encode", "decode"]), (40, 20, ["encode", "decode"]), (40, 3, ["small_forward"])],
)
@torch.no_grad()
def test_a_dense_eval_forward_is_at_most_four_launches(launches, triton_target, mode, n_rows, dim, mix):
    device, dtype = triton_target.device, torch.bfloat16 if mode == "bfloat16" else torch.float32
    layer = AtlasAutoencoder(
        dim, 3, 2, track_overlap=True, backend="triton", device=device, dtype=dtype
    ).eval()
    x = torch.randn(1, n_rows, dim, device=device, dtype=dtype)
    with torch.autocast(device, torch.bfloat16, enabled=mode == "autocast"):
        for mask in (None, x[..., 0] > 0):
            assert launches(lambda: layer(x, mask)) == [f"{name}_kernel" for name in ("gate", "enter", *mix)]  # noqa: B023


@pytest.mark.parametrize("top_k", [None, 2])
def test_a_step_never_waits_for_the_device(launches, triton_target, top_k):
    layer = AtlasAutoencoder(20, 3, 2, top_k=top_k, track_overlap=True, backend="triton")
    x = torch.randn(40, 20)
    layer.initialize(x)
    layer, x = layer.to(triton_target.device), x.to(triton_target.device).requires_grad_()
    if triton_target.interpreted:
        layer.overlap = None  # which reads values that are on the host anyway. See the next test

    def step():
        atlas_loss(x, layer(x, x[:, 0] > 0, return_details=True), entropy_weight=0.1).total.backward()

    found = launches(step)
    assert "leave_kernel" in found and not WAITING & set(found)


@pytest.mark.parametrize("routed", [False, True])
def test_nor_does_the_tracker(routed):
    """A meta tensor has no values to read, and raises if asked."""
    with torch.device("meta"):
        total, count, gains, alpha = (
            torch.empty(4, 4).double(),
            torch.empty(()).double(),
            torch.empty(4).double(),
            torch.empty(9, 4),
        )
    with profile() as recorded:
        _track(
            TrackCall(
                total, count, gains, alpha, alpha[:, 0] > 0, alpha.long() if routed else None, 0.1, "auto"
            )
        )
    assert not WAITING & {event.name.removeprefix("aten::") for event in recorded.events()}

"""What a layer asks of a GPU: how many launches, and that none of them waits for the device."""

import math

import pytest
import torch
from torch.profiler import profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode

from fastatlas import AtlasAutoencoder, atlas_loss, ops
from fastatlas.ops import backends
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


@pytest.fixture
def grids(triton_target, monkeypatch):
    """The number of programs in each kernel that is asked for. None of them runs."""
    if triton_target.interpreted:
        backends.interpreter_has_bfloat16()  # launches a kernel, once
    noted = {}

    def note(kernel, grid):
        noted[kernel.fn.__name__.removesuffix("_kernel")] = math.prod(grid)
        return lambda *arguments, **options: None

    monkeypatch.setattr(jit.KernelInterface, "__getitem__", note)
    return noted


@pytest.mark.parametrize("n_rows", [1, 33, 256])
@pytest.mark.parametrize(("dim", "n_charts", "top_k"), [(4096, 64, None), (4096, 64, 4), (64, 4096, None)])
def test_the_gate_of_a_few_tokens_is_shared_over_the_gpu(grids, triton_target, n_rows, dim, n_charts, top_k):
    x, weight = (torch.zeros(size, dim, device=triton_target.device) for size in (n_rows, n_charts))
    ops.gate(x, weight.bfloat16(), None, top_k=top_k, backend="triton")
    assert grids["partial_logits"] >= 32


@pytest.mark.parametrize("n_features", [2048, 65536])
def test_so_are_one_tokens_features(grids, triton_target, n_features):
    weight = torch.empty(n_features, 256, dtype=torch.bfloat16, device=triton_target.device)
    ops.top_features(weight[:1], weight, weight[:, 0], weight, top_k=32, backend="triton")
    assert grids.get("partial_logits", grids["select"]) >= 128


@pytest.mark.parametrize(
    ("dim", "n_charts", "expected"),
    [(768, 64, ["forward"]), (4096, 64, ["encode", "decode"]), (4096, 2, ["forward"])],
)
def test_a_wide_dense_forward_passes_over_x_once(grids, dim, n_charts, expected):
    from benchmarks.gpu.cases import Case, forward, make_inputs

    forward(make_inputs(Case(65536, dim, n_charts, 16), "meta"))
    assert list(grids) == expected


def test_the_tracker_piles_padded_rows_onto_no_one_entry():
    most = []

    class CountEntries(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if function is torch.ops.aten.scatter_add_.default:
                most.append(int(arguments[2].bincount().max()))
            return function(*arguments, **options or {})

    alpha, charts = torch.rand(2048, 64).topk(8)
    for mask in (None, torch.arange(2048) % 2 == 0, torch.arange(2048) < 100):
        total, count = torch.zeros(64, 64).double(), torch.zeros(()).double()
        with CountEntries():
            _track(TrackCall(total, count, torch.ones(64).double(), alpha, mask, charts, 0.0, "auto"))
        dense = (
            torch.zeros(2048, 64).scatter(1, charts, alpha).double()[slice(None) if mask is None else mask]
        )
        torch.testing.assert_close(total, torch.minimum(dense[:, :, None], dense[:, None]).sum(0))
    assert max(most[1:]) <= 2 * most[0]

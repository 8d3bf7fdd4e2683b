"""The way from `layer(x)` to a kernel: that the table tells the truth, and that the way stays short."""

import sys

import pytest
import torch
from click.testing import CliRunner

from benchmarks import dispatch_table, docs
from fastatlas import AtlasAutoencoder, atlas_loss
from fastatlas.cli import main
from fastatlas.ops import dispatch
from fastatlas_kernels.cpu import extension
from tests.ops.oracle import call, problem
from tests.targets import slow_on_triton

OUR_PACKAGES = ("fastatlas", "fastatlas_kernels")


@pytest.fixture
def launched():
    """A function that runs a call. It returns each kernel launched, with our own calls that led there."""

    def watch(run):
        launches = []

        def on_call(frame, event, _):
            if event != "call":
                return
            if frame.f_code is extension.call.__code__:
                launches.append((frame.f_locals["kernel"], our_calls(frame)))
            elif frame.f_code.co_name == "run" and frame.f_globals["__name__"].startswith("triton.runtime"):
                launches.append((frame.f_locals["self"].fn.__name__, our_calls(frame)))

        before = sys.gettrace()
        sys.settrace(on_call)
        try:
            run()
        finally:
            sys.settrace(before)
        return launches

    return watch


def our_calls(frame):
    names = []
    while frame is not None:
        if frame.f_globals["__name__"].partition(".")[0] in OUR_PACKAGES:
            names.insert(0, frame.f_code.co_qualname)
        frame = frame.f_back
    return names


def layer_and_rows(target, **options):
    layer, x = AtlasAutoencoder(12, 6, 2, backend=target.backend, **options), torch.randn(40, 12)
    layer.initialize(x)
    return layer.to(target.device), x[:9].to(target.device)


@pytest.mark.parametrize("autocast", [slow_on_triton(False), True])
@pytest.mark.parametrize(
    "options", [{}, {"top_k": 2, "n_features": 8, "feature_k": 2}], ids=["dense", "routed"]
)
def test_a_kernel_is_at_most_8_calls_from_the_layer_and_the_trackers_10(launched, fused, options, autocast):
    layer, x = layer_and_rows(fused, track_overlap=True, **options)
    with torch.autocast(fused.device, torch.bfloat16, enabled=autocast):
        launches = launched(lambda: atlas_loss(x, layer(x, x[:, 0] > 0, return_details=True)))
        with torch.no_grad():
            launches += launched(lambda: layer.eval()(x))
    launches = [
        (kernel, calls) for kernel, calls in launches if kernel != "_square"
    ]  # the interpreter's probe
    assert len(launches) >= 4
    assert options or any(kernel.startswith("overlap") for kernel, _ in launches)
    for kernel, calls in launches:
        assert calls[0] == "AtlasAutoencoder.forward"
        assert len(calls) <= (10 if kernel.startswith("overlap") else 8), (kernel, calls)


@pytest.mark.parametrize("top_k", [None, 2])
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_inference_is_one_call_under_autocast_too(launched, cpu_kernels, top_k, x_dtype):
    layer, x = layer_and_rows(cpu_kernels, top_k=top_k)
    x = x.to(x_dtype)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert [kernel for kernel, _ in launched(lambda: layer.eval()(x))] == ["layer_forward"]
        assert layer(x).dtype == torch.bfloat16
        assert torch.equal(layer(x), layer(x, return_details=True).x_hat)


def test_a_hooked_gate_runs_as_a_module_and_the_mix_as_a_kernel(launched, cpu_kernels):
    layer, x = layer_and_rows(cpu_kernels)
    layer.gate.register_forward_hook(lambda *_: None)
    with torch.no_grad():
        assert [kernel for kernel, _ in launched(lambda: layer.eval()(x))] == ["mix_forward"]


@pytest.mark.skipif(not extension.available_isas(), reason="the C++ kernels are not built")
@pytest.mark.parametrize(
    ("n_rows", "backend", "expected"),
    [(512, "auto", []), (511, "auto", ["mix_forward"]), (512, "cpu", ["mix_forward"])],
)
def test_only_auto_gives_a_large_linear_mix_to_two_matmuls(launched, n_rows, backend, expected):
    arguments, _ = problem(n_rows, 512, 2, 8)
    launches = launched(lambda: call(arguments, False, decoder_activation="identity", backend=backend))
    assert [kernel for kernel, _ in launches] == expected


def test_the_docs_and_the_command_show_the_table():
    page = docs.page_with("dispatch").read_text(encoding="utf-8")
    assert dispatch_table.markdown() in page, "run python -m benchmarks.dispatch_table"
    printed = " ".join(CliRunner().invoke(main, ["info"]).output.split())
    assert all(rule.when in printed and rule.why in printed for rule in dispatch.RULES)

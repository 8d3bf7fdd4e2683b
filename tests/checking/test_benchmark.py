"""`benchmark` and `fastatlas bench`: the peers compute what the layer does, and none can spoil a report."""

import copy
import json
import os
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

import fastatlas_kernels.cpu
from fastatlas import AtlasAutoencoder
from fastatlas.checking import benchmark, memory, peers, selection, timing
from fastatlas.checking.contenders import LayerContenders, random_layer
from fastatlas.cli import main
from tests.checking.helpers import unchanged_layer
from tests.layer.helpers import assert_near, make, rows

TINY = ["--rows=20", "--dim=8", "--n-charts=4", "--chart-dim=2"]


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(timing, "_TURN_SECONDS", 0)
    monkeypatch.setattr(memory.gc, "collect", lambda: None)  # a tenth of a second for each contender


def quick(layer, x, mask=None):
    return benchmark(layer, x, mask, compile_peers=False, progress=False)


@pytest.mark.parametrize("step", [False, True], ids=["forward", "step"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"decoder_activation": "identity"},
        {"decoder_activation": "identity", "hidden_dim": 4},
        {"top_k": 2},
        {"top_k": 2, "hidden_dim": 4},
        {"top_k": 3, "n_features": 128, "feature_k": 3},
        {"n_features": 8, "feature_k": 3},
    ],
    ids=str,
)
def test_every_peer_computes_what_the_float64_layer_does(options, masked, step):
    layer, x = random_layer(24, 12, 64, 4, **options)
    mask = torch.arange(24) % 3 != 1 if masked else None
    exact = LayerContenders(copy.deepcopy(layer).double(), x.double(), mask, step).build("fastatlas")()[0]
    contenders = LayerContenders(layer, x, mask, step)
    eager = [name for name, peer in contenders.peers.items() if not peer.compiled]
    assert len(eager) >= 3
    for name in eager:
        assert_near(contenders.build(name)()[0], exact)  # x_hat, or the gradient of x


def test_the_sparse_backward_pass_of_a_top_k_gives_autograds_gradients():
    from fastatlas.checking.plain_layer import _TopOfLinear

    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((5, 3), (9, 3), (9,))]
    assert torch.autograd.gradcheck(
        lambda *tensors: _TopOfLinear.apply(*tensors, 2)[0].square().sum(1), inputs
    )


@pytest.mark.parametrize("top_k", [None, 2])
def test_a_peer_calls_a_custom_gate(top_k):
    contenders = LayerContenders(make("custom", top_k=top_k), rows(30), None, step=True)
    peer = "sorted-loop" if top_k else "looped"
    assert_near(contenders.build(peer)()[0], contenders.build("fastatlas")()[0])


def test_the_report_compares_with_the_fastest_peer_and_says_where_it_ran(capsys):
    layer, x = AtlasAutoencoder(8, 4, 2), torch.randn(2, 10, 8)  # never initialised, on negative values
    with torch.inference_mode():
        report = benchmark(layer, x, x[..., 0] > -1, compile_peers=False)
    for comparison in (report.forward, report.step):
        fastest = min(peer.seconds for peer in comparison.peers.values())
        assert comparison.speedup == fastest / comparison.seconds
        assert comparison.peers[comparison.peer].seconds == fastest and not comparison.skipped
    for expected in (
        report.machine["hardware"],
        torch.__version__,
        "rows=20",
        "agree with float64",
        "looped",
    ):
        assert expected in str(report)
    shown = capsys.readouterr()
    assert not shown.out and "Checking parity" in shown.err and "Timing a step" in shown.err


def test_nothing_of_the_users_changes():
    with unchanged_layer() as (layer, x):
        quick(layer, x)


@pytest.mark.parametrize("autocast", [False, True])
def test_16_bits_meet_peers_in_both_dtypes(autocast):
    layer, x = (make(), rows(20)) if autocast else (make().bfloat16(), rows(20).bfloat16())
    with torch.autocast("cpu", enabled=autocast):
        report = quick(layer, x)
    assert report.setup["dtype"] == "bfloat16" and "looped-float32" in report.step.peers
    assert "looped" in report.step.peers or "short trial" in report.step.skipped["looped"]


@pytest.mark.parametrize(
    ("slowdown", "has_units", "is_dropped"), [(2.5, False, False), (20, False, True), (20, True, False)]
)
def test_only_a_hopeless_16_bit_peer_is_dropped(slowdown, has_units, is_dropped, monkeypatch):
    monkeypatch.setattr(selection.processor, "has_bfloat16_units", lambda: has_units)
    monkeypatch.setattr(selection, "_slowdown_in_16_bits", lambda mix, problem: slowdown)
    forward = quick(make().bfloat16(), rows(20).bfloat16()).forward
    assert ("looped" in forward.skipped) == is_dropped and "looped-float32" in forward.peers


@pytest.mark.parametrize("step", [False, True], ids=["forward", "step"])
def test_float32_charts_can_have_a_16_bit_top_k(step, monkeypatch):
    monkeypatch.setattr(selection, "quicker_matmul_dtype", lambda problem, width: problem.dtype)
    layer, x = random_layer(24, 16, 4, 8, top_k=4, n_features=4, feature_k=4, dtype=torch.bfloat16)
    contenders = LayerContenders(layer, x, None, step)
    ours, peers_result = (
        contenders.build(name)()[0].float() for name in ("fastatlas", "sorted-loop-float32")
    )
    assert contenders._plain_layer(torch.float32).gate_weight.dtype == torch.bfloat16
    assert (ours - peers_result).norm() < 0.1 * ours.norm()


def test_a_wrong_kernel_is_not_timed(monkeypatch):
    real = fastatlas_kernels.cpu.layer_forward
    monkeypatch.setattr(fastatlas_kernels.cpu, "layer_forward", lambda call: 0 * real(call))
    with pytest.raises(AssertionError, match="inference: x_hat"):
        quick(make(), rows(20))
    result = CliRunner().invoke(main, ["bench", *TINY, "--json"])
    assert result.exit_code == 1 and "inference: x_hat" in result.stderr and not result.stdout


def test_the_fallback_is_timed_under_its_own_name():
    assert "No kernel ran" in str(quick(make(backend="reference"), rows(20)))


def test_a_peer_that_runs_out_of_memory_is_listed(monkeypatch):
    monkeypatch.setattr(peers, "looped", lambda call: torch.empty(2**60, dtype=torch.uint8))
    report = quick(make(), rows(20))
    assert report.step.skipped == {"looped": "out of memory"} and report.step.speedup > 0


def test_a_peer_that_cannot_fit_is_never_started(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 100)
    report = quick(make(), rows(20))
    assert set(report.forward.peers) == {"looped", "chunked"}
    assert report.step.speedup is None and "no peer could run" in str(report)


def test_the_command_prints_one_json_object():
    result = CliRunner().invoke(
        main, ["bench", *TINY, "--top-k=2", "--dtype=float16", "--no-compile", "--json"]
    )
    report = json.loads(result.stdout)
    assert report["forward"]["speedup"] > 0 and report["step"]["speedup"] > 0
    assert (report["setup"]["top_k"], report["setup"]["dtype"]) == (2, "float16")
    assert report["machine"]["torch"] == torch.__version__


def test_the_command_refuses_a_layer_that_cannot_be_built():
    result = CliRunner().invoke(main, ["bench", *TINY, "--top-k=5"])
    assert result.exit_code == 1 and "top_k" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.slow
def test_with_no_compiler_the_eager_peers_are_timed(tmp_path):
    environment = os.environ | {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "fastatlas", "bench", *TINY, "--top-k=2", "--json"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    step = json.loads(done.stdout)["step"]
    assert step["speedup"] > 0 and "compiler" in step["skipped"]["compiled-gathered"]

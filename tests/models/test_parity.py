import copy

import pytest
import torch

import fastatlas_kernels.cpu
from fastatlas import check_parity
from fastatlas.ops import backends
from tests.layer.helpers import CHARTS, DIM, formula, gates, make, routing, rows
from tests.models.helpers import PADDING


@pytest.fixture(autouse=True)
def no_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@routing
@gates
def test_it_reports_every_gradient_and_leaves_the_layer_alone(top_k, gate, monkeypatch):
    monkeypatch.setattr(backends, "REFERENCE_CHUNK", 4 * CHARTS * DIM)
    layer, x = make(gate, top_k=top_k, track_overlap=True), rows(3, 7)
    x[PADDING == 0] = torch.nan
    before = copy.deepcopy(layer.state_dict())
    with torch.no_grad():
        report = check_parity(layer, x, PADDING)
    names = ["x_hat", "chart_error", "x.grad", *(f"{name}.grad" for name, _ in layer.named_parameters())]
    for backend in ("cpu", "reference"):
        assert list(report.errors[backend]) == names
        assert all(0 < error < 2e-5 for error in report.errors[backend].values())
    assert "GPU" in report.skipped["triton"]
    assert all(name in str(report) for name in [*names, "cpu", "triton"])
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert layer.training and all(parameter.grad is None for parameter in layer.parameters())


@pytest.mark.parametrize("autocast", [False, True])
def test_the_figure_is_the_error_against_float64(autocast):
    layer, x = (make(), rows(50)) if autocast else (make().bfloat16(), rows(50).bfloat16())
    with torch.autocast("cpu", enabled=autocast), torch.no_grad():
        report, found = check_parity(layer, x), layer(x)
    exact = formula(layer, x)[0].detach()
    assert report.errors["cpu"]["x_hat"] == pytest.approx(float((found - exact).norm() / exact.norm()))


def test_it_exposes_a_wrong_kernel(monkeypatch):
    real = fastatlas_kernels.cpu.mix_backward

    def wrong(call):
        grads = real(call)
        return grads._replace(dec_weight=grads.dec_weight * 1.01)

    monkeypatch.setattr(fastatlas_kernels.cpu, "mix_backward", wrong)
    errors = check_parity(make(placed=False), rows(50)).errors
    assert errors["cpu"].pop("dec_weight.grad") == pytest.approx(0.01, rel=1e-3)
    assert max(*errors["cpu"].values(), *errors["reference"].values()) < 2e-5


def test_it_works_in_inference_mode():
    layer = make()
    expected = check_parity(layer, rows(3, 7), PADDING.bool())
    with torch.inference_mode():
        assert check_parity(layer, rows(3, 7), PADDING.bool()) == expected

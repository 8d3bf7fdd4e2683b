import copy

import pytest
import torch

import fastatlas_kernels.cpu
from fastatlas import AtlasAutoencoder
from fastatlas.checking import assert_parity, check_parity
from fastatlas.ops import backends
from tests.checking.helpers import unchanged_layer
from tests.layer.helpers import DIM, formula, gates, make, routing, rows

PADDING = (torch.arange(7) < torch.tensor([[7], [4], [2]])).long()


@pytest.fixture(autouse=True)
def no_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@routing
@gates
def test_it_reports_every_gradient_and_leaves_the_layer_alone(top_k, gate):
    layer, x = make(gate, top_k=top_k, track_overlap=True), rows(3, 7)
    x[PADDING == 0] = torch.nan
    before = copy.deepcopy(layer.state_dict())
    with torch.no_grad():
        report = check_parity(layer, x, PADDING)
    names = ["x_hat", "chart_error", "x.grad", *(f"{name}.grad" for name, _ in layer.named_parameters())]
    for backend in ("cpu", "reference"):
        errors = report.errors[backend]
        assert all(0 < errors[name] < 2e-5 for name in names)
        assert {"overlap", "inference: x_hat", "one token: x.grad", "methods: decode"} < set(errors)
    assert max(report.errors["cpu"].values()) < 2e-5
    assert not report.failures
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
    for path in ("", "constant x: ", "no details: ", "eval mode: ", "one token: "):
        assert errors["cpu"].pop(f"{path}dec_weight.grad") == pytest.approx(0.01, rel=1e-3)
    assert max(*errors["cpu"].values(), *errors["reference"].values()) < 2e-5


def test_it_works_in_inference_mode():
    layer = make()
    expected = check_parity(layer, rows(3, 7), PADDING.bool())
    with torch.inference_mode():
        assert check_parity(layer, rows(3, 7), PADDING.bool()) == expected


FEATURES = {"n_features": 12, "feature_k": 3}


def plant(monkeypatch, kernel, field=None, when=lambda call: True, spoil=lambda tensor: tensor * 1.001):
    """Make one result of a C++ kernel wrong, in the calls that `when` picks."""
    real = getattr(fastatlas_kernels.cpu, kernel)

    def wrong(call):
        result = real(call)
        if not when(call):
            return result
        if field is None:
            return spoil(result)
        return result._replace(**{result._fields[field]: spoil(result[field])})

    monkeypatch.setattr(fastatlas_kernels.cpu, kernel, wrong)


def failed_quantities(layer, x, mask=None):
    with pytest.raises(AssertionError, match="disagree with float64") as raised:
        assert_parity(layer, x, mask)
    return {line.strip().partition(' on "')[0] for line in str(raised.value).splitlines()[1:]}


def last_row_zeroed(tensor):
    return torch.cat([tensor[:-1], 0 * tensor[-1:]])


@pytest.mark.parametrize(
    ("options", "fault", "caught"),
    [
        ({}, ("mix_forward", 0), "x_hat"),
        ({}, ("mix_forward", 1), "chart_error"),
        ({}, ("mix_forward", 0, lambda call: not torch.is_grad_enabled()), "no_grad: x_hat"),
        ({}, ("mix_forward", 0, lambda call: not call.with_error), "no details: x_hat"),
        ({}, ("mix_backward", 0, lambda call: True, last_row_zeroed), "x.grad"),
        ({}, ("mix_backward", 0), "frozen: x.grad"),
        ({}, ("mix_backward", 2, lambda call: not call.need_grad_x), "constant x: enc_weight.grad"),
        ({}, ("mix_backward", 2, lambda call: len(call.forward.x) == 1), "one token: enc_weight.grad"),
        ({}, ("layer_forward",), "inference: x_hat"),
        (
            {},
            ("layer_forward", None, lambda call: torch.is_inference_mode_enabled()),
            "inference_mode: x_hat",
        ),
        ({}, ("layer_forward", None, lambda call: len(call.x) == 1), "one token, inference: x_hat"),
        ({}, ("gate_forward", 2), "entropy"),
        ({}, ("gate_forward", 0, lambda call: not call.with_entropy), "methods: route"),
        ({}, ("gate_backward", 1), "gate.centres.grad"),
        ({"top_k": 2}, ("gate_forward", 1, lambda call: True, lambda charts: charts.flip(1)), "x_hat"),
        ({"top_k": 2}, ("mix_backward", 4), "dec_weight.grad"),
        ({"top_k": 2, "track_overlap": True}, ("gate_forward", 3), "overlap"),
        (
            {"top_k": 2, "track_overlap": True},
            ("gate_forward", 2, lambda call: call.with_entropy and call.n_tracked is None),
            "evaluation: entropy",
        ),
        ({"track_overlap": True}, ("overlap_forward",), "overlap"),
        (FEATURES, ("features_forward", 0), "inference: x_hat"),
        (FEATURES, ("features_forward", 1), "methods: features"),
        (FEATURES, ("features_backward", 3), "dictionary.dec_weight.grad"),
        ({"gate": "custom"}, ("mix_backward", 1), "gate.0.weight.grad"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_path_catches_a_wrong_kernel(options, fault, caught, monkeypatch):
    layer = make(**options)
    assert_parity(layer, rows(50))
    plant(monkeypatch, *fault)
    assert caught in failed_quantities(layer, rows(50))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_16_bits_catch_a_wrong_kernel_and_hold_the_gate_to_float32(dtype, autocast, monkeypatch):
    layer, x = (make(), rows(50)) if autocast else (make().to(dtype), rows(50).to(dtype))
    with torch.autocast("cpu", dtype, enabled=autocast):
        assert_parity(layer, x)
        plant(monkeypatch, "layer_forward", spoil=lambda x_hat: x_hat * (1.1 if x_hat.dtype == dtype else 1))
        plant(monkeypatch, "gate_forward", 0, spoil=lambda alpha: alpha.to(dtype).float())
        assert {"inference: x_hat", "alpha"} < failed_quantities(layer, x)


def test_a_masked_row_must_pass_through_unchanged(monkeypatch):
    layer, x = make(), rows(3, 7)
    x[PADDING == 0] = torch.nan
    assert_parity(layer, x, PADDING)
    plant(monkeypatch, "layer_forward", spoil=torch.nan_to_num)
    assert failed_quantities(layer, x, PADDING) == {"inference: x_hat", "inference_mode: x_hat"}


def test_a_kernel_that_is_wrong_only_once_is_caught(monkeypatch):
    turns = iter([True])
    plant(monkeypatch, "layer_forward", when=lambda call: next(turns, False))
    assert failed_quantities(make(), rows(50)) == {"inference: x_hat"}


def test_one_wrong_row_among_thousands_is_caught_in_16_bits(monkeypatch):
    layer, x = make().bfloat16(), rows(6000).bfloat16()
    plant(monkeypatch, "layer_forward", when=lambda call: len(call.x) > 1, spoil=last_row_zeroed)
    assert "inference: x_hat's worst row" in failed_quantities(layer, x)


def test_the_layer_is_called_with_the_users_own_shape(monkeypatch):
    plant(monkeypatch, "layer_forward", when=lambda call: call.x.ndim == 3)
    assert "inference: x_hat" in failed_quantities(make(), rows(3, 7))


@pytest.mark.parametrize("spoil", [torch.Tensor.double, lambda x_hat: x_hat[:, :1]], ids=["dtype", "shape"])
def test_a_result_of_the_wrong_kind_is_caught(spoil, monkeypatch):
    plant(monkeypatch, "layer_forward", spoil=spoil)
    assert "inference: x_hat" in failed_quantities(make(), rows(20))


def test_a_kernel_that_writes_to_x_is_caught(monkeypatch):
    plant(monkeypatch, "layer_forward", when=lambda call: call.x.zero_().any())
    assert "inference: x after the call" in failed_quantities(make(), rows(20))


def test_float16_gradients_that_would_overflow_are_scaled_down_and_still_judged(monkeypatch):
    layer, x = AtlasAutoencoder(32, 4, 2), 1000 * torch.randn(400, 32)
    layer.initialize(x)
    assert_parity(layer.half(), x.half())
    plant(monkeypatch, "mix_backward", 5, spoil=lambda grad: 1.1 * grad)
    assert "dec_bias.grad" in failed_quantities(layer, x.half())


def test_the_kernels_are_not_blamed_for_a_layer_that_holds_nan():
    layer = make()
    layer.dec_bias.data[0, 0] = torch.nan
    assert not check_parity(layer, rows(20)).failures
    with pytest.raises(ValueError, match="in plain PyTorch too"):
        assert_parity(layer, rows(20))


@pytest.mark.parametrize("method", ["encode", "decode"])
def test_the_coordinates_are_checked(method, monkeypatch):
    real = getattr(AtlasAutoencoder, method)

    def wrong(layer, *arguments):
        return real(layer, *arguments) * (1 if layer.backend == "reference" else 1.001)

    monkeypatch.setattr(AtlasAutoencoder, method, wrong)
    assert f"methods: {method}" in failed_quantities(make(), rows(50))


@pytest.mark.parametrize("seed", range(12))
def test_chance_does_not_fail_a_right_kernel(seed):
    """Few rows of a random layer in 16 bits, where one flipped ReLU or feature can decide an error."""
    torch.manual_seed(seed)
    options = FEATURES if seed % 2 else {"top_k": 2}
    layer = AtlasAutoencoder(24, 6, 3, dtype=torch.bfloat16, **options)
    assert_parity(layer, torch.randn(1 + seed**2, 24).bfloat16())


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: make(backend="reference"), 'backend="reference"'),
        (lambda: make().double(), "float64"),
        (lambda: make(backend="triton"), "GPU"),
        (lambda: AtlasAutoencoder(DIM, 2, 129), "d = 129"),
    ],
)
def test_it_fails_if_no_kernel_ran(build, reason):
    layer = build()
    with pytest.raises(AssertionError, match=f"No kernel ran.*{reason}"):
        assert_parity(layer, rows(9).to(layer.enc_weight.dtype))


def test_it_fails_if_the_kernels_are_not_installed(monkeypatch):
    monkeypatch.setitem(backends.MISSING, "cpu", "they were not built")
    with pytest.raises(AssertionError, match=r"No kernel ran.*not built"):
        assert_parity(make(), rows(9))


def test_rows_that_can_show_nothing_are_refused():
    with pytest.raises(ValueError, match="a row that counts"):
        assert_parity(make(), rows(9), torch.zeros(9, dtype=torch.bool))
    with pytest.raises(ValueError, match="must be finite"):
        assert_parity(make(), rows(9) * torch.nan)


@pytest.mark.parametrize("check", [assert_parity, check_parity])
def test_nothing_of_the_users_changes(check):
    with unchanged_layer() as (layer, x):
        check(layer, x)

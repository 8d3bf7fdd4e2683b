"""Which backend runs, and what bad input is told."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fastatlas import ops, reference
from fastatlas.ops import backends, dispatch
from tests.ops.oracle import call, problem


def test_auto_is_fused_except_for_float64(fused):
    rows = torch.ones(2, 3, device=fused.device)
    assert dispatch.choose("auto", rows, 4) == ("cpu" if fused.interpreted else fused.backend)
    assert dispatch.choose("auto", rows.double(), 4) == "reference"


@pytest.mark.parametrize(
    ("shape", "dtype", "reason"),
    [
        ((2, 3, 2, 2), torch.float64, "got torch.float64"),
        ((2, 16385, 1, 1), torch.float32, "got D = 16385"),
        ((2, 1, 4097, 1), torch.float32, "m = 4097"),
        ((2, 1, 1, 129), torch.float32, "d = 129"),
    ],
)
def test_a_named_backend_never_falls_back(fused, shape, dtype, reason):
    arguments, _ = problem(*shape, dtype=dtype, device=fused.device)
    with pytest.raises(RuntimeError, match=reason):
        call(arguments, backend=fused.backend)
    torch.testing.assert_close(call(arguments), call(arguments, module=reference))


@pytest.mark.parametrize(
    ("shape", "cost"),
    [((2, 100, 4097, 1), r"\[N, m, D\].* 1,638.8 MB"), ((2, 1, 32769, 1, 2), r"\[N, m\] logits.* 131.1 MB")],
)
def test_past_a_limit_auto_warns_once_with_the_cost(shape, cost, monkeypatch):
    monkeypatch.setattr(dispatch, "_warned", set())
    arguments, _ = problem(*shape)
    with pytest.warns(UserWarning, match=f"m = {shape[2]}.*{cost}") as caught:
        call(arguments)
        call(arguments)
    assert len(caught) == 1


def test_many_sizes_past_a_limit_give_one_warning(monkeypatch):
    monkeypatch.setattr(dispatch, "_warned", set())
    with pytest.warns(UserWarning, match="D = 16385") as caught:
        for n_charts in (1, 2):
            call(problem(2, 16385, n_charts, 1)[0])
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("capability", "dtype", "runs"),
    [
        ((7, 5), torch.float32, True),
        ((7, 5), torch.float16, True),
        ((7, 5), torch.bfloat16, False),
        ((7, 0), torch.float32, False),
        ((8, 0), torch.bfloat16, True),
    ],
    ids=str,
)
def test_an_old_card_runs_the_kernels_or_warns_with_the_cost(capability, dtype, runs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(backends, "why_missing", lambda backend: None)
    monkeypatch.setattr(dispatch, "_warned", set())
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    weight = SimpleNamespace(is_cuda=True, is_cpu=False, device=torch.device("cuda", 0), dtype=dtype)
    rows = dispatch.more_demanding(SimpleNamespace(**vars(weight) | {"dtype": torch.float32}), weight)
    if runs:
        assert dispatch.choose("auto", rows, 4) == "triton"
        return
    with pytest.warns(UserWarning, match="compute capability.* MB"):
        assert dispatch.choose("auto", rows, 4) == "reference"
    with pytest.raises(RuntimeError, match="compute capability"):
        dispatch.choose("triton", rows, 4)


def test_triton_refuses_cpu_tensors_without_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match="needs GPU tensors"):
        call(problem(2, 3, 2, 2)[0], backend="triton")


def test_missing_kernels_warn_once(monkeypatch):
    monkeypatch.setitem(backends.MISSING, "cpu", "they were not built")
    monkeypatch.setattr(dispatch, "_warned", set())
    arguments, _ = problem(2, 3, 2, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(arguments)
        call(arguments)
    assert len(caught) == 1 and "not built" in str(caught[0].message)
    assert dispatch.explain()["auto"]["cpu"] == "reference, because they were not built"
    with pytest.raises(RuntimeError, match="not built"):
        call(arguments, backend="cpu")


@pytest.mark.parametrize("module", [ops, reference], ids=["ops", "reference"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(4, 6)}, ValueError, r"x must have shape .* \[4, 5\], got \[4, 6\]"),
        ({"x": torch.ones(4, 5).long()}, TypeError, "x must have a floating-point dtype, got torch.int64"),
        ({"x": [[1.0]]}, TypeError, "x must be a torch.Tensor, got list"),
        ({"alpha": torch.ones(4, 2)}, ValueError, r"alpha must have shape .* \[4, 3\], got \[4, 2\]"),
        (
            {"alpha": torch.ones(4, 3, device="meta")},
            ValueError,
            "alpha must be on x's device, cpu, got meta",
        ),
        ({"enc_weight": torch.ones(6, 5)}, ValueError, r"enc_weight must .* \[m, d, D\], got \[6, 5\]"),
        ({"enc_bias": torch.ones(3, 2).half()}, TypeError, "enc_bias must have x's dtype"),
        ({"dec_weight": torch.ones(3, 2, 5)}, ValueError, r"dec_weight must have shape \[m, D, d\]"),
        ({"dec_bias": torch.ones(5)}, ValueError, r"dec_bias must have shape \[m, D\]"),
        ({"charts": torch.ones(4, 3)}, TypeError, "charts must have dtype torch.int64"),
        ({"charts": torch.ones(4, 2).long()}, ValueError, "charts must have shape alpha.shape"),
        ({"charts": None}, TypeError, "charts must be a torch.Tensor"),
        ({"decoder_activation": "gelu"}, ValueError, "decoder_activation must be one of"),
    ],
)
def test_bad_arguments_are_named(module, change, error, message):
    with pytest.raises(error, match=message):
        call(problem(4, 5, 3, 2)[0] | change, module=module)


WEIGHT_SHAPES = {"enc_weight": (3, 2, 5), "enc_bias": (3, 2), "dec_weight": (3, 5, 2), "dec_bias": (3, 5)}
EVERY_OP = {
    "atlas_mix": {"x": (4, 5), "alpha": (4, 3)} | WEIGHT_SHAPES,
    "routed_mix_with_error": {"x": (4, 5), "alpha": (4, 2), "charts": (4, 2)} | WEIGHT_SHAPES,
    "decode_mix": {
        "codes": (4, 2, 2),
        "alpha": (4, 2),
        "charts": (4, 2),
        "dec_weight": (3, 5, 2),
        "dec_bias": (3, 5),
        "x": (4, 5),
    },
    "gate": {"x": (4, 5), "weight": (3, 5), "bias": (3,)},
    "top_features": {"x": (4, 5), "enc_weight": (3, 5), "enc_bias": (3,), "dec_weight": (3, 5)},
    "overlap": {"alpha": (4, 3), "mask": (4,)},
}


@pytest.mark.parametrize("module", [ops, reference], ids=["ops", "reference"])
@pytest.mark.parametrize("op", EVERY_OP)
def test_any_argument_on_another_device_is_named(module, op):
    dtypes = {"charts": torch.int64, "mask": torch.bool}
    arguments = {name: torch.ones(shape, dtype=dtypes.get(name)) for name, shape in EVERY_OP[op].items()}
    options = {"top_k": 2} if op == "top_features" else {}
    for name, value in arguments.items():
        with pytest.raises(ValueError, match=rf"{name}( must be on .*)?'s device"):
            getattr(module, op)(**arguments | {name: value.to("meta")}, **options)


def test_bad_backend_and_mask():
    with pytest.raises(ValueError, match=r"backend must be one of .* got 'cuda'"):
        ops.overlap(torch.ones(4, 3), backend="cuda")
    with pytest.raises(ValueError, match=r"mask must have shape .* \[4\], got \[3\]"):
        ops.overlap(torch.ones(4, 3), mask=torch.ones(3))


def test_whatever_watches_operators_sees_ours_in_inference(fused):
    arguments, _ = problem(3, 8, 2, 2, device=fused.device)
    with torch.profiler.profile() as profile:
        call(arguments, backend=fused.backend)
    assert "fastatlas::mix" in {event.name for event in profile.events()}
    for pre_dispatch in (False, True):
        traced = make_fx(lambda given: call(given, backend=fused.backend), pre_dispatch=pre_dispatch)(
            arguments
        )
        assert "fastatlas.mix" in traced.code

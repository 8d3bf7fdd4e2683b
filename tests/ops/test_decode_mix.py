"""`decode_mix` on every backend against the float64 oracle, alone and in a layer's frame."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fastatlas import ops, reference
from fastatlas.ops._decode_mix import mix_codes
from fastatlas_kernels.interface import Frame, MixCall
from tests.ops import oracle
from tests.ops.test_autograd import strided
from tests.targets import slow_on_triton

INPUTS = ("codes", "alpha", "dec_weight", "dec_bias", "x")
both_forms = pytest.mark.parametrize("top_k", [None, 2], ids=["dense", "routed"])


def problem(n_rows, dim, n_charts, code_dim, top_k=None, *, with_x=True, grid=False, **placement):
    """The op's arguments by name, with codes of both signs, and upstream gradients."""
    arguments, upstream = oracle.problem(n_rows, dim, n_charts, code_dim, top_k, grid=grid, **placement)
    codes = torch.randn(*arguments["alpha"].shape, code_dim)
    if grid:
        codes, arguments["alpha"] = oracle.on_grid(codes, 2), oracle.on_grid(arguments["alpha"], 4)
    arguments["codes"] = codes.to(arguments["x"])
    del arguments["enc_weight"], arguments["enc_bias"]
    if not with_x:
        del arguments["x"]
    return arguments, upstream


def step(arguments, upstream, op=ops.decode_mix, **options):
    """The outputs and the gradients, by name."""
    leaves = {name: arguments[name].detach().requires_grad_() for name in INPUTS if name in arguments}
    outputs = [output for output in op(**arguments | leaves, **options) if output is not None]
    grads = torch.autograd.grad(outputs, list(leaves.values()), upstream[: len(outputs)])
    return dict(zip(("x_hat", "error"), outputs, strict=False)) | dict(zip(leaves, grads, strict=True))


def truth(arguments, upstream, decoder_activation="relu"):
    """In float64, a pair at a time in each column of alpha, and with no autograd."""
    codes, alpha, dec_weight, dec_bias = (arguments[name].detach().cpu().double() for name in INPUTS[:4])
    g, g_error = (grad.cpu().double() for grad in upstream)
    x = arguments["x"].detach().cpu().double() if "x" in arguments else torch.zeros_like(g)
    g_error = g_error * ("x" in arguments)
    charts = arguments.get("charts", torch.arange(alpha.shape[1]).expand_as(alpha)).cpu()
    like = (codes, alpha, dec_weight, dec_bias, x, x, g_error)
    out = dict(zip((*INPUTS, "x_hat", "error"), map(torch.zeros_like, like), strict=True))
    for slot, (chart, weight) in enumerate(zip(charts.T, alpha.T[:, :, None], strict=True)):
        y = (dec_weight[chart] @ codes[:, slot, :, None])[:, :, 0] + dec_bias[chart]
        active = y > 0 if decoder_activation == "relu" else True
        y = y * active
        squared = (y - x).square().sum(1)
        error_term = 2 * g_error[:, None] * weight * (y - x)
        dy = (weight * g + error_term) * active
        out["x_hat"] += weight * y
        out["error"] += weight[:, 0] * squared
        out["x"] -= error_term
        out["alpha"][:, slot] = (g * y).sum(1) + g_error * squared
        out["codes"][:, slot] = (dy[:, None] @ dec_weight[chart])[:, 0]
        out["dec_weight"].index_add_(0, chart, dy[:, :, None] * codes[:, slot, None])
        out["dec_bias"].index_add_(0, chart, dy)
    return out if "x" in arguments else {name: out[name] for name in out.keys() - {"x", "error"}}


def assert_as_near_as_plain(ours, plain, true):
    """The bound of `oracle.assert_parity`."""
    rounding = torch.finfo(plain["x_hat"].dtype).eps
    assert ours.keys() == true.keys()
    for name, expected in true.items():
        assert (ours[name].shape, ours[name].dtype) == (expected.shape, plain[name].dtype), name
        allowed = 2 * oracle.distance(plain[name], expected) + 2 * rounding * float(expected.norm())
        assert oracle.distance(ours[name], expected) <= allowed, name


def assert_parity(arguments, upstream, backend, **options):
    ours, plain = (step(arguments, upstream, backend=name, **options) for name in (backend, "reference"))
    assert_as_near_as_plain(ours, plain, truth(arguments, upstream, **options))


@both_forms
@pytest.mark.parametrize("activation", ["relu", "identity"])
def test_reference_is_the_method(top_k, activation):
    arguments, upstream = problem(9, 7, 4, 3, top_k, dtype=torch.float64)
    arguments["alpha"], upstream = arguments["alpha"].double(), [grad.double() for grad in upstream]
    results = step(arguments, upstream, reference.decode_mix, decoder_activation=activation)
    torch.testing.assert_close(results, truth(arguments, upstream, activation))


@pytest.mark.parametrize(
    "shape", [(3, 21, 2, 5), (20, 3, 3, 2), slow_on_triton((70, 50, 2, 48)), (40, 21, 3, 5, 2)], ids=str
)
@pytest.mark.parametrize(("activation", "with_x"), [("relu", True), ("relu", False), ("identity", False)])
def test_float32(kernels, shape, activation, with_x):
    arguments, upstream = problem(*shape, with_x=with_x, device=kernels.device)
    assert_parity(arguments, upstream, kernels.backend, decoder_activation=activation)


@pytest.mark.parametrize("shape", [(40, 35, 2, 20), (3, 35, 3, 12), (40, 35, 3, 8, 2)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit(fused, shape, dtype):
    assert_parity(*problem(*shape, dtype=dtype, device=fused.device, grid=True), fused.backend)


@pytest.mark.parametrize(
    "shape", [(2100, 50, 5, 3), (20, 20, 66, 128), (700, 130, 3, 5, 2), (30, 37, 200, 5, 16)], ids=str
)
def test_past_every_block_size(cpu_kernels, shape):
    arguments, upstream = problem(*shape, grid=True)
    assert_parity(arguments, upstream, "cpu")
    trained = step(arguments, upstream, backend="cpu")
    x_hat, error = ops.decode_mix(**arguments, backend="cpu")
    assert torch.equal(x_hat, trained["x_hat"]) and torch.equal(error, trained["error"])


@pytest.mark.slow
def test_rows_in_several_chunks(cpu_kernels):
    """Past 8 Mi codes, the forward pass takes some rows at a time."""
    assert_parity(*problem(1100, 2, 66, 128, grid=True), "cpu")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shape=st.tuples(*(st.integers(1, 4) | st.integers(1, most) for most in (150, 100, 10, 50))),
    top_k=st.none() | st.integers(1, 4),
    activation=st.sampled_from(["relu", "identity"]),
    with_x=st.booleans(),
)
def test_any_shape(cpu_kernels, shape, top_k, activation, with_x):
    assert_parity(*problem(*shape, top_k, with_x=with_x, grid=True), "cpu", decoder_activation=activation)


@pytest.mark.slow_on_triton
def test_all_rows_on_one_chart_and_the_rest_unused(fused):
    arguments, upstream = problem(300, 20, 5, 4, 1, device=fused.device)
    arguments["charts"].fill_(3)
    assert_parity(arguments, upstream, fused.backend)


def in_frame(codes, alpha, dec_weight, dec_bias, x, frame, backend, with_error, charts=None):
    decoders = dec_weight, dec_bias
    return mix_codes(
        codes, alpha, charts, *decoders, "relu", backend, x=x, with_error=with_error, frame=frame
    )


@pytest.mark.parametrize("shape", [(20, 19, 3, 4), (4, 19, 3, 4), (20, 19, 3, 4, 2)], ids=str)
@pytest.mark.parametrize(("with_error", "dtype"), [(True, torch.float32), (False, torch.bfloat16)], ids=str)
def test_a_frame_and_a_mask(fused, shape, with_error, dtype):
    """The masked rows hold NaN, in x, in the codes and in the error's gradient."""
    arguments, (g, g_error) = problem(*shape, device=fused.device, grid=True)
    counts = torch.arange(shape[0], device=fused.device) % 3 != 1
    shift, scale = oracle.on_grid(torch.randn(19, device=fused.device), 4), 4.0
    arguments["alpha"][~counts] = 0
    true = truth(arguments, (scale * g * counts[:, None], scale**2 * g_error * counts * with_error))
    x = arguments["x"] = scale * arguments["x"] + shift
    true["x_hat"] = torch.where(counts[:, None].cpu(), scale * true["x_hat"] + shift.cpu(), 7)
    true["x"] = torch.where(counts[:, None].cpu(), true["x"] / scale, g.cpu())
    true["error"] *= scale**2
    if not with_error:
        del true["error"]

    x[~counts] = arguments["codes"][~counts] = torch.nan
    frame = Frame(counts, shift, shift.new_tensor(scale), None, None, dtype)
    results = []
    for backend, masked_g_error in ((fused.backend, torch.nan), ("reference", 0)):
        upstream = g.to(dtype), g_error.where(counts, masked_g_error)
        with torch.autocast(fused.device, dtype, enabled=dtype != torch.float32):
            found = step(arguments, upstream, in_frame, frame=frame, backend=backend, with_error=with_error)
        assert found["x_hat"][~counts].isnan().all()
        found["x_hat"] = found["x_hat"].where(counts[:, None], 7)
        found["alpha"] = found["alpha"] * counts[:, None]  # the gate ignores it in a masked row
        results.append(found)
    assert_as_near_as_plain(*results, true)


@both_forms
def test_strided_inputs_and_gradients(fused, top_k):
    arguments, upstream = problem(20, 19, 3, 4, top_k, device=fused.device)
    arguments = {name: strided(value) for name, value in arguments.items()}
    before = {name: value.clone() for name, value in arguments.items()}
    assert_parity(arguments, [strided(upstream[0]), upstream[1][:1].expand(20)], fused.backend)
    torch.testing.assert_close(arguments, before, rtol=0, atol=0)


@both_forms
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0, 3)], ids=str)
def test_leading_dimensions(fused, top_k, leading):
    arguments, upstream = problem(torch.Size(leading).numel(), 8, 3, 2, top_k, device=fused.device)
    for name in arguments.keys() & {"codes", "x", "alpha", "charts"}:
        arguments[name] = arguments[name].view(*leading, *arguments[name].shape[1:])
    upstream = upstream[0].view(*leading, 8), upstream[1].view(leading)
    ours = step(arguments, upstream, backend=fused.backend)
    torch.testing.assert_close(ours, step(arguments, upstream, reference.decode_mix))


@pytest.mark.parametrize("output", [0, 1])
def test_one_output_alone(fused, output):
    arguments, _ = problem(20, 19, 3, 4, device=fused.device)
    leaves = [arguments[name].requires_grad_() for name in INPUTS]
    ours, plain = (
        torch.autograd.grad(
            ops.decode_mix(**arguments, backend=b)[output].mean(), leaves, materialize_grads=True
        )
        for b in (fused.backend, "reference")
    )
    torch.testing.assert_close(ours, plain)


@both_forms
def test_autocast(fused, top_k):
    low, upstream = problem(20, 19, 3, 4, top_k, dtype=torch.bfloat16, device=fused.device)
    wide = low | {name: low[name].float() for name in INPUTS}
    with torch.autocast(fused.device, torch.bfloat16):
        ours, plain = (step(wide, upstream, backend=name) for name in (fused.backend, "reference"))
    assert (ours["x_hat"].dtype, ours["codes"].dtype) == (torch.bfloat16, torch.float32)
    assert_as_near_as_plain(ours, plain, truth(low, upstream))


@pytest.mark.parametrize("name", INPUTS)
def test_nan_spreads_as_in_pytorch(fused, name):
    arguments, _ = problem(20, 20, 3, 4, device=fused.device)
    arguments[name].view(-1)[5] = torch.nan
    ours, plain = (ops.decode_mix(**arguments, backend=b) for b in (fused.backend, "reference"))
    assert plain[1].isnan().any()
    assert all(torch.equal(a.isnan(), b.isnan()) for a, b in zip(ours, plain, strict=True))


@pytest.mark.slow
@both_forms
def test_one_compilation_serves_every_number_of_rows(fused, top_k):
    torch.compiler.reset()
    compiled = torch.compile(ops.decode_mix, fullgraph=True, dynamic=True, backend="aot_eager")
    for n_rows in (9, 70):
        arguments, upstream = problem(n_rows, 6, 3, 4, top_k, device=fused.device)
        with torch.compiler.set_stance("default" if n_rows == 9 else "fail_on_recompile"):
            ours = step(arguments, upstream, compiled, backend=fused.backend)
        torch.testing.assert_close(ours, step(arguments, upstream, backend=fused.backend))


@pytest.mark.slow
@both_forms
def test_opcheck(fused, top_k):
    arguments, _ = problem(5, 6, 3, 2, top_k, device=fused.device)
    arguments |= {name: arguments[name].requires_grad_() for name in INPUTS}
    arguments["given_codes"], unused = arguments.pop("codes"), torch.empty(0, device=fused.device)
    arguments = {"charts": None, "enc_weight": unused, "enc_bias": unused} | arguments
    call = MixCall(fused.backend, **arguments, relu=True, with_error=True, save=True, dtype=torch.float32)
    assert set(torch.library.opcheck(torch.ops.fastatlas.mix.default, tuple(call)).values()) == {"SUCCESS"}


def test_a_named_backend_never_falls_back(fused):
    arguments, _ = problem(2, 3, 2, 2, device=fused.device)
    for name in ("codes", "x"):
        with pytest.raises(RuntimeError, match=r"got torch\.float64"):
            ops.decode_mix(**arguments | {name: arguments[name].double()}, backend=fused.backend)


@pytest.mark.parametrize("op", [ops.decode_mix, reference.decode_mix], ids=["ops", "reference"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"codes": torch.ones(4, 3, 3)},
            ValueError,
            r"codes must have shape .* \[4, 3, 2\], got \[4, 3, 3\]",
        ),
        ({"codes": torch.ones(4, 3, 2).long()}, TypeError, "codes must have a floating-point dtype"),
        ({"alpha": torch.ones(4, 2)}, ValueError, r"alpha must have shape .* \[4, 3\], got \[4, 2\]"),
        ({"dec_weight": torch.ones(5, 2)}, ValueError, r"dec_weight must .* \[m, D, h\], got \[5, 2\]"),
        ({"dec_bias": torch.ones(3, 5).half()}, TypeError, "dec_bias must have dec_weight's dtype"),
        ({"charts": torch.ones(4, 2).long()}, ValueError, "charts must have shape alpha.shape"),
        ({"x": torch.ones(4, 6)}, ValueError, r"x must have shape .* \[4, 5\], got \[4, 6\]"),
    ],
)
def test_bad_arguments_are_named(op, change, error, message):
    with pytest.raises(error, match=message):
        op(**problem(4, 5, 3, 2)[0] | change)

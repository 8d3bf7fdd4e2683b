"""The ops as citizens of PyTorch: strides, autocast, opcheck, compilation, higher derivatives."""

import pytest
import torch
from torch.autograd import forward_ad

from fastatlas import ops, reference
from fastatlas_kernels.interface import MixCall
from tests.ops.oracle import INPUTS, assert_parity, call, leaves, problem, step

both_forms = pytest.mark.parametrize("top_k", [None, 2], ids=["dense", "routed"])


def strided(tensor):
    """The same values with reversed, gapped strides, at an odd offset."""
    backwards = list(reversed(range(tensor.ndim)))
    holder = tensor.new_zeros(*tensor.permute(backwards).shape, 2)
    return holder[..., 1].permute(backwards).copy_(tensor)


@both_forms
def test_strided_inputs_and_gradients(fused, top_k):
    arguments, upstream = problem(20, 19, 3, 4, top_k, device=fused.device)
    arguments = {name: strided(value) for name, value in arguments.items()}
    assert_parity(arguments, [strided(grad) for grad in upstream], fused.backend)


@both_forms
def test_expanded_inputs_and_gradients(fused, top_k):
    arguments, upstream = problem(20, 19, 3, 4, top_k, device=fused.device)
    arguments |= {name: arguments[name][:1].expand_as(arguments[name]) for name in ("alpha", "dec_weight")}
    assert_parity(arguments, [grad[:1].expand_as(grad) for grad in upstream], fused.backend)


@both_forms
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0, 3)], ids=str)
def test_leading_dimensions(fused, top_k, leading):
    arguments, _ = problem(torch.Size(leading).numel(), 8, 3, 2, top_k, device=fused.device)
    for name in arguments.keys() & {"x", "alpha", "charts"}:
        arguments[name] = arguments[name].view(*leading, arguments[name].shape[1])
    torch.testing.assert_close(call(arguments, backend=fused.backend), call(arguments, module=reference))


@both_forms
def test_nothing_is_overwritten_and_backward_runs_twice(fused, top_k):
    arguments, (upstream, _) = problem(20, 19, 3, 4, top_k, device=fused.device)
    before = [tensor.clone() for tensor in (upstream, *arguments.values())]

    def gradients(backend):
        given = leaves(arguments)
        x_hat, error = call(given, backend=backend)
        x_hat += given["x"]  # a residual connection, in place
        outputs, inputs = (x_hat, torch.cat([error, error]).sum()), [given[name] for name in INPUTS]
        return [torch.autograd.grad(outputs, inputs, (upstream, None), retain_graph=True) for _ in range(2)]

    first, second = gradients(fused.backend)
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, before, (upstream, *arguments.values())))
    torch.testing.assert_close(first, gradients("reference")[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("output", [0, 1])
@pytest.mark.parametrize("name", ["x", "enc_weight"])
def test_one_output_and_one_input(fused, output, name):
    arguments, _ = problem(20, 19, 3, 4, device=fused.device)
    leaf = arguments[name].requires_grad_()
    ours, plain = (
        torch.autograd.grad(call(arguments, backend=backend)[output].mean(), leaf)
        for backend in (fused.backend, "reference")
    )
    torch.testing.assert_close(ours, plain)


@both_forms
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast(fused, top_k, x_dtype):
    low, upstream = problem(20, 19, 3, 4, top_k, dtype=torch.bfloat16, device=fused.device)
    given = leaves(low | {name: low[name].float() for name in INPUTS} | {"x": low["x"].to(x_dtype)})
    with torch.autocast(fused.device, torch.bfloat16):
        outputs = call(given, backend=fused.backend)
        assert [out.dtype for out in call(given, module=reference)] == [torch.bfloat16, torch.float32]
    torch.autograd.backward(outputs, upstream)
    expected = step(low, upstream, backend=fused.backend)
    torch.testing.assert_close(outputs, (expected["x_hat"], expected["error"]), rtol=0, atol=0)
    for name in INPUTS:
        torch.testing.assert_close(given[name].grad, expected[name].to(given[name].dtype), rtol=0, atol=0)


def operator_arguments(given, backend, **options):
    return tuple(MixCall(backend, **{"charts": None} | given, relu=True, dtype=torch.float32, **options))


@pytest.mark.slow_on_triton
@both_forms
@pytest.mark.parametrize("with_error", [False, True])
def test_opcheck_mix(fused, top_k, with_error):
    given = leaves(problem(5, 6, 3, 2, top_k, device=fused.device)[0])
    arguments = operator_arguments(given, fused.backend, with_error=with_error, save=True)
    assert set(torch.library.opcheck(torch.ops.fastatlas.mix.default, arguments).values()) == {"SUCCESS"}


def test_opcheck_overlap(fused):
    arguments = fused.backend, torch.rand(5, 3, device=fused.device, requires_grad=True)
    assert set(torch.library.opcheck(torch.ops.fastatlas.overlap_sum.default, arguments).values()) == {
        "SUCCESS"
    }


@pytest.mark.slow_on_triton
@both_forms
def test_one_compilation_serves_every_number_of_rows(fused, top_k):
    def loss(arguments):
        x_hat, error = call(arguments, backend=fused.backend)
        return (
            x_hat.square().mean()
            + error.mean()
            + ops.overlap(arguments["alpha"], backend=fused.backend).sum()
        )

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for n_rows in (9, 64, 150):
        given = leaves(problem(n_rows, 6, 3, 4, top_k, device=fused.device)[0])
        with torch.compiler.set_stance("default" if n_rows == 9 else "fail_on_recompile"):
            ours, eager = (
                torch.autograd.grad(f(given), [given[n] for n in INPUTS]) for f in (compiled, loss)
            )
        torch.testing.assert_close(ours, eager)


def test_a_graph_traced_for_inference_still_trains(fused):
    arguments, upstream = problem(9, 6, 3, 2, device=fused.device)
    given = leaves(arguments)
    outputs = torch.ops.fastatlas.mix(*operator_arguments(given, fused.backend, with_error=True, save=False))
    torch.autograd.backward(outputs[:2], upstream)
    assert torch.equal(given["x"].grad, step(arguments, upstream, backend=fused.backend)["x"])


def forward_mode(f, alpha):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(alpha, torch.ones_like(alpha)))).tangent


TRANSFORMS = {
    "vmap": lambda f, alpha: torch.vmap(f)(torch.stack([alpha, 2 * alpha])),
    "jvp": lambda f, alpha: torch.func.jvp(f, (alpha,), (torch.ones_like(alpha),)),
    "jacrev": lambda f, alpha: torch.func.jacrev(f)(alpha),
    "forward_ad": forward_mode,
}


def of_alpha(op, target, backend):
    arguments, _ = problem(4, 5, 3, 2, device=target.device)
    if op == "overlap":
        return lambda alpha: ops.overlap(alpha, backend=backend), arguments["alpha"]
    return lambda alpha: ops.atlas_mix(**arguments | {"alpha": alpha}, backend=backend), arguments["alpha"]


@pytest.mark.parametrize("op", ["mix", "overlap"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_match_or_raise(fused, op, name):
    transform = TRANSFORMS[name]
    torch.testing.assert_close(
        transform(*of_alpha(op, fused, "auto")), transform(*of_alpha(op, fused, "reference"))
    )
    with pytest.raises(RuntimeError, match='backend="reference"'):
        transform(*of_alpha(op, fused, fused.backend))


@pytest.mark.parametrize("op", ["mix", "overlap"])
def test_double_backward_raises(fused, op):
    f, alpha = of_alpha(op, fused, fused.backend)
    (grad,) = torch.autograd.grad(f(alpha.requires_grad_()).square().sum(), alpha, create_graph=True)
    with pytest.raises(RuntimeError, match='backend="reference"'):
        grad.sum().backward()

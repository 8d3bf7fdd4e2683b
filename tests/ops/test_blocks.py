"""The reference in blocks of rows: its results are the whole formula's, and its memory is bounded."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastatlas import AtlasAutoencoder, _blocks, atlas_loss, reference
from tests.ops.oracle import distance, problem, step, truth
from tests.ops.test_autograd import TRANSFORMS

OPS = ("dense", "routed", "decode_mix", "gate", "top_features", "overlap")


def formula_and_inputs(op, leading=(3, 5), dim=3, n_charts=4):
    """A function of float64 tensors, which returns a tuple of floats, and those tensors."""
    shapes = {
        "x": (*leading, dim),
        "alpha": (*leading, n_charts),
        "codes": (*leading, n_charts, 2),
        "encoders": (n_charts, 2, dim),
        "enc_bias": (n_charts, 2),
        "decoders": (n_charts, dim, 2),
        "matrix": (n_charts, dim),
        "bias": (n_charts,),
    }
    charts = torch.randint(n_charts, shapes["alpha"])
    mix = "x alpha encoders enc_bias decoders matrix"
    function, names = {
        "dense": (reference.atlas_mix_with_error, mix),
        "routed": (lambda x, alpha, *rest: reference.routed_mix_with_error(x, alpha, charts, *rest), mix),
        "decode_mix": (lambda x, *rest: reference.decode_mix(*rest, x=x), "x codes alpha decoders matrix"),
        "gate": (lambda *given: reference.gate(*given, top_k=2)[:1], "x matrix bias"),
        "top_features": (lambda *given: reference.top_features(*given, top_k=2)[:2], "x matrix bias matrix"),
        "overlap": (lambda alpha: (reference.overlap(alpha),), "alpha"),
    }[op]
    return function, [torch.randn(shapes[name], dtype=torch.float64) for name in names.split()]


def whole_and_in_blocks(monkeypatch, run):
    whole = run()
    monkeypatch.setattr(_blocks, "CPU_BLOCK", 1)  # which leaves blocks as large as the largest weight
    return whole, run()


@pytest.mark.parametrize("op", OPS)
def test_values_and_two_derivatives(op, monkeypatch):
    function, inputs = formula_and_inputs(op)
    inputs = [tensor.requires_grad_() for tensor in inputs]

    def run():
        outputs = function(*inputs)
        first = torch.autograd.grad(sum(out.sin().sum() for out in outputs), inputs, create_graph=True)
        return outputs, first, torch.autograd.grad(sum(grad.sin().sum() for grad in first), inputs)

    torch.testing.assert_close(*whole_and_in_blocks(monkeypatch, run))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("name", [*TRANSFORMS, "batched_gradients"])
def test_transforms(op, name, monkeypatch):
    function, (first, *rest) = formula_and_inputs(op)

    def run():
        if name == "batched_gradients":
            return torch.autograd.functional.jacobian(lambda x: function(x, *rest)[0], first, vectorize=True)
        return TRANSFORMS[name](lambda x: function(x, *rest)[0], first)

    torch.testing.assert_close(*whole_and_in_blocks(monkeypatch, run))


@pytest.mark.parametrize("top_k", [None, 2])
@pytest.mark.parametrize("hidden_dim", [None, 3])
def test_a_masked_layer_whose_alpha_comes_from_x(top_k, hidden_dim, monkeypatch):
    options = {"top_k": top_k, "hidden_dim": hidden_dim, "track_overlap": True, "dtype": torch.float64}
    layer = AtlasAutoencoder(5, 6, 2, backend="reference", **options)
    x, mask = torch.randn(4, 20, 5, dtype=torch.float64), torch.rand(4, 20) > 0.3
    layer.initialize(x)
    x[~mask] = torch.nan
    x.requires_grad_()

    def run():
        loss = atlas_loss(x, layer(x, mask, return_details=True), entropy_weight=0.3).total
        return loss, torch.autograd.grad(loss, [x, *layer.parameters()]), layer.overlap.compute()

    torch.testing.assert_close(*whole_and_in_blocks(monkeypatch, run))


@pytest.mark.parametrize("autocast", [False, True])
def test_many_blocks_cost_no_accuracy_in_16_bits(autocast, monkeypatch):
    arguments, upstream = problem(400, 6, 3, 2, dtype=torch.bfloat16)
    true = truth(arguments, upstream)
    if autocast:
        arguments = {name: value.float() for name, value in arguments.items()}

    def run():
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return step(arguments, upstream, module=reference)

    whole, in_blocks = whole_and_in_blocks(monkeypatch, run)
    for name, expected in true.items():
        assert in_blocks[name].dtype == whole[name].dtype
        assert distance(in_blocks[name], expected) <= 1.5 * distance(whole[name], expected), name


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.size = max([self.size, *sizes])
        return result


@pytest.mark.parametrize("op", OPS)
def test_nothing_larger_than_an_argument_is_made_or_kept(op, monkeypatch):
    n_charts = 64 if op in ("gate", "top_features") else 8
    function, inputs = formula_and_inputs(op, leading=(256,), dim=16, n_charts=n_charts)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    monkeypatch.setattr(_blocks, "CPU_BLOCK", 2048)
    kept = []
    with LargestTensor() as largest:
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            outputs = function(*inputs)
        sum(output.sum() for output in outputs).backward()
    sizes = [tensor.numel() for tensor in inputs]
    assert largest.size <= 2 * max(sizes)
    assert sum(kept) <= 3 * sum(sizes)


@pytest.mark.slow
def test_one_compilation_serves_every_number_of_rows(monkeypatch):
    monkeypatch.setattr(_blocks, "CPU_BLOCK", 1)
    torch.compiler.reset()
    compiled = torch.compile(
        reference.atlas_mix_with_error, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for n_rows in (9, 31):
        function, inputs = formula_and_inputs("dense", (n_rows,))
        with torch.compiler.set_stance("default" if n_rows == 9 else "fail_on_recompile"):
            torch.testing.assert_close(compiled(*inputs), function(*inputs))

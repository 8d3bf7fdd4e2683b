"""The whole layer on each backend's kernels, which hold its frame, origins and mask, against float64."""

import copy

import pytest
import torch

from fastatlas import AtlasAutoencoder, atlas_loss
from tests.layer.helpers import assert_near, formula, gradients, overlap_of

pytestmark = pytest.mark.usefixtures("poisoned_memory")

# (N, D, m, d, k): a point cloud; few dense rows and many; few routed rows, with unused charts, and many.
SHAPES = [(70, 3, 5, 2, None), (3, 21, 5, 3, None), (70, 21, 5, 3, None), (2, 21, 9, 3, 2), (50, 70, 5, 3, 2)]
# Past the blocks of the C++ kernels: groups of tiles, strips and blocks of a patch, crowded charts.
LARGE = [(1300, 130, 9, 8, None), (100, 600, 3, 20, None), (2500, 70, 6, 5, 3), (300, 600, 40, 16, 4)]


def build(shape, target, **options):
    n_rows, dim, n_charts, chart_dim, top_k = shape
    layer = AtlasAutoencoder(
        dim, n_charts, chart_dim, top_k=top_k, track_overlap=True, backend=target.backend, **options
    )
    sample = 3 * torch.randn(n_rows + 200, dim) - 2
    layer.initialize(sample[:200])
    with torch.no_grad():  # off the local PCA, where several gradients vanish
        for parameter in layer.parameters():
            parameter += 0.1 / dim**0.5 * torch.randn(parameter.shape)
    return layer.to(target.device), sample[200:].to(target.device)


def results(layer, x, mask=None):
    """Outputs and gradients, through the loss and through the rows that pass."""
    x = x.detach().requires_grad_()
    output = layer(x, mask, return_details=True)
    loss = atlas_loss(x, output, entropy_weight=0.3).total + output.x_hat.float().sum() / len(x)
    counted = slice(None) if mask is None else mask
    return [
        output.x_hat[counted],
        output.chart_error[counted],
        output.entropy[counted],
        *gradients(loss, layer, x),
    ]


def exact_results(layer, x, mask=None):
    layer, x = copy.deepcopy(layer).double(), x.detach().double().requires_grad_()
    mask = torch.ones_like(x[:, 0], dtype=torch.bool) if mask is None else mask
    x_hat, _, error, entropy = formula(layer, x[mask])
    loss = ((x_hat - x[mask]).square().sum(1) + error + 0.3 * entropy).mean()
    return [x_hat, error, entropy, *gradients(loss + (x_hat.sum() + x[~mask].sum()) / len(x), layer, x)]


def check(layer, x, masked):
    mask = None
    if masked:
        mask = torch.arange(len(x), device=x.device) % 3 != 1
        x[~mask] = torch.nan
    assert_near(results(layer, x, mask), exact_results(layer, x, mask))
    assert_near(layer.overlap.compute(), overlap_of(layer, x if mask is None else x[mask]))
    with torch.no_grad():
        inferred, detailed = layer.eval()(x, mask), layer(x, mask, return_details=True)
    torch.testing.assert_close(inferred, detailed.x_hat, equal_nan=True)
    if masked:
        assert inferred[~mask].isnan().all()
        assert not any(tensor[~mask].any() for tensor in detailed[1:4])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("gate", "activation", "masked"), [("distance", "relu", True), ("linear", "identity", False)]
)
def test_values_gradients_and_tracking(kernels, shape, gate, activation, masked):
    check(*build(shape, kernels, gate=gate, decoder_activation=activation), masked)


@pytest.mark.parametrize("shape", LARGE, ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_past_every_block_size(cpu_kernels, shape, masked):
    check(*build(shape, cpu_kernels), masked)


@pytest.mark.parametrize("shape", [SHAPES[0], SHAPES[2], SHAPES[4]], ids=str)
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.bfloat16, True), (torch.float16, True), (torch.bfloat16, False)], ids=str
)
def test_16_bits_are_no_worse_than_plain_pytorch(kernels, shape, dtype, autocast):
    layer, x = build(shape, kernels)
    layer, x = (layer, x) if autocast else (layer.to(dtype), x.to(dtype))
    mask = torch.arange(len(x), device=x.device) % 3 != 1
    plain = copy.deepcopy(layer)
    plain.backend = "reference"
    with torch.autocast(kernels.device, dtype, enabled=autocast):
        ours, theirs = results(layer, x, mask), results(plain, x, mask)
    for found, yardstick, exact in zip(ours, theirs, exact_results(layer, x, mask), strict=True):
        assert found.dtype == yardstick.dtype
        assert (found - exact).norm() <= 2 * (yardstick - exact).norm() + 2 * torch.finfo(
            dtype
        ).eps * exact.norm()
    assert_near(layer.overlap.compute(), overlap_of(layer, x[mask]))


@pytest.mark.parametrize("top_k", [None, 2])
def test_rows_near_the_top_of_float16_do_not_overflow(fused, top_k):
    x = torch.randn(80, 16)
    x[::8, 5], x[1::8, 5] = 32000, -32000
    layer = AtlasAutoencoder(16, 4, 2, top_k=top_k)
    layer.initialize(x)
    layer, x = layer.to(fused.device), x.to(fused.device)
    for layer.backend in (fused.backend, "reference"):
        with torch.autocast(fused.device, torch.float16):
            assert_near(layer(x), formula(layer, x)[0], 0.02)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_number_is_read_and_rounded_as_torch_does(cpu_kernels, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, 8)
    between = (every.float() + every.float().roll(1, 1)) / 2
    layer, passes = AtlasAutoencoder(8, 2, 2), torch.zeros(len(every), dtype=torch.bool)
    with torch.autocast("cpu", dtype):
        for x in (every, between, between * (1 + 2**-20), between * 3):
            torch.testing.assert_close(layer(x, passes), x.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", SHAPES[:4], ids=str)
@torch.no_grad()
def test_an_edit_through_data_shows_in_the_next_call(fused, shape):
    layer, x = build(shape, fused)
    layer.eval()(x)
    for tensor in (*layer.parameters(), *layer.buffers()):
        tensor.data.mul_(1.03)
    assert_near(layer(x), formula(layer, x)[0])


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_a_routed_call_reads_only_its_charts(fused, backend):
    layer, x = build((3, 21, 12, 3, 2), fused)
    layer.backend = fused.backend if backend == "fused" else backend
    expected = results(layer, x)
    unused = ~torch.isin(torch.arange(12, device=x.device), layer.route(x).charts)
    for tensor in layer.parameters(recurse=False):
        tensor.data[unused] = torch.nan
    torch.testing.assert_close(results(layer, x), expected)


@pytest.mark.parametrize("name", ["shift", "centre", "row_origin", "code_origin"])
@torch.no_grad()
def test_a_buffer_of_the_wrong_shape_is_never_read(fused, name):
    layer, x = build(SHAPES[2], fused)
    setattr(layer, name, getattr(layer, name)[:2])
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        layer.eval()(x)


@pytest.mark.parametrize("shape", [SHAPES[1], SHAPES[3]], ids=str)
def test_backward_keeps_the_input_itself_as_nn_linear_does(fused, shape):
    layer, leaf = build(shape, fused)
    x, saved = leaf.requires_grad_().clone(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        residual = x + layer(x)
    assert {tensor.data_ptr() for tensor in saved if tensor.shape == x.shape} == {x.data_ptr()}
    expected = (leaf + formula(layer, leaf)[0]).square().sum()
    assert_near(gradients(residual.square().sum(), layer, leaf), gradients(expected, layer, leaf))

    x += layer(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        x.sum().backward()


@pytest.mark.parametrize("shape", [SHAPES[1], SHAPES[3]], ids=str)
@pytest.mark.parametrize("gate", ["distance", "linear"])
def test_a_hook_on_the_gate_sees_all_logits_on_every_backend(fused, shape, gate):
    layer, x = build(shape, fused, gate=gate)
    seen = []
    layer.gate.register_forward_hook(lambda module, inputs, logits: seen.append((inputs, logits)))
    for layer.backend in (fused.backend, "reference", "auto"):
        layer(x)
    assert len(seen) == 3 and seen[0][1].shape == (len(x), layer.n_charts)
    torch.testing.assert_close(seen[1:], [seen[0]] * 2, rtol=0, atol=0)

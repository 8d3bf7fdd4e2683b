"""Small layers, and the method in float64 to hold them against."""

import pytest
import torch
from torch import nn

import fastatlas

DIM, CHARTS, CHART_DIM = 6, 5, 2
routing = pytest.mark.parametrize("top_k", [None, 2], ids=["dense", "routed"])
backends = pytest.mark.parametrize("backend", ["cpu", "reference"])
gates = pytest.mark.parametrize("gate", ["distance", "linear", "custom"])


def rows(*leading, seed=0):
    """Signed, and away from the origin."""
    return 3 * torch.randn(*leading, DIM, generator=torch.Generator().manual_seed(seed)) - 2


def ring(n_rows, start=0.0, end=1.0):
    """A closed curve, or the stretch of it between these shares of a turn, in order."""
    angle = 2 * torch.pi * (start + (end - start) * torch.rand(n_rows).sort().values)
    return torch.stack([angle.cos(), angle.sin(), angle.sin() ** 2], 1) + 0.01 * torch.randn(n_rows, 3)


def torus(n_rows):
    around, across = 2 * torch.pi * torch.rand(2, n_rows)
    radius = 2 + across.cos()
    return torch.stack([radius * around.cos(), radius * around.sin(), across.sin()], 1)


@torch.no_grad()
def unexplained(x_hat, x):
    return float((x_hat.float() - x).square().sum() / (x - x.mean(0)).square().sum())


def take_steps(layer, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        loss_of(layer, batch, entropy_weight=0.0).backward()
        optimizer.step()


def custom_gate():
    return nn.Sequential(nn.Linear(DIM, 8), nn.Tanh(), nn.Linear(8, CHARTS))


def make(gate="distance", placed=True, **options):
    torch.manual_seed(0)
    gate = custom_gate() if gate == "custom" else gate
    layer = fastatlas.AtlasAutoencoder(DIM, CHARTS, CHART_DIM, gate=gate, **options)
    if placed:
        layer.initialize(rows(200, seed=99))
        with torch.no_grad():  # off the local PCA, where several gradients vanish
            for parameter in layer.parameters():
                parameter += 0.05 * torch.randn(parameter.shape)
    return layer


def formula(layer, x, least_top_k=1):
    """One chart at a time, sharing no code with the library: x_hat, dense alpha, chart error and entropy."""
    p = {name: tensor.double() for name, tensor in (*layer.named_parameters(), *layer.named_buffers())}
    x = x.double()
    seen = (x - p["centre"]) / p["scale"]
    if "gate.centres" in p:
        logits = -(seen[..., None, :] - p["gate.centres"]).square().sum(-1) / p["gate.temperature"]
        logits = logits + p.get("gate.offsets", 0)
    elif "gate.weight" in p:
        logits = seen @ p["gate.weight"].T + p["gate.bias"]
    else:
        hidden = torch.tanh(seen @ p["gate.0.weight"].T + p["gate.0.bias"])
        logits = hidden @ p["gate.2.weight"].T + p["gate.2.bias"]
    alpha = logits.softmax(-1)
    if layer.top_k is not None:
        top_k = min(max(layer.top_k, least_top_k), layer.n_charts)
        alpha = alpha * (logits >= logits.sort(-1).values[..., -top_k, None])
        alpha = alpha / alpha.sum(-1, keepdim=True)
    framed = (x - p["shift"]) / p["scale"]
    x_hat, error = 0, 0
    for i in range(layer.n_charts):
        code = torch.relu((framed - p["row_origin"][i]) @ p["enc_weight"][i].T + p["enc_bias"][i])
        code = code - p["code_origin"][i]
        if layer.hidden_dim is not None:
            code = torch.cat([code, torch.relu(code @ p["hidden_weight"][i].T + p["hidden_bias"][i])], -1)
        y = code @ p["dec_weight"][i].T + p["dec_bias"][i]
        y = (y.relu() if layer.decoder_activation == "relu" else y) * p["scale"] + p["shift"]
        x_hat = x_hat + alpha[..., i, None] * y
        error = error + alpha[..., i] * (y - x).square().sum(-1)
    return x_hat, alpha, error, -(alpha * alpha.clamp(min=1e-300).log()).sum(-1)


def overlap_of(layer, x):
    """W is made from at least 4 charts of each row."""
    alpha = formula(layer, x, least_top_k=4)[1].detach().reshape(-1, layer.n_charts)
    return torch.minimum(alpha[:, :, None], alpha[:, None, :]).mean(0)


def dense_alpha(output):
    if output.charts is None:
        return output.alpha
    return output.alpha.new_zeros(*output.alpha.shape[:-1], CHARTS).scatter(-1, output.charts, output.alpha)


def loss_of(layer, x, mask=None, entropy_weight=0.3):
    return fastatlas.atlas_loss(x, layer(x, mask, return_details=True), entropy_weight=entropy_weight).total


def gradients(loss, module, *inputs):
    return torch.autograd.grad(loss, [*inputs, *module.parameters()])


def assert_near(found, expected, tolerance=2e-5):
    """Relative in the 2-norm. The default is float32's 1e-7 times logits of up to 100."""
    if isinstance(expected, torch.Tensor):
        found, expected = [found], [expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours.double() - theirs.double()).norm() <= tolerance * theirs.double().norm()

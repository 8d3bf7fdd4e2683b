"""Random problems, and their true values and gradients: float64 NumPy, one chart at a time, no autograd."""

import numpy as np
import torch

from fastatlas import ops

INPUTS = ("x", "alpha", "enc_weight", "enc_bias", "dec_weight", "dec_bias")


def problem(n_rows, dim, n_charts, chart_dim, top_k=None, dtype=torch.float32, device="cpu", grid=False):
    """The op's arguments by name, and upstream gradients.

    With `grid`, every pre-activation is exact in float32 and the codes are exact in bfloat16, so no
    rounding can flip a ReLU. Many are exactly 0, which tests the corner itself.
    """
    generator = torch.Generator().manual_seed(n_rows + 7 * dim + 31 * n_charts + 101 * chart_dim)

    def draw(*shape, fan_in=1):
        if not grid:
            return (torch.randn(shape, generator=generator) / fan_in**0.5).to(device, dtype)
        kept = torch.rand(shape, generator=generator) < 6 / fan_in
        return (torch.randint(-2, 3, shape, generator=generator) * kept / 2).to(device, dtype)

    arguments = {
        "x": draw(n_rows, dim),
        "alpha": torch.rand(n_rows, top_k or n_charts, generator=generator).to(device),
        "enc_weight": draw(n_charts, chart_dim, dim, fan_in=dim),
        "enc_bias": draw(n_charts, chart_dim),
        "dec_weight": draw(n_charts, dim, chart_dim, fan_in=chart_dim),
        "dec_bias": draw(n_charts, dim),
    }
    if top_k:
        arguments["charts"] = torch.randint(n_charts, (n_rows, top_k), generator=generator).to(device)
    return arguments, (draw(n_rows, dim), draw(n_rows).float() / 4)


def call(arguments, with_error=True, module=ops, **options):
    """The op that suits these arguments. Its outputs, as a tuple."""
    name = ("routed_mix" if "charts" in arguments else "atlas_mix") + ("_with_error" if with_error else "")
    outputs = getattr(module, name)(**arguments, **options)
    return outputs if with_error else (outputs,)


def leaves(arguments):
    return {name: value.detach().requires_grad_(name in INPUTS) for name, value in arguments.items()}


def step(arguments, upstream, with_error=True, **options):
    """Outputs and the six gradients, by name."""
    arguments = leaves(arguments)
    outputs = call(arguments, with_error, **options)
    grads = torch.autograd.grad(outputs, [arguments[name] for name in INPUTS], upstream[: len(outputs)])
    return dict(zip(("x_hat", "error"), outputs, strict=False)) | dict(zip(INPUTS, grads, strict=True))


def truth(arguments, upstream, with_error=True, decoder_activation="relu"):
    given = [arguments[name].detach().cpu().double().numpy() for name in INPUTS]
    x, alpha, enc_weight, enc_bias, dec_weight, dec_bias = given
    g, g_error = (grad.cpu().double().numpy() for grad in upstream)
    g_error = g_error * with_error
    charts = arguments["charts"].cpu().numpy() if "charts" in arguments else np.arange(alpha.shape[1])
    out = {name: np.zeros_like(value) for name, value in zip(INPUTS, given, strict=True)}
    out |= {"x_hat": np.zeros_like(x), "error": np.zeros(len(x))}
    for i in range(len(enc_weight)):
        weight = (alpha * (charts == i)).sum(1, keepdims=True)
        codes = np.maximum(x @ enc_weight[i].T + enc_bias[i], 0)
        y = codes @ dec_weight[i].T + dec_bias[i]
        active = y > 0 if decoder_activation == "relu" else True
        y = y * active
        squared = ((y - x) ** 2).sum(1)
        out["x_hat"] += weight * y
        out["error"] += weight[:, 0] * squared
        error_term = 2 * g_error[:, None] * weight * (y - x)
        dy = (weight * g + error_term) * active
        dcodes = dy @ dec_weight[i] * (codes > 0)
        out["x"] += dcodes @ enc_weight[i] - error_term
        out["alpha"] += ((g * y).sum(1) + g_error * squared)[:, None] * (charts == i)
        out["enc_weight"][i], out["enc_bias"][i] = dcodes.T @ x, dcodes.sum(0)
        out["dec_weight"][i], out["dec_bias"][i] = dy.T @ codes, dy.sum(0)
    return {name: torch.from_numpy(value) for name, value in out.items() if with_error or name != "error"}


def on_grid(tensor, steps):
    """Rounded to multiples of 1 / steps. Modest sums of products of such numbers are exact in float32."""
    return (tensor * steps).round() / steps


def distance(value, true):
    return float((value.detach().cpu().double() - true).norm())


def assert_parity(arguments, upstream, backend, **options):
    """Each result is as near the truth as plain PyTorch's, within a factor of two.

    Two roundings of the result are added, since PyTorch can be exact by luck on a small or gridded input.
    """
    true = truth(arguments, upstream, **options)
    plain = step(arguments, upstream, backend="reference", **options)
    ours = step(arguments, upstream, backend=backend, **options)
    rounding = torch.finfo(arguments["x"].dtype).eps
    for name, expected in true.items():
        assert (ours[name].shape, ours[name].dtype) == (expected.shape, plain[name].dtype), name
        allowed = 2 * distance(plain[name], expected) + 2 * rounding * float(expected.norm())
        assert distance(ours[name], expected) <= allowed, name

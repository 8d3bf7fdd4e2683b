"""Argument checks shared by the ops, the reference and the layer. They read shapes, never values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastatlas._torch import autocast_dtype

ACTIVATIONS = ("relu", "identity")
_WEIGHT_NAMES = ("enc_weight", "enc_bias", "dec_weight", "dec_bias")


def one_of(name: str, value: object, options: Sequence[str]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")


def count(name: str, value: object, least: int = 0) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value.__index__() < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def positive_int(name: str, value: object) -> None:
    count(name, value, 1)


def tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")


def floats(name: str, value: Tensor) -> None:
    """A floating-point tensor with a last dimension."""
    tensor(name, value)
    if not value.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {value.dtype}")
    if value.ndim == 0:
        raise ValueError(f"{name} must have at least one dimension, got a scalar")


def shape(name: str, value: Tensor, expected: tuple[int, ...], meaning: str) -> None:
    if value.shape != expected:
        raise ValueError(f"{name} must have shape {meaning} = {list(expected)}, got {list(value.shape)}")


def same_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(f"{name} must be on {other_name}'s device, {other.device}, got {value.device}")


def row_mask(mask: Tensor | None, name: str, rows: Tensor) -> None:
    """One flag for each row of `rows` [..., width]."""
    if mask is not None:
        tensor("mask", mask)
        shape("mask", mask, rows.shape[:-1], f"{name}.shape[:-1]")
        same_device("mask", mask, name, rows)


def chart_indices(charts: Tensor, alpha: Tensor) -> None:
    tensor("charts", charts)
    if charts.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"charts must have dtype torch.int64 or torch.int32, got {charts.dtype}")
    shape("charts", charts, alpha.shape, "alpha.shape")
    same_device("charts", charts, "alpha", alpha)


def weighted_rows(alpha: Tensor, mask: Tensor | None) -> None:
    floats("alpha", alpha)
    if alpha.shape[-1] == 0:
        raise ValueError(f"alpha must have a weight for at least one chart, got shape {list(alpha.shape)}")
    row_mask(mask, "alpha", alpha)


def top_k(value: int | None, most: int, name: str = "top_k", most_name: str = "n_charts") -> None:
    if value is not None:
        positive_int(name, value)
        if value > most:
            raise ValueError(f"{name} must be at most {most_name} = {most}, got {value}")


def gate(x: Tensor, weight: Tensor, bias: Tensor | None, k: int | None) -> None:
    floats("x", x)
    floats("weight", weight)
    same_device("weight", weight, "x", x)
    if weight.ndim != 2 or weight.numel() == 0:
        raise ValueError(f"weight must have a non-empty shape [m, D], got {list(weight.shape)}")
    n_charts, dim = weight.shape
    if x.shape[-1] != dim:
        shape("x", x, (*x.shape[:-1], dim), "[..., D]")
    if bias is not None:
        floats("bias", bias)
        shape("bias", bias, (n_charts,), "[m]")
        same_device("bias", bias, "x", x)
    top_k(k, n_charts)


def features(x: Tensor, enc_weight: Tensor, enc_bias: Tensor, dec_weight: Tensor, k: int) -> None:
    floats("x", x)
    for name, weight in (("enc_weight", enc_weight), ("enc_bias", enc_bias), ("dec_weight", dec_weight)):
        floats(name, weight)
        same_device(name, weight, "x", x)
        if weight.dtype != enc_weight.dtype:
            raise TypeError(f"{name} must have enc_weight's dtype, {enc_weight.dtype}, got {weight.dtype}")
    if enc_weight.ndim != 2 or enc_weight.numel() == 0:
        raise ValueError(f"enc_weight must have a non-empty shape [F, D], got {list(enc_weight.shape)}")
    n_features, dim = enc_weight.shape
    shape("x", x, (*x.shape[:-1], dim), "[..., D]")
    shape("enc_bias", enc_bias, (n_features,), "[F]")
    shape("dec_weight", dec_weight, (n_features, dim), "[F, D]")
    positive_int("top_k", k)
    top_k(k, n_features, most_name="F")


def buffers(x: Tensor, **given: tuple[Tensor | None, tuple[int, ...]]) -> None:
    """A layer's buffers, each with the shape in which the kernels will read it."""
    device = x.device
    for name, (value, expected) in given.items():
        if value is not None and (value.shape != expected or value.device != device):
            shape(name, value, expected, "the layer's")
            same_device(name, value, "x", x)


def mix(x: Tensor, alpha: Tensor, charts: Tensor | None, weights: Sequence[Tensor], activation: str) -> None:
    """The arguments of the dense op or, with `charts`, of the routed one."""
    one_of("decoder_activation", activation, ACTIVATIONS)
    floats("x", x)
    weighted_rows(alpha, None)
    same_device("alpha", alpha, "x", x)
    dtype, device = x.dtype, x.device
    for name, weight in zip(_WEIGHT_NAMES, weights, strict=True):
        if isinstance(weight, Tensor) and weight.dtype == dtype and weight.device == device:
            continue
        floats(name, weight)
        same_device(name, weight, "x", x)
        if weight.dtype != x.dtype and autocast_dtype(weight) != autocast_dtype(x):
            raise TypeError(f"{name} must have x's dtype, {x.dtype}, got {weight.dtype}")
    enc_weight, enc_bias, dec_weight, dec_bias = weights
    if enc_weight.ndim != 3 or enc_weight.numel() == 0:
        raise ValueError(f"enc_weight must have a non-empty shape [m, d, D], got {list(enc_weight.shape)}")
    n_charts, chart_dim, dim = enc_weight.shape
    leading = x.shape[:-1]
    if x.shape[-1] != dim:
        shape("x", x, (*leading, dim), "[..., D]")
    shape("enc_bias", enc_bias, (n_charts, chart_dim), "[m, d]")
    shape("dec_weight", dec_weight, (n_charts, dim, chart_dim), "[m, D, d]")
    shape("dec_bias", dec_bias, (n_charts, dim), "[m, D]")
    if charts is None:
        shape("alpha", alpha, (*leading, n_charts), "[..., m]")
    else:
        shape("alpha", alpha, (*leading, alpha.shape[-1]), "[..., k]")
        chart_indices(charts, alpha)


def decode_mix(
    codes: Tensor,
    alpha: Tensor,
    charts: Tensor | None,
    dec_weight: Tensor,
    dec_bias: Tensor,
    x: Tensor | None,
    activation: str,
) -> None:
    """The codes and x may have any float dtype."""
    one_of("decoder_activation", activation, ACTIVATIONS)
    floats("codes", codes)
    weighted_rows(alpha, None)
    floats("dec_weight", dec_weight)
    floats("dec_bias", dec_bias)
    for name, value in (("alpha", alpha), ("dec_weight", dec_weight), ("dec_bias", dec_bias)):
        same_device(name, value, "codes", codes)
    if dec_bias.dtype != dec_weight.dtype and autocast_dtype(dec_bias) != autocast_dtype(dec_weight):
        raise TypeError(f"dec_bias must have dec_weight's dtype, {dec_weight.dtype}, got {dec_bias.dtype}")
    if dec_weight.ndim != 3 or dec_weight.numel() == 0:
        raise ValueError(f"dec_weight must have a non-empty shape [m, D, h], got {list(dec_weight.shape)}")
    n_charts, dim, code_dim = dec_weight.shape
    leading = alpha.shape[:-1]
    shape("dec_bias", dec_bias, (n_charts, dim), "[m, D]")
    if charts is None:
        shape("alpha", alpha, (*leading, n_charts), "[..., m]")
    else:
        chart_indices(charts, alpha)
    shape("codes", codes, (*alpha.shape, code_dim), "[*alpha.shape, h]")
    if x is not None:
        floats("x", x)
        same_device("x", x, "codes", codes)
        shape("x", x, (*leading, dim), "[..., D]")

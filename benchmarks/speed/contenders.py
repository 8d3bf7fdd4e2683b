"""Turns a case into calls to time: ours and each peer's, on the same random tensors."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import fastatlas
from benchmarks.speed import peers
from benchmarks.speed.cases import Case

OURS = "fastatlas"
Call = Callable[[], Sequence[Tensor]]


def _ours(
    x: Tensor, alpha: Tensor, charts: Tensor | None, weights: Sequence[Tensor], relu: bool, with_error: bool
) -> Any:
    ops, activation = fastatlas.ops, "relu" if relu else "identity"
    if charts is None:
        op: Callable[..., Any] = ops.atlas_mix_with_error if with_error else ops.atlas_mix
        result = op(x, alpha, *weights, decoder_activation=activation)
    else:
        op = ops.routed_mix_with_error if with_error else ops.routed_mix
        result = op(x, alpha, charts, *weights, decoder_activation=activation)
    return result if with_error else (result, None)


def _functions(case: Case) -> dict[str, Callable[..., Any]]:
    """Each contender's function, before any compilation."""
    eager: dict[str, Callable[..., Any]]
    if case.op == "overlap":
        eager = {
            "looped": peers.overlap_looped,
            "batched": peers.overlap_broadcast,
            "chunked": peers.overlap_chunked,
        }
        compiled = {"compiled": peers.overlap_broadcast, "compiled-rows-last": peers.overlap_rows_last}
    elif case.top_k:
        eager, compiled = {"sorted-loop": peers.sorted_loop, "grouped-matmul": peers.grouped_matmul}, {}
    else:
        eager = {"looped": peers.looped, "batched": peers.batched, "chunked": peers.chunked}
        compiled = {"compiled": peers.batched}
        if case.shape[1] <= 64:
            eager["rows-last"] = compiled["compiled-rows-last"] = peers.rows_last
        if case.activation == "identity":
            eager["two-matmuls"] = peers.two_matmuls
    ours = {OURS: fastatlas.ops.overlap if case.op == "overlap" else _ours}
    return ours | {"all": eager | compiled, "eager": eager, "none": {}}[case.peers]


def names(case: Case) -> list[str]:
    return list(_functions(case))


def _weights(case: Case, device: str) -> Tensor:
    n_rows, _, n_charts, _ = case.shape
    logits = torch.randn(n_rows, n_charts, device=device)
    if case.sharp:  # exp(-88) to exp(-103) are float32's subnormals
        logits = torch.where(logits == logits.amax(1, keepdim=True), 0, 4 * logits - 95)
    return logits.softmax(1)


def _mix(case: Case, function: Callable[..., Any], device: str) -> tuple[Call, list[Tensor]]:
    n_rows, dim, n_charts, chart_dim = case.shape

    def draw(*shape: int, fan_in: int = 1) -> Tensor:
        return (torch.randn(shape, device=device) / fan_in**0.5).to(getattr(torch, case.dtype))

    x, alpha, charts = draw(n_rows, dim), _weights(case, device), None
    if case.top_k:
        alpha, charts = alpha.topk(case.top_k)
    weights = [
        draw(n_charts, chart_dim, dim, fan_in=dim),
        draw(n_charts, chart_dim),
        draw(n_charts, dim, chart_dim, fan_in=chart_dim),
        draw(n_charts, dim),
    ]
    arguments = x, alpha, charts, weights, case.activation == "relu", case.with_error
    n_outputs = 1 + case.with_error
    return lambda: function(*arguments)[:n_outputs], [x, alpha, *weights]


def _layer(case: Case, name: str, device: str) -> tuple[Call, list[Tensor]]:
    """The real layer and loss. A peer takes the place of the fused op inside it."""
    n_rows, dim, n_charts, chart_dim = case.shape
    dtype, function = getattr(torch, case.dtype), _functions(case)[name]
    layer = fastatlas.AtlasAutoencoder(dim, n_charts, chart_dim, top_k=case.top_k, device=device, dtype=dtype)
    x = torch.randn(n_rows, dim, device=device, dtype=dtype)

    def loss() -> list[Tensor]:
        return [fastatlas.atlas_loss(x, layer(x, return_details=True)).total]

    def peer(x: Tensor, alpha: Tensor, charts: Tensor | None, weights: Any, *_: str, with_error: bool) -> Any:
        return function(x, alpha, charts, list(weights), True, with_error)

    whole = _prepared(name, loss)

    def call() -> Any:
        with mock.patch("fastatlas.layer.autoencoder.mix", peer):
            return whole()

    return loss if name == OURS else call, [x, *layer.parameters()]


def _prepared(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False) if name.startswith("compiled") else function


def build(case: Case, name: str, device: str) -> Call:
    """A call that runs the case once, waits for the device, and returns the outputs or the gradients."""
    torch.manual_seed(0)
    forward: Call
    if case.op == "layer":
        forward, inputs = _layer(case, name, device)
    elif case.op == "mix":
        forward, inputs = _mix(case, _prepared(name, _functions(case)[name]), device)
    else:
        function, inputs = _prepared(name, _functions(case)[name]), [_weights(case, device)]

        def forward() -> list[Tensor]:
            return [function(*inputs)]

    for tensor in inputs:
        tensor.requires_grad_(case.step)
    upstream = (
        [torch.randn(out.shape, dtype=out.dtype, device=device) for out in forward()] if case.step else []
    )

    def call() -> Sequence[Tensor]:
        results = torch.autograd.grad(forward(), inputs, upstream) if case.step else forward()
        if device != "cpu":
            torch.cuda.synchronize(device)
        return results

    return call

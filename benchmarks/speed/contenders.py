"""Turns a case into calls to time: ours and each peer's, on the same random tensors.

The peers of the mix and of the layer are those of `fastatlas.benchmark`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.graphs import captured
from benchmarks.speed import layers, overlap_peers
from benchmarks.speed.cases import Case
from fastatlas import ops
from fastatlas.checking import peers, selection, timing
from fastatlas.checking.contenders import LayerContenders, Run
from fastatlas.checking.peers import MixCall, Mixed, MixPeer, PlainWeights
from fastatlas.checking.selection import Peer, Problem

OURS = timing.OURS
# Timed beside a layer, to judge it by: its own op, and its gate's matmul in torch. They are no peers.
OP, GATE_MATMUL = YARDSTICKS = "its-op", "gate-matmul"
_OVERLAP_PEERS = {
    "looped": overlap_peers.looped,
    "chunked": overlap_peers.chunked,
    "batched": overlap_peers.broadcast,
    "compiled": overlap_peers.broadcast,
    "compiled-rows-last": overlap_peers.rows_last,
}


def is_compiled(name: str) -> bool:
    return name.startswith("compiled")


def _problem(case: Case, device: str) -> Problem:
    return Problem(
        *case.shape,
        hidden_dim=case.hidden_dim,
        top_k=case.top_k,
        relu=case.activation == "relu",
        step=case.step,
        dtype=getattr(torch, case.dtype),
        device=torch.device(device),
    )


def _mix_peers(case: Case, device: str) -> dict[str, Peer]:
    found = selection.peers_for(_problem(case, device))
    if case.graph:  # these two read the charts' sizes on the host
        return {
            name: p for name, p in found.items() if p.mix not in (peers.sorted_loop, peers.grouped_matmul)
        }
    return found


def names(case: Case, device: str) -> list[str]:
    if case.peers == "none":
        return [OURS]
    found = _OVERLAP_PEERS if case.op == "overlap" else _mix_peers(case, device)
    yardsticks = []
    if case.op == "layer" and case.beside_op:
        yardsticks = [OP, GATE_MATMUL] if case.top_k and case.shape[0] == 1 else [OP]
    return [OURS, *(name for name in found if case.peers == "all" or not is_compiled(name)), *yardsticks]


def _our_mix(call: MixCall) -> Mixed:
    x, alpha, charts, weights, relu, with_error = call
    activation = "relu" if relu else "identity"
    if charts is None:
        op: Callable[..., Any] = ops.atlas_mix_with_error if with_error else ops.atlas_mix
        result = op(x, alpha, *weights[:4], decoder_activation=activation)
    else:
        op = ops.routed_mix_with_error if with_error else ops.routed_mix
        result = op(x, alpha, charts, *weights[:4], decoder_activation=activation)
    return result if with_error else (result, None)


def _alpha(case: Case, device: str) -> Tensor:
    n_rows, _, n_charts, _ = case.shape
    logits = torch.randn(n_rows, n_charts, device=device)
    if case.sharp:  # exp(-88) to exp(-103) are float32's subnormals
        logits = torch.where(logits == logits.amax(1, keepdim=True), 0, 4 * logits - 95)
    return logits.softmax(1)


def _random_mix(case: Case, device: str) -> MixCall:
    n_rows, dim, n_charts, chart_dim = case.shape

    def draw(*shape: int, fan_in: int = 1) -> Tensor:
        return (torch.randn(shape, device=device) / fan_in**0.5).to(getattr(torch, case.dtype))

    x, alpha, charts = draw(n_rows, dim), _alpha(case, device), None
    if case.top_k:
        alpha, charts = alpha.topk(case.top_k)
    weights = PlainWeights(
        draw(n_charts, chart_dim, dim, fan_in=dim),
        draw(n_charts, chart_dim),
        draw(n_charts, dim, chart_dim, fan_in=chart_dim),
        draw(n_charts, dim),
    )
    return MixCall(x, alpha, charts, weights, case.activation == "relu", case.with_error)


def _with_backward(case: Case, forward: Run, inputs: Sequence[Tensor], like: Sequence[Tensor]) -> Run:
    """`forward` or, for a step, the gradients of `inputs`. Its outputs have the shapes of `like`."""
    for tensor in inputs:
        tensor.requires_grad_(case.step)
    if not case.step:
        return forward
    torch.manual_seed(1)
    upstream = [torch.randn_like(tensor) for tensor in like]
    return lambda: torch.autograd.grad(forward(), inputs, upstream)


def _mix_run(case: Case, mix: MixPeer, call: MixCall) -> Run:
    n_outputs, weights = 1 + call.with_error, call.weights.tensors()

    def forward() -> Any:
        return mix(call)[:n_outputs]

    def forward_in_float32() -> Any:
        x_hat, error = mix(call._replace(x=call.x.float()))
        return (x_hat.to(call.x.dtype), error)[:n_outputs]

    casts = weights[0].dtype != call.x.dtype
    like = [call.x, call.alpha[:, 0]][:n_outputs]
    return _with_backward(
        case, forward_in_float32 if casts else forward, [call.x, call.alpha, *weights], like
    )


def _mix(case: Case, name: str, device: str) -> Run:
    if name == OURS:
        return _mix_run(case, _our_mix, _random_mix(case, device))
    call, peer, problem = _random_mix(case, device), _mix_peers(case, device)[name], _problem(case, device)
    selection.check_worth_running(peer, problem)
    weights = PlainWeights(*(tensor.to(peer.dtype_for(problem)) for tensor in call.weights.tensors()))
    mix = selection.compiled(peer.mix) if peer.compiled else peer.mix
    return _mix_run(case, mix, call._replace(weights=weights))


def _overlap(case: Case, name: str, device: str) -> Run:
    alpha = _alpha(case, device)
    function = ops.overlap if name == OURS else _OVERLAP_PEERS[name]
    function = selection.compiled(function) if is_compiled(name) else function
    n_charts = alpha.shape[1]
    return _with_backward(case, lambda: [function(alpha)], [alpha], [alpha.new_empty(n_charts, n_charts)])


@functools.lru_cache(maxsize=1)
def layer_contenders(case: Case, device: str) -> LayerContenders:
    """One layer serves all of a case's contenders."""
    return LayerContenders(*layers.random_layer(case, device), mask=None, step=case.step)


def _layer(case: Case, name: str, device: str) -> Run:
    contenders = layer_contenders(case, device)
    layer, x = contenders.layer, contenders.x
    if name == GATE_MATMUL:
        weight = layer.gate.affine()[0].detach().to(x.dtype)
        return lambda: [x @ weight.T]
    if name == OP:
        with torch.no_grad():
            alpha, charts, _ = layer.route(x)
        weights = PlainWeights(layer.enc_weight, layer.enc_bias, layer.dec_weight, layer.dec_bias)
        return _mix_run(case, _our_mix, MixCall(x, alpha, charts, weights, True, case.step))
    return contenders.build(name)


def build(case: Case, name: str, device: str) -> Run:
    """A call that runs the case once, waits for the device, and returns the outputs or the gradients.

    Raises:
        PeerSkipped: if the peer is not worth running here.
    """
    torch.manual_seed(0)
    run = {"layer": _layer, "mix": _mix, "overlap": _overlap}[case.op](case, name, device)
    launch = captured(run, device) if case.graph else run
    where = torch.device(device)

    def call() -> Sequence[Tensor]:
        results = launch()
        timing.wait_for(where)
        return results

    return call

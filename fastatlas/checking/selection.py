"""Which peers suit a problem, and which of those are not worth a full run on this machine."""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastatlas.checking import memory, peers, timing
from fastatlas.checking.peers import MixCall, MixPeer, PlainWeights
from fastatlas_kernels.cpu import processor

_FEW_ROWS = 64  # with more, a copy of each row's weights fills the memory
_SMALL_DIM = 64  # up to this D, the rows vectorise better than the columns do
_GROUPED_ALIGNMENT = 16  # torch's grouped matmul takes only rows of a multiple of this many bytes
# The grouped matmul runs the same matmuls as a loop over the charts, without Python. With more charts than
# this, Python's share is most of the loop's time: a step with 16,384 took it 6 to 9 times as long.
_MOST_LOOPED_CHARTS = 4096
# A trial has this many rows and charts. More would take seconds where 16-bit matmuls are slow.
_TRIAL_ROWS, _TRIAL_CHARTS = 64, 8
# A trial of one matmul has at most this width. On matrix units it has more rows, or they would stand idle.
_TRIAL_ROWS_ON_UNITS, _TRIAL_WIDTH = 512, 1024
# 16 bits halve the memory traffic, which a small trial does not show. So they can gain at most 2x on its
# result, and a peer that is this many times slower in it cannot catch up.
_HOPELESS = 3.0


class Problem(NamedTuple):
    """A mix to compute."""

    n_rows: int
    dim: int
    n_charts: int
    chart_dim: int
    hidden_dim: int | None
    top_k: int | None
    relu: bool
    step: bool  # forward and backward
    dtype: torch.dtype
    device: torch.device


class Peer(NamedTuple):
    mix: MixPeer
    held: tuple[int, int]  # about how many tensors of all charts' outputs it holds: forward, and in a step
    compiled: bool = False
    in_float32: bool = False  # whether it casts 16-bit rows to float32, and has float32 weights

    def dtype_for(self, problem: Problem) -> torch.dtype:
        return torch.float32 if self.in_float32 else problem.dtype


class PeerSkipped(Exception):
    """A peer was not run. The message says why."""


def _dense_peers(problem: Problem) -> dict[str, Peer]:
    found = {} if problem.relu else {"two-matmuls": Peer(peers.two_matmuls, (0, 0))}
    found["looped"] = Peer(peers.looped, (0, 3))
    found["chunked"] = Peer(peers.chunked, (0, 3))
    found["batched"] = Peer(peers.batched, (2, 6))
    found["compiled"] = Peer(peers.batched, (2, 3), compiled=True)
    if problem.dim <= _SMALL_DIM:
        found["rows-last"] = Peer(peers.rows_last, (2, 6))
        found["compiled-rows-last"] = Peer(peers.rows_last, (2, 3), compiled=True)
    if not problem.relu:
        found["compiled-two-matmuls"] = Peer(peers.two_matmuls, (0, 0), compiled=True)
    return found


def _routed_peers(problem: Problem, dtype: torch.dtype) -> dict[str, Peer]:
    found = {}
    has_few_rows = problem.n_rows <= _FEW_ROWS
    if has_few_rows:
        found["gathered"] = Peer(peers.gathered, (0, 0))
    widths = problem.dim, problem.chart_dim, problem.hidden_dim or 0
    can_group = all(width * dtype.itemsize % _GROUPED_ALIGNMENT == 0 for width in widths)
    if can_group:
        found["grouped-matmul"] = Peer(peers.grouped_matmul, (4, 8))
    if not (can_group and problem.device.type == "cpu" and problem.n_charts > _MOST_LOOPED_CHARTS):
        found["sorted-loop"] = Peer(peers.sorted_loop, (4, 8))
    if has_few_rows or not problem.step:
        found["compiled-gathered"] = Peer(peers.gathered, (1, 1), compiled=True)
    return found


def peers_for(problem: Problem) -> dict[str, Peer]:
    """The peers that can compute `problem`, by name.

    Without a GPU's tensor cores, casting to float32 may beat 16 bits. So both forms are offered there.
    """

    def in_dtype(dtype: torch.dtype) -> dict[str, Peer]:
        return _dense_peers(problem) if problem.top_k is None else _routed_peers(problem, dtype)

    found = {}
    if problem.dtype.itemsize == 2 and problem.device.type != "cuda":
        for name, peer in in_dtype(torch.float32).items():
            found[f"{name}-float32"] = peer._replace(in_float32=True)
    return found | in_dtype(problem.dtype)


def _random(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, device="cpu").to(dtype).to(device)


def _trial_seconds(mix: MixPeer, problem: Problem, dtype: torch.dtype) -> float:
    """The time of `mix` on a few rows and charts of the problem's widths."""
    n_charts, dim, chart_dim = min(problem.n_charts, _TRIAL_CHARTS), problem.dim, problem.chart_dim
    # A routed chart gets no more rows in the trial than it does in the problem.
    rows_per_chart = problem.n_rows * (problem.top_k or problem.n_charts) // problem.n_charts
    n_rows = max(1, min(rows_per_chart, _TRIAL_ROWS))
    shapes = [(n_charts, chart_dim, dim), (n_charts, chart_dim), (n_charts, dim, chart_dim), (n_charts, dim)]
    weights = [_random(shape, dtype, problem.device).requires_grad_(problem.step) for shape in shapes]
    x = _random((n_rows, dim), dtype, problem.device).requires_grad_(problem.step)
    alpha = _random((n_rows, n_charts), torch.float32, problem.device)
    charts = None if problem.top_k is None else alpha.argsort(1)

    def run() -> None:
        x_hat, _ = mix(MixCall(x, alpha, charts, PlainWeights(*weights), problem.relu, False))
        if problem.step:
            torch.autograd.grad(x_hat, [x, *weights], x.detach())

    return timing.trial_seconds(run, problem.device)


@functools.cache
def _slowdown_in_16_bits(mix: MixPeer, problem: Problem) -> float:
    return _trial_seconds(mix, problem, problem.dtype) / _trial_seconds(mix, problem, torch.float32)


def _has_matrix_units(problem: Problem) -> bool:
    """Whether the device has units made for matmuls in the problem's 16-bit dtype."""
    if problem.device.type == "cpu":
        return problem.dtype == torch.bfloat16 and processor.has_bfloat16_units()
    return problem.device.type == "cuda"


def check_worth_running(peer: Peer, problem: Problem) -> None:
    """Raise `PeerSkipped` if the peer would exhaust a CPU's memory, or a trial shows it to be hopeless."""
    dtype = peer.dtype_for(problem)
    outputs = problem.n_rows * (problem.top_k or problem.n_charts) * problem.dim
    needed = peer.held[problem.step] * outputs * dtype.itemsize
    # A GPU raises when it runs out of memory. Linux kills the process.
    if problem.device.type == "cpu" and needed > memory.available_bytes():
        raise PeerSkipped(f"out of memory: it needs about {needed / 1e9:,.1f} GB")

    # A compiled peer calls the same matmuls as its eager form does, except for this one, which has none.
    has_matmuls = not (peer.compiled and peer.mix is peers.gathered)
    # On matrix units, a short trial would show only the cost of starting a matmul.
    if dtype.itemsize == 2 and has_matmuls and not _has_matrix_units(problem):
        slowdown = _slowdown_in_16_bits(peer.mix, problem)
        if slowdown > _HOPELESS:
            raise PeerSkipped(f"{slowdown:.0f} times as slow as in float32, in a short trial")


@functools.cache
def quicker_matmul_dtype(problem: Problem, width: int) -> torch.dtype:
    """The problem's dtype or float32: whichever is quicker for its rows times a weight [width, D]."""
    if problem.dtype.itemsize != 2 or problem.device.type == "cuda":
        return problem.dtype

    n_rows = min(problem.n_rows, _TRIAL_ROWS_ON_UNITS if _has_matrix_units(problem) else _TRIAL_ROWS)
    if n_rows > 1:  # one row's time is that of reading the weight, which a narrower one would keep in cache
        width = min(width, _TRIAL_WIDTH)

    def seconds(dtype: torch.dtype) -> float:
        x = _random((n_rows, problem.dim), dtype, problem.device)
        weight = _random((width, problem.dim), dtype, problem.device)
        return timing.trial_seconds(lambda: x @ weight.T, problem.device)

    return min((problem.dtype, torch.float32), key=seconds)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile`, on a copy of the function's code.

    Torch counts the recompilations of each piece of code, and refuses past a few. Resetting that count would
    also discard what the user has compiled.
    """
    fresh = types.FunctionType(
        function.__code__.replace(), function.__globals__, closure=function.__closure__
    )
    return torch.compile(fresh, fullgraph=True, dynamic=False)

"""The routed gate, which never holds [N, m].

`select` keeps each row's best logits in registers as the charts go by. When the row tiles are too few to fill
the GPU, programs share out the charts. `rank` orders the survivors and takes their softmax or, with `P.relu`,
rectifies them into the values of features.

A key is a logit's bits, arranged to sort as it does, above the chart's index inverted. So the larger key is
the larger logit or, in a tie, the earlier chart. NaN ranks as infinity.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastatlas_kernels.interface import Gate
from fastatlas_kernels.triton.blocks import activate, counted_rows, row_span, span
from fastatlas_kernels.triton.config import Problem, Tile, cdiv, power_of_two, tile_for
from fastatlas_kernels.triton.gate_blocks import copy_rows, find_logits, softmax_in_place

_MOST_KEPT = 64  # keys that a row holds in registers. A larger k takes several rounds over the charts
_LOWEST = tl.constexpr(-(2**63) + 1)  # below every key
_HIGHEST = tl.constexpr(2**63 - 1)
_INDEX = tl.constexpr(2**31 - 1)


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer of the same order."""
    return bits ^ ((bits >> 31) & _INDEX)


@triton.jit
def _keys(logits: tl.tensor, charts: tl.tensor) -> tl.tensor:
    ranked = tl.where(logits == 0, 0.0, tl.where(logits == logits, logits, float("inf")))  # and no -0
    return (_flip(ranked.to(tl.int32, bitcast=True)).to(tl.int64) << 32) | (charts ^ _INDEX)[None, :].to(
        tl.int64
    )


@triton.jit
def _logit_of(key: tl.tensor) -> tl.tensor:
    return _flip((key >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _keep_best(kept: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Swap each row's best new key for its worst kept one, until no row gains."""
    best, worst = tl.max(keys, 1), tl.min(kept, 1)
    while tl.max((best > worst).to(tl.int32), 0) > 0:
        kept = tl.where(kept == worst[:, None], tl.maximum(best, worst)[:, None], kept)
        keys = tl.where(keys == best[:, None], _LOWEST, keys)
        best, worst = tl.max(keys, 1), tl.min(kept, 1)
    return kept


@triton.jit(do_not_specialize=["n_rows", "n_blocks"])
def select_kernel(
    x: tl.tensor,  # [N, D]
    gate: tl.tuple,
    survivors: tl.tensor,  # out: [N, parts, ROUNDS, KEPT] keys
    kept_x: tl.tensor,  # out: [N, D], or None
    n_rows: tl.tensor,
    n_blocks: tl.tensor,  # of charts, in a part
    P: tl.constexpr,
    T: tl.constexpr,
    ROUNDS: tl.constexpr,
    KEPT: tl.constexpr,
) -> None:
    rows, live = row_span(tl.program_id(0), n_rows, T.rows)
    counted = counted_rows(gate.mask, rows, live)
    if tl.program_id(1) == 0:
        copy_rows(x, kept_x, rows, live, P, T)
    begin = tl.program_id(1) * n_blocks * T.units
    slots = tl.arange(0, KEPT)[None, :]
    ceiling = tl.full((T.rows,), _HIGHEST, tl.int64)
    for turn in range(ROUNDS):
        kept = tl.full((T.rows, KEPT), _LOWEST, tl.int64) + slots  # distinct, so that one goes at a time
        for first in range(begin, tl.minimum(begin + n_blocks * T.units, P.n_charts), T.units):
            charts, exists = span(first, T.units, P.n_charts)
            keys = _keys(find_logits(x, gate, rows, counted, charts, exists, P, T), charts)
            kept = _keep_best(kept, tl.where(exists[None, :] & (keys < ceiling[:, None]), keys, _LOWEST))
        place = (rows * tl.num_programs(1) + tl.program_id(1)) * ROUNDS + turn
        tl.store(survivors + place[:, None] * KEPT + slots, kept, live[:, None])
        ceiling = tl.min(kept, 1)


@triton.jit(do_not_specialize=["n_rows", "n_keys"])
def rank_kernel(
    survivors: tl.tensor,  # [N, n_keys]
    mask: tl.tensor,  # [N], or None
    alpha: tl.tensor,  # out: [N, k]
    charts: tl.tensor,  # out: [N, k]
    entropy: tl.tensor,  # out: [N], or None
    n_rows: tl.tensor,
    n_keys: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
    KEPT: tl.constexpr,
) -> None:
    rows, live = row_span(tl.program_id(0), n_rows, T.rows)
    counted = counted_rows(mask, rows, live)
    ceiling = tl.full((T.rows,), _HIGHEST, tl.int64)
    most = tl.full((T.rows,), 0, tl.float32)
    for slot in range(P.width):
        best = tl.full((T.rows, T.depth), _LOWEST, tl.int64)
        for first in range(0, n_keys, T.depth):
            places = first + tl.arange(0, T.depth)[None, :]
            keys = tl.load(
                survivors + rows[:, None] * n_keys + places, live[:, None] & (places < n_keys), _LOWEST
            )
            best = tl.maximum(best, tl.where(keys < ceiling[:, None], keys, _LOWEST))
        ceiling = tl.max(best, 1)
        most = tl.where(slot == 0, _logit_of(ceiling), most)
        tl.store(alpha + rows * P.width + slot, activate(_logit_of(ceiling), P), live)
        tl.store(charts + rows * P.width + slot, tl.where(counted, (ceiling & _INDEX) ^ _INDEX, slot), live)
    if not P.relu:
        softmax_in_place(alpha, entropy, rows, live, counted, most, P, KEPT)


def routed_gate(
    x: Tensor,
    gate: Gate,
    alpha: Tensor,
    charts: Tensor,
    entropy: Tensor | None,
    kept_x: Tensor | None,
    problem: Problem,
    tile: Tile,
) -> None:
    n_rows = x.shape[0]
    kept = min(max(power_of_two(problem.width), 2), _MOST_KEPT)
    rounds, row_tiles = cdiv(problem.width, kept), cdiv(n_rows, tile.rows)
    # A part has at least eight charts for each survivor.
    parts = max(1, min(tile.programs // row_tiles, problem.n_charts // (8 * problem.width)))
    n_blocks = cdiv(problem.n_charts, parts * tile.units)
    parts = cdiv(problem.n_charts, n_blocks * tile.units)
    survivors = x.new_empty((n_rows, parts * rounds * kept), dtype=torch.int64)
    select_kernel[row_tiles, parts](
        x, gate, survivors, kept_x, n_rows, n_blocks, problem, tile, rounds, kept, **tile.options
    )
    tile = tile_for("gate_rank", problem._replace(dim=problem.n_charts))
    rank_kernel[(cdiv(n_rows, tile.rows),)](
        survivors,
        gate.mask,
        alpha,
        charts,
        entropy,
        n_rows,
        survivors.shape[1],
        problem,
        tile,
        kept,
        **tile.options,
    )

"""The routed gate, whose memory does not grow as N m.

`select` keeps each row's best logits in registers as the charts go by. When there are too few row tiles to
fill the GPU, the charts are split among programs too. `rank` then sorts these candidates and takes their
softmax. With `P.relu` it takes their ReLU instead, which gives the values of features.

A *key* is an int64. Its upper half is a logit's bits, arranged to sort as the logit does. Its lower half is
the chart's index, inverted. So the larger key is the larger logit or, in a tie, the earlier chart.
NaN ranks as infinity.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastatlas_kernels.interface import Gate
from fastatlas_kernels.triton.blocks import activate, counted_rows, row_span, span
from fastatlas_kernels.triton.config import Problem, cdiv, power_of_two, tile_for
from fastatlas_kernels.triton.gate_blocks import softmax_in_place
from fastatlas_kernels.triton.gate_logits import find_logits, prepare_logits

_MOST_KEPT = 64  # keys that a row holds in registers. A larger k takes several rounds over the charts
_MANY_KEYS = 256  # with more candidates than this in a row, `rank` gives each row a whole program
_LOWEST = tl.constexpr(-(2**63) + 1)  # below every key
_HIGHEST = tl.constexpr(2**63 - 1)
_INDEX = tl.constexpr(2**31 - 1)


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Converts between a float's bits and an integer of the same order."""
    return bits ^ ((bits >> 31) & _INDEX)


@triton.jit
def _keys(logits: tl.tensor, charts: tl.tensor) -> tl.tensor:
    ranked = tl.where(logits == 0, 0.0, tl.where(logits == logits, logits, float("inf")))  # -0 becomes 0
    upper = _flip(ranked.to(tl.int32, bitcast=True)).to(tl.int64) << 32
    return upper | (charts ^ _INDEX)[None, :].to(tl.int64)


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


@triton.jit(do_not_specialize=["n_rows", "n_sections", "n_blocks"])
def select_kernel(
    x: tl.tensor,  # [N, D]
    gate: tl.tuple,
    partial: tl.tensor,  # [N, n_sections, m], or None
    candidates: tl.tensor,  # out: [N, parts, ROUNDS, KEPT] keys
    n_rows: tl.tensor,
    n_sections: tl.tensor,
    n_blocks: tl.tensor,  # of charts, in a part
    P: tl.constexpr,
    T: tl.constexpr,
    ROUNDS: tl.constexpr,
    KEPT: tl.constexpr,
) -> None:
    rows, row_valid = row_span(tl.program_id(0), n_rows, T.rows)
    counted = counted_rows(gate.mask, rows, row_valid)
    begin = tl.program_id(1) * n_blocks * T.units
    slots = tl.arange(0, KEPT)[None, :]
    ceiling = tl.full((T.rows,), _HIGHEST, tl.int64)
    for turn in range(ROUNDS):
        kept = tl.full((T.rows, KEPT), _LOWEST, tl.int64) + slots  # distinct, so each swap replaces one
        for first in range(begin, tl.minimum(begin + n_blocks * T.units, P.n_charts), T.units):
            charts, chart_valid = span(first, T.units, P.n_charts)
            logits = find_logits(x, gate, partial, n_sections, rows, counted, charts, chart_valid, P, T)
            keys = _keys(logits, charts)
            kept = _keep_best(kept, tl.where(chart_valid[None, :] & (keys < ceiling[:, None]), keys, _LOWEST))
        place = (rows * tl.num_programs(1) + tl.program_id(1)) * ROUNDS + turn
        tl.store(candidates + place[:, None] * KEPT + slots, kept, row_valid[:, None])
        ceiling = tl.min(kept, 1)


@triton.jit(do_not_specialize=["n_rows", "n_keys"])
def rank_kernel(
    candidates: tl.tensor,  # [N, n_keys]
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
    rows, row_valid = row_span(tl.program_id(0), n_rows, T.rows)
    counted = counted_rows(mask, rows, row_valid)
    ceiling = tl.full((T.rows,), _HIGHEST, tl.int64)
    largest = tl.full((T.rows,), 0, tl.float32)
    for slot in range(P.width):
        best = tl.full((T.rows, T.depth), _LOWEST, tl.int64)
        for first in range(0, n_keys, T.depth):
            places = first + tl.arange(0, T.depth)[None, :]
            keys = tl.load(
                candidates + rows[:, None] * n_keys + places, row_valid[:, None] & (places < n_keys), _LOWEST
            )
            best = tl.maximum(best, tl.where(keys < ceiling[:, None], keys, _LOWEST))
        ceiling = tl.max(best, 1)
        largest = tl.where(slot == 0, _logit_of(ceiling), largest)
        tl.store(alpha + rows * P.width + slot, activate(_logit_of(ceiling), P), row_valid)
        tl.store(
            charts + rows * P.width + slot, tl.where(counted, (ceiling & _INDEX) ^ _INDEX, slot), row_valid
        )
    if not P.relu:
        softmax_in_place(alpha, entropy, rows, row_valid, counted, largest, P, KEPT)


def _keys_in_registers(problem: Problem) -> int:
    return min(max(power_of_two(problem.width), 2), _MOST_KEPT)


def select(x: Tensor, gate: Gate, problem: Problem) -> Tensor:
    """The candidates [N, some number] of each row: keys that include those of its k largest logits."""
    n_rows, kept = len(x), _keys_in_registers(problem)
    tile, partial, n_sections = prepare_logits(x, gate, problem)
    rounds, row_tiles = cdiv(problem.width, kept), cdiv(n_rows, tile.rows)
    # The charts are split into parts until the grid is full, but a part has at least 8 k charts.
    parts = max(1, min(tile.programs // row_tiles, problem.n_charts // (8 * problem.width)))
    n_blocks = cdiv(problem.n_charts, parts * tile.units)
    parts = cdiv(problem.n_charts, n_blocks * tile.units)
    candidates = x.new_empty((n_rows, parts * rounds * kept), dtype=torch.int64)
    select_kernel[row_tiles, parts](
        x,
        gate,
        partial,
        candidates,
        n_rows,
        n_sections,
        n_blocks,
        problem,
        tile,
        rounds,
        kept,
        **tile.options,
    )
    return candidates


def rank(
    candidates: Tensor,
    mask: Tensor | None,
    alpha: Tensor,
    charts: Tensor,
    entropy: Tensor | None,
    problem: Problem,
) -> None:
    """Write each row's k best candidates to `charts`, and their weights to `alpha`."""
    n_rows, n_keys = candidates.shape
    kernel = "long_gate_rank" if n_keys > _MANY_KEYS else "gate_rank"
    tile = tile_for(kernel, problem._replace(dim=problem.n_charts))
    rank_kernel[(cdiv(n_rows, tile.rows),)](
        candidates,
        mask,
        alpha,
        charts,
        entropy,
        n_rows,
        n_keys,
        problem,
        tile,
        _keys_in_registers(problem),
        **tile.options,
    )

"""The dense gate. A program owns a tile of rows, and keeps their logits in alpha."""

import triton
import triton.language as tl
from torch import Tensor

from fastatlas_kernels.interface import Gate
from fastatlas_kernels.triton.blocks import counted_rows, row_span, span, store_tile
from fastatlas_kernels.triton.config import Problem, cdiv
from fastatlas_kernels.triton.gate_blocks import softmax_in_place
from fastatlas_kernels.triton.gate_logits import find_logits, prepare_logits


@triton.jit(do_not_specialize=["n_rows", "n_sections"])
def gate_kernel(
    x: tl.tensor,  # [N, D]
    gate: tl.tuple,
    partial: tl.tensor,  # [N, n_sections, m], or None
    alpha: tl.tensor,  # out: [N, m]
    entropy: tl.tensor,  # out: [N], or None
    n_rows: tl.tensor,
    n_sections: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    rows, row_valid = row_span(tl.program_id(0), n_rows, T.rows)
    counted = counted_rows(gate.mask, rows, row_valid)
    largest = tl.full((T.rows,), -float("inf"), tl.float32)
    for first in range(0, P.n_charts, T.units):
        charts, chart_valid = span(first, T.units, P.n_charts)
        logits = find_logits(x, gate, partial, n_sections, rows, counted, charts, chart_valid, P, T)
        largest = tl.maximum(largest, tl.max(tl.where(chart_valid[None, :], logits, -float("inf")), 1))
        store_tile(alpha, P.n_charts, rows, row_valid, charts, chart_valid, logits)
    softmax_in_place(alpha, entropy, rows, row_valid, counted, largest, P, T.units)


def dense_gate(x: Tensor, gate: Gate, alpha: Tensor, entropy: Tensor | None, problem: Problem) -> None:
    n_rows = len(x)
    tile, partial, n_sections = prepare_logits(x, gate, problem)
    gate_kernel[(cdiv(n_rows, tile.rows),)](
        x, gate, partial, alpha, entropy, n_rows, n_sections, problem, tile, **tile.options
    )

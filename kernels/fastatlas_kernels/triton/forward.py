"""The dense forward in one launch. A program owns a tile of rows.

    x -> all m encoders -> codes, in global memory -> barrier -> for each column tile, all m decoders -> x_hat

A tile's codes do not fit on chip, and backward needs them anyway.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastatlas_kernels.interface import MixCall, MixOutputs
from fastatlas_kernels.triton.blocks import OutputFrame, row_span
from fastatlas_kernels.triton.config import Problem, Tile, cdiv
from fastatlas_kernels.triton.decode import mix_columns
from fastatlas_kernels.triton.encode import encode_units


@triton.jit(do_not_specialize=["n_rows"])
def forward_kernel(
    x: tl.tensor,  # [N, D]
    alpha: tl.tensor,  # [N, m]
    enc_weight: tl.tensor,  # [m, d, D]
    enc_bias: tl.tensor,  # [m, d]
    dec_weight: tl.tensor,  # [m, D, d]
    dec_bias: tl.tensor,  # [m, D]
    codes: tl.tensor,  # out: [N, m, d]
    x_hat: tl.tensor,  # out: [N, D]
    frame: tl.tuple,  # an `OutputFrame`
    residual: tl.tensor,  # out: [N, D], or None
    error: tl.tensor,  # out: [N]
    n_rows: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    rows, row_valid = row_span(tl.program_id(0), n_rows, T.rows)
    for unit in range(0, P.n_charts * P.chart_dim, T.units):
        encode_units(x, enc_weight, enc_bias, codes, rows, row_valid, unit, P, T)
    # A thread reads codes that other threads of this program wrote.
    tl.debug_barrier()
    total = tl.full((T.rows,), 0, tl.float32)
    for col in range(0, P.dim, T.cols):
        total += mix_columns(
            x, alpha, codes, dec_weight, dec_bias, x_hat, frame, residual, rows, row_valid, col, P, T
        )
    if P.with_error:
        tl.store(error + rows, total, row_valid)


def forward(
    call: MixCall, codes: Tensor, outputs: MixOutputs, frame: OutputFrame, problem: Problem, tile: Tile
) -> None:
    n_rows = len(call.alpha)
    forward_kernel[(cdiv(n_rows, tile.rows),)](
        call.x,
        call.alpha,
        call.enc_weight,
        call.enc_bias,
        call.dec_weight,
        call.dec_bias,
        codes,
        outputs.x_hat,
        frame,
        outputs.residual if call.save and call.with_error else None,
        outputs.error,
        n_rows,
        problem,
        tile,
        **tile.options,
    )

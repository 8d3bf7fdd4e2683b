"""Products as accurate as float32's, on the bfloat16 tensor cores.

A bfloat16 has float32's range, and 8 of its 24 significant bits. So a float32 is exactly the sum of three
bfloat16 *pieces*, and a float16 is the sum of two. The tensor cores multiply pieces without rounding.
float16 pieces would not do: they overflow at 65,504, and lose their digits below 0.00006.

A product is kept as two sums. `leading` is the product of the two first pieces. `rest` adds up the other
products, which are over a hundred times smaller.
"""

import triton
import triton.language as tl

from fastatlas_kernels.triton.config import INTERPRETED

# Triton's interpreter multiplies bfloat16 wrongly. float32 holds the same pieces, with the same products.
_PIECE = tl.constexpr(tl.float32 if INTERPRETED else tl.bfloat16)
_BFLOAT16_BITS = tl.constexpr(-(2**16))  # as a mask: the upper half of a float32


@triton.jit
def _pieces(values: tl.tensor) -> tl.tuple:
    """bfloat16 tensors that add up to `values`, the largest first."""
    COUNT: tl.constexpr = 3 if values.dtype == tl.float32 else 2 if values.dtype == tl.float16 else 1
    pieces: tl.tuple = ()
    for _ in tl.static_range(COUNT - 1):
        values = values.to(tl.float32)
        # Cut off, and not rounded, since rounding up could overflow.
        piece = (values.to(tl.int32, bitcast=True) & _BFLOAT16_BITS).to(tl.float32, bitcast=True)
        pieces += (piece.to(_PIECE),)
        values -= piece
    return pieces + (values.to(_PIECE),)  # noqa: RUF005


@triton.jit
def start_product(ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tuple:
    """The two sums of a [ROWS, COLS] product."""
    return tl.full((ROWS, COLS), 0, tl.float32), tl.full((ROWS, COLS), 0, tl.float32)


@triton.jit
def add_product(sums: tl.tuple, a: tl.tensor, b: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """The sums with a @ b added, for a float32 `a`. Without `P.half`, this is a float32 dot."""
    leading, rest = sums
    if P.half:
        left, right = _pieces(a), _pieces(b)
        for i in tl.static_range(len(left)):
            for j in tl.static_range(len(right)):
                if i + j > 0 and i + j < 3:  # later ones are below float32's rounding
                    rest = tl.dot(left[i], right[j], rest)
        # The tensor cores' own sums round towards zero, which adds up over a long row. So this sum is made
        # outside them. It is written as an fma because Triton would move a plain `+` into the dot.
        leading = tl.fma(tl.dot(left[0], right[0]), 1.0, leading)
    else:
        leading = tl.dot(a, b.to(tl.float32), leading, input_precision=P.precision)
    return leading, rest


@triton.jit
def finish_product(sums: tl.tuple) -> tl.tensor:
    """An infinite operand's later pieces are NaN, so the leading sum alone decides such a product."""
    leading, rest = sums
    return tl.where(tl.abs(leading) < float("inf"), leading + rest, leading)

"""Whether a 16-bit dtype is fine enough for an atlas.

The frame scales all the data to a radius of 1, and a 16-bit weight is rounded to a fixed share of that. If
the data lies in pieces that are far apart, the rounding can be larger than a whole piece. Such a dtype
is said to *blur* the piece, and the layer then keeps its weights in float32.
"""

import torch
from torch import Tensor

from fastatlas._torch import exact_linear

NARROW_DTYPES = (torch.bfloat16, torch.float16)

# A piece is blurred if it is less than this many rounding errors across. At 16, rounding adds about 2% of the
# piece's variance to the error. More would keep float32 where 16 bits do little harm.
_LEAST_WIDTH = 16
_ISOLATION = 3  # a piece has no other chart within this many times that width
_LEAST_CHARTS = 4  # fewer are a cluster or an outlier, with no shape to lose
_CHARTS_CHECKED = 512  # evenly spaced among all; a piece that has none of them goes unnoticed
_CODE_MARGIN = 4  # a chart's code origin is this many standard deviations of its rows
_FLOAT32_NOISE = 1e-6
# Past this rounding error, rows go to charts that are not theirs. Less would keep more gates in float32.
_MOST_LOGIT_ERROR = 2


def blurring_dtypes(row_origin: Tensor, code_origin: Tensor, data_origin: Tensor) -> tuple[torch.dtype, ...]:
    """The 16-bit dtypes in which the layer's weights would blur a piece of its data. Waits for the device.

    Args:
        row_origin: [m, D], where the charts lie in the frame.
        code_origin: [m, d], which gives each chart's extent.
        data_origin: [D], where the row of zeros lies in the frame.
    """
    step = -(-len(row_origin) // _CHARTS_CHECKED)
    places = row_origin[::step]
    extents = code_origin[::step].norm(dim=1) / _CODE_MARGIN

    def blurs(dtype: torch.dtype) -> bool:
        error = _rounding_error(places, dtype)
        width = _LEAST_WIDTH * error
        is_small = (extents > _FLOAT32_NOISE) & (extents < width / 2)
        if not is_small.any():
            return False
        distances = _distances(places, row_origin) / width[:, None]  # [checked, m], in widths
        is_isolated = ((distances < 1) | (distances > _ISOLATION)).all(1)
        is_blurred = is_small & is_isolated & ((distances < 1).sum(1) >= _LEAST_CHARTS)
        # Rows that are themselves rounded as much lose nothing more, unless that is most of the data.
        rows_are_finer = _rounding_error(places - data_origin, dtype) < error / 4
        return bool((is_blurred & rows_are_finer).any() or is_blurred.sum() > len(places) / 2)

    return tuple(dtype for dtype in NARROW_DTYPES if blurs(dtype))


def dtypes_blurring_logits(bias: Tensor) -> tuple[torch.dtype, ...]:
    """The 16-bit dtypes that would mix up the charts of a linear gate with this `bias` [m].

    Between far pieces, such a gate's logits are small differences of large terms. Waits for the device.
    """
    largest = float(bias.detach().abs().max())
    return tuple(dtype for dtype in NARROW_DTYPES if largest * torch.finfo(dtype).eps / 4 > _MOST_LOGIT_ERROR)


def refuse_blurring(dtype: torch.dtype) -> None:
    raise TypeError(
        f"the layer's weights must be at least float32, got {dtype}: its data lies in pieces so far apart "
        "that this dtype's rounding blurs them. Initialise or load the layer in float32. Then .to(dtype) and "
        "autocast are safe, but FSDP's param_dtype must leave this layer out."
    )


def _rounding_error(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """The typical length [n] of the error from rounding `rows` [n, D] to `dtype`."""
    return rows.square().sum(1).sqrt() * torch.finfo(dtype).eps / 5


def _distances(some: Tensor, every: Tensor) -> Tensor:
    """[n, m]. Near pairs come out of large squares, which float32 holds well enough once they are centred."""
    mean = every.mean(0)
    some, every = some - mean, every - mean
    squares = exact_linear(-2 * some, every, every.square().sum(1)) + some.square().sum(1, keepdim=True)
    return squares.clamp_(min=0).sqrt_()

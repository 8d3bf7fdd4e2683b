"""Device functions that the dense and the routed kernels share.

A *pair* is one row in one chart. It is numbered by its index in alpha: `row * P.width + column`.
A *code* is an encoder's output. A *slice* is a range of rows over which one program takes a partial sum.

Rows and pairs are int64 vectors. A mask named `*_valid` marks the indices that lie within bounds, and the
others are read as zero. `counted` marks the valid rows that the user's own mask lets count.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def relu(value: tl.tensor) -> tl.tensor:
    return tl.maximum(value, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def relu_backward(grad: tl.tensor, value: tl.tensor) -> tl.tensor:
    """A NaN value lets the gradient through, as in PyTorch."""
    return tl.where(value <= 0, 0.0, grad)


@triton.jit
def activate(z: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return relu(z) if P.relu else z


@triton.jit
def activate_backward(grad: tl.tensor, z: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return relu_backward(grad, z) if P.relu else grad


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, P: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    """a @ b, plus `total` unless that is None."""
    SPLIT: tl.constexpr = T.split and P.precision == "ieee" and not P.half
    return tl.dot(a, b, total, input_precision="tf32x3" if SPLIT else P.precision)


@triton.jit
def _strips(values: tl.tensor) -> tl.tuple:
    """[rows, cols] as a tuple of [rows, 8]. In a dot's result a thread has the same places in each."""
    if values.shape[1] == 8:
        return (values,)
    else:
        halves = tl.split(
            tl.permute(tl.reshape(values, (values.shape[0], 2, values.shape[1] // 2)), (0, 2, 1))
        )
        return _strips(halves[0]) + _strips(halves[1])


@triton.jit
def add_products(
    parts: tl.tensor, a: tl.tensor, b: tl.tensor, only_positive: tl.constexpr = False
) -> tl.tensor:
    """Add a * b [rows, cols] into `parts` [rows, 8], which holds each row's sum in 8 parts.

    That takes one multiply-add for each element, and no exchange between threads.
    """
    left, right = _strips(a), _strips(b)
    for i in tl.static_range(len(left)):
        added = parts + left[i] * right[i]
        parts = tl.where(left[i] <= 0, parts, added) if only_positive else added
    return parts


@triton.jit
def span(first: tl.tensor, SIZE: tl.constexpr, LIMIT: tl.constexpr) -> tl.tuple:
    """SIZE indices and which lie below LIMIT. The mask compiles to nothing when SIZE divides LIMIT."""
    indices = first + tl.arange(0, SIZE)
    return indices, (tl.full((SIZE,), 1, tl.int1) if LIMIT % SIZE == 0 else indices < LIMIT)


@triton.jit
def span_below(first: tl.tensor, SIZE: tl.constexpr, limit: tl.tensor) -> tl.tuple:
    """`span`, for a limit that is known only at run time."""
    indices = first + tl.arange(0, SIZE)
    return indices, indices < limit


@triton.jit
def row_span(tile: tl.tensor, n_rows: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    rows = tile.to(tl.int64) * SIZE + tl.arange(0, SIZE)
    return rows, rows < n_rows


@triton.jit
def only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`condition & mask` for a scalar condition, which the interpreter would broadcast as an integer."""
    return tl.where(condition, mask, False)


@triton.jit
def load_tile(
    matrix: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    row_valid: tl.tensor,
    cols: tl.tensor,
    col_valid: tl.tensor,
) -> tl.tensor:
    mask = row_valid[:, None] & col_valid[None, :]
    return tl.load(matrix + rows[:, None] * stride + cols[None, :], mask, 0.0)


@triton.jit
def store_tile(
    matrix: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    row_valid: tl.tensor,
    cols: tl.tensor,
    col_valid: tl.tensor,
    value: tl.tensor,
) -> None:
    tl.store(matrix + rows[:, None] * stride + cols[None, :], value, row_valid[:, None] & col_valid[None, :])


@triton.jit
def counted_rows(mask: tl.tensor, rows: tl.tensor, row_valid: tl.tensor) -> tl.tensor:
    """The valid rows that `mask`, which may be None, lets count."""
    return row_valid if mask is None else row_valid & (tl.load(mask + rows, row_valid, 0) != 0)


@triton.jit
def to_frame(
    tile: tl.tensor,
    origin: tl.tensor,  # [D], or None with the scale
    scale: tl.tensor,
    cols: tl.tensor,
    col_valid: tl.tensor,
) -> tl.tensor:
    """(tile - origin) / scale in float32."""
    tile = tile.to(tl.float32)
    if origin is not None:
        tile = (tile - tl.load(origin + cols, col_valid, 0.0)[None, :]) * (1 / tl.load(scale))
    return tile


@triton.jit
def load_framed(
    x: tl.tensor,
    origin: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    counted: tl.tensor,
    cols: tl.tensor,
    col_valid: tl.tensor,
    P: tl.constexpr,
) -> tl.tensor:
    """A tile of x after `to_frame`, with zeros for the rows that don't count."""
    tile = to_frame(load_tile(x, P.dim, rows, counted, cols, col_valid), origin, scale, cols, col_valid)
    return tile if origin is None else tl.where(counted[:, None], tile, 0.0)


@triton.jit
def load_codes(codes: tl.tensor, rows: tl.tensor, row_valid: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Rows of a [..., d] array, padded with zeros to a width that a dot takes."""
    axes, axis_valid = span(0, P.padded_chart_dim, P.chart_dim)
    return load_tile(codes, P.chart_dim, rows, row_valid, axes, axis_valid)


@triton.jit
def store_codes(
    codes: tl.tensor, rows: tl.tensor, row_valid: tl.tensor, value: tl.tensor, P: tl.constexpr
) -> None:
    axes, axis_valid = span(0, P.padded_chart_dim, P.chart_dim)
    store_tile(codes, P.chart_dim, rows, row_valid, axes, axis_valid, value)


@triton.jit
def load_decoder(
    dec_weight: tl.tensor, chart: tl.tensor, cols: tl.tensor, col_valid: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    """[cols, padded d] of one chart's decoder."""
    return load_codes(dec_weight + tl.cast(chart, tl.int64) * (P.dim * P.chart_dim), cols, col_valid, P)


@triton.jit
def load_padded_bias(bias: tl.tensor, cols: tl.tensor, col_valid: tl.tensor) -> tl.tensor:
    """[16, cols] for a dot: the bias, above rows of zeros."""
    axes = tl.arange(0, 16)
    return load_tile(bias, 0, axes, axes == 0, cols, col_valid)


@triton.jit
def preactivation(
    code: tl.tensor,  # [rows, padded d]
    decoder: tl.tensor,  # [cols, padded d]
    bias: tl.tensor,  # the chart's [D]
    cols: tl.tensor,
    col_valid: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """z = Wd xi + bd, [rows, cols] in float32."""
    z = dot(code, tl.trans(decoder), None, P, T)
    if T.bias_by_dot:
        # At small d the tensor cores wait for the elementwise work, so they add the bias: ones @ [bd; 0].
        padded = load_padded_bias(bias, cols, col_valid).to(code.dtype)
        z = dot(tl.full((T.rows, 16), 1.0, code.dtype), padded, z, P, T)
    else:
        z += tl.load(bias + cols, col_valid, 0.0).to(tl.float32)[None, :]
    return z


@triton.jit
def output_grad(y: tl.tensor, g: tl.tensor, x: tl.tensor, g_error: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The gradient of a chart's output y, without its factor alpha."""
    return g + (2 * g_error) * (y - x) if P.with_error else g


class OutputFrame(NamedTuple):
    """What a forward kernel needs to convert its results from a layer's frame to the data's units.

    A call without a frame passes `OutputFrame()`, not None, since Triton 3.6 cannot compare a tuple with
    None if the tuple itself holds a None.
    """

    x: Tensor | None = None  # in the data's units: a masked row is copied from here
    mask: Tensor | None = None
    shift: Tensor | None = None
    scale: Tensor | None = None


@triton.jit
def in_data_units(
    mixture: tl.tensor,
    frame: tl.tuple,
    rows: tl.tensor,
    row_valid: tl.tensor,
    cols: tl.tensor,
    col_valid: tl.tensor,
    P: tl.constexpr,
) -> tl.tensor:
    """x_hat, for rows and columns that broadcast to the mixture's shape."""
    if frame.scale is not None:
        mixture = mixture * tl.load(frame.scale) + tl.load(frame.shift + cols, col_valid, 0.0)
        if frame.mask is not None:
            is_masked = row_valid & ~counted_rows(frame.mask, rows, row_valid)
            unchanged = tl.load(frame.x + rows * P.dim + cols, is_masked & col_valid, 0.0).to(tl.float32)
            mixture = tl.where(is_masked, unchanged, mixture)
    return mixture


@triton.jit
def error_in_data_units(error: tl.tensor, frame: tl.tuple) -> tl.tensor:
    return error if frame.scale is None else error * tl.load(frame.scale) * tl.load(frame.scale)


@triton.jit
def store_mixture(
    x_hat: tl.tensor,
    frame: tl.tuple,
    residual: tl.tensor,  # or None
    rows: tl.tensor,
    row_valid: tl.tensor,
    cols: tl.tensor,
    col_valid: tl.tensor,
    mixture: tl.tensor,
    alpha_sum: tl.tensor,  # each row's sum of alpha
    x: tl.tensor,
    P: tl.constexpr,
) -> None:
    result = in_data_units(
        mixture, frame, rows[:, None], row_valid[:, None], cols[None, :], col_valid[None, :], P
    )
    store_tile(x_hat, P.dim, rows, row_valid, cols, col_valid, result)
    if residual is not None:
        store_tile(residual, P.dim, rows, row_valid, cols, col_valid, mixture - alpha_sum[:, None] * x)


@triton.jit
def repeat(tensor: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """A tuple of accumulators. Unlike one more tensor axis, a tuple unrolls into registers."""
    tensors: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        tensors += (tensor,)
    return tensors


@triton.jit
def put(tensors: tl.tuple, INDEX: tl.constexpr, value: tl.tensor) -> tl.tuple:
    """The tuple with one item replaced."""
    changed: tl.tuple = ()
    for index in tl.static_range(len(tensors)):
        changed += (value if index == INDEX else tensors[index],)
    return changed

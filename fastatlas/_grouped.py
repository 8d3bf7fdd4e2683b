"""Each row through the affine map of its own chart, in plain PyTorch.

However many rows there are, at most two copies of the weight are made.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from fastatlas._torch import autocast_dtype, traced

# A CPU copies a matrix of this many values in about the time that Python takes to start one product.
_LARGEST_COPIED_MATRIX = 1 << 13


def affine_by_chart(
    rows: Tensor, charts: Tensor, weight: Tensor, bias: Tensor, origin: Tensor | None
) -> Tensor:
    """weight[c] @ (row - origin[c]) + bias[c] for rows [..., in] and `charts` [...], which broadcast.

    The weight is [m, out, in], the bias [m, out] and the origin [m, in].
    """
    offsets = embedding(charts, bias)  # unlike indexing, this refuses a negative index
    if origin is not None:
        rows = rows - embedding(charts, origin)
    rows = rows.to(autocast_dtype(weight))
    if charts.ndim == 0:
        product = linear(rows, weight.index_select(0, charts[None])[0])
    else:
        leading = torch.broadcast_shapes(rows.shape[:-1], charts.shape)
        rows, charts = rows.expand(*leading, -1).flatten(0, -2), charts.expand(leading).flatten().long()
        if not charts.is_cpu or traced((charts,)):
            multiply = _in_blocks
        elif len(rows) <= len(weight) and weight.shape[1:].numel() <= _LARGEST_COPIED_MATRIX:
            multiply = _row_by_row
        else:
            multiply = _in_a_loop
        product = multiply(rows, charts, weight).view(*leading, weight.shape[1])
    return product + offsets.to(product.dtype)


def _row_by_row(rows: Tensor, charts: Tensor, weight: Tensor) -> Tensor:
    """One batched product, with a copy of its chart's matrix for each row: for no more rows than charts."""
    matrices = embedding(charts, weight.flatten(1)).view(len(charts), *weight.shape[1:])
    return torch.bmm(rows[:, None], matrices.mT)[:, 0]


def _in_a_loop(rows: Tensor, charts: Tensor, weight: Tensor) -> Tensor:
    """One product for each chart in use, with no copy of its weight. This reads the indices on the host."""
    if not len(charts):
        return linear(rows, weight[0])
    by_chart, order = charts.sort(stable=True)
    used, counts = by_chart.unique_consecutive(return_counts=True)
    # Indexing each chart would allocate a whole gradient for each in backward. So split the weight once, into
    # pieces that are in turn a range of unused charts and one used chart.
    edges = torch.stack([used, used + 1], 1).flatten()
    sizes = edges.diff(prepend=edges.new_zeros(1), append=edges.new_full((1,), len(weight)))
    matrices = weight.split(sizes.tolist())[1::2]
    groups = zip(rows[order].split(counts.tolist()), matrices, strict=True)
    return torch.cat([linear(group, matrix.squeeze(0)) for group, matrix in groups])[order.argsort()]


def _in_blocks(rows: Tensor, charts: Tensor, weight: Tensor) -> Tensor:
    """One batched product, with no shape that depends on the indices: for GPUs and compilers.

    Each chart's rows fill blocks of about N / m rows, so there are at most 2 m blocks.
    """
    n_rows, n_charts = rows.shape[0], weight.shape[0]
    size, n_blocks = n_rows // n_charts + 1, min(n_rows, 2 * n_charts)
    by_chart, order = charts.sort(stable=True)
    # For each row in sorted order: its position within its chart, then within its block, and that block.
    in_chart = torch.arange(n_rows, device=charts.device) - torch.searchsorted(by_chart, by_chart)
    in_block = in_chart % size
    block = (in_block == 0).cumsum(0) - 1

    chart_of_block = charts.new_zeros(n_blocks).scatter(0, block, by_chart)
    slots = torch.zeros_like(order).scatter(0, order, block * size + in_block)
    padded = rows.new_zeros(n_blocks * size, rows.shape[1]).index_put((slots,), rows)
    products = padded.view(n_blocks, size, rows.shape[1]) @ weight[chart_of_block].mT
    return products.flatten(0, 1)[slots]

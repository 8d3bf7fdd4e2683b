"""From the charts' values to the rows' values.

Near its centre, a chart estimates a quantity by a linear function: `value + slope @ (row - centre)`.
A row gets the mean of its charts' estimates, weighted by the gate.

Only the gate runs on the layer's device. It leaves a few charts for each row, and the CPU does the rest.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastatlas.analysis.rows import Rows, blocks, flattened, inspecting
from fastatlas.analysis.shape.chart_graph import ChartGraph, in_blocks
from fastatlas.geometry.blocks import join_blocks
from fastatlas.layer import AtlasAutoencoder
from fastatlas.ops import _frame
from fastatlas.topology.persistence import Floats, Integers

# A chart counts for a row if it has this share of the row's largest weight. Less would give the same
# results to more digits, at the cost of more charts for each row.
_LEAST_WEIGHT = 1e-3


@dataclass(frozen=True)
class RoutedRows:
    """A block of n rows, and the P pairs of a row and a chart that counts for it.

    The charts that count for a row are live, and lie in the same piece as its main chart.
    """

    graph: ChartGraph
    rows: Floats  # [n, D], in the layer's frame
    main_charts: Integers  # [n]: each row's chart with the largest weight
    main_weights: Floats  # [n]: that weight
    pair_rows: Integers  # [P]: positions in `rows`
    pair_charts: Integers  # [P]
    pair_weights: Floats  # [P]

    def changes(self, slopes: Floats) -> Floats:
        """[P, k]: `slope @ (row - centre)` for each pair, given the charts' `slopes` [m, k, D]."""
        changes = []
        for pairs in in_blocks(np.arange(len(self.pair_rows))):
            charts = self.pair_charts[pairs]
            offsets = self.rows[self.pair_rows[pairs]] - self.graph.centres[charts]
            changes.append(np.einsum("pkd,pd->pk", slopes[charts], offsets))
        return np.concatenate(changes)

    def mean(self, values: Floats) -> Floats:
        """[n, k]: the weighted mean of `values` [P, k] over each row's pairs."""
        n_rows = len(self.rows)
        sums = [np.bincount(self.pair_rows, self.pair_weights * column, n_rows) for column in values.T]
        total_weights = np.bincount(self.pair_rows, self.pair_weights, n_rows)
        return np.column_stack(sums) / total_weights[:, None]


def for_each_row(
    layer: AtlasAutoencoder, graph: ChartGraph, x: Rows, compute: Callable[[RoutedRows], NDArray[Any]]
) -> Tensor:
    """Apply `compute` to x [..., D], a block of rows at a time. It gives one result for each row.

    The results get x's leading dimensions and its device. Floats get the dtype of the layer's frame.
    """
    table, leading = flattened(layer, "x", x)

    def results_of_blocks() -> Iterator[list[Tensor]]:
        first_row = 0
        for block in blocks(layer, table):
            results = torch.from_numpy(compute(_route(layer, graph, block, first_row)))
            yield [results.to(layer.scale.dtype) if results.is_floating_point() else results]
            first_row += len(block)

    with inspecting(layer):
        (results,) = join_blocks(results_of_blocks(), table.shape[0])
    device = x.device if isinstance(x, Tensor) else torch.device("cpu")
    return results.view((*leading, *results.shape[1:])).to(device)


def _route(layer: AtlasAutoencoder, graph: ChartGraph, block: Tensor, first_row: int) -> RoutedRows:
    """Run the gate on `block` [n, D]. `first_row` is its position in x, which an error names."""
    alpha, charts, main = layer.route(block)
    main_weights = alpha.amax(1)
    rows = _frame.enter(block, layer.shift, layer.scale)
    is_finite = (rows.isfinite().all(1) & main_weights.isfinite()).cpu().numpy()
    if not is_finite.all():
        bad_row = first_row + is_finite.argmin()
        raise ValueError(f"x must be finite, got NaN, infinity or overflow in row {bad_row}")

    pair_rows, columns = (alpha >= _LEAST_WEIGHT * main_weights[:, None]).nonzero().T
    pair_weights = alpha[pair_rows, columns]
    pair_charts = columns if charts is None else charts[pair_rows, columns]

    row_of_pair = pair_rows.cpu().numpy()
    chart_of_pair = graph.nearest_live[pair_charts.cpu().numpy()]
    main_charts = graph.nearest_live[main.cpu().numpy()]
    is_same_piece = graph.pieces[chart_of_pair] == graph.pieces[main_charts][row_of_pair]
    return RoutedRows(
        graph=graph,
        rows=_as_floats(rows),
        main_charts=main_charts,
        main_weights=_as_floats(main_weights),
        pair_rows=row_of_pair[is_same_piece],
        pair_charts=chart_of_pair[is_same_piece],
        pair_weights=_as_floats(pair_weights)[is_same_piece],
    )


def _as_floats(values: Tensor) -> Floats:
    return values.cpu().double().numpy()

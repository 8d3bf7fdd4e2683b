"""Which charts lie on each loop.

A loop of the nerve is one path among many that go around the same hole. Send one unit of flow around it, and
let the flow spread across the nerve's triangles, as a current spreads through a conductor. It then covers all
of a cylinder or a torus, and the whole width of a noisy ring. It enters no tail, no other piece, and no other
lobe of a figure of eight. The charts that it reaches are on the loop.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse import csgraph

from fastatlas.analysis.shape.chart_graph import adjacency, components, incidence
from fastatlas.analysis.shape.cocycles import harmonic_cocycles, loop_edges
from fastatlas.topology.persistence import Floats, Integers

Mask = NDArray[np.bool_]

# The flow reaches a chart that carries this share of what the loop's own charts carry at least.
# Less would take in more of a thick tail, and more would leave out wide parts of a surface.
_LEAST_FLOW = 0.25


def charts_on_loops(
    loops: Sequence[Sequence[int]], cocycles: Floats, edges: Integers, n_charts: int, is_curve: bool
) -> Mask:
    """[m, b1]: whether a chart is on a loop. `cocycles` [E, b1] are those of the nerve with these `edges`."""
    flows = _flows(loops, cocycles, edges, n_charts)
    chart_flows = abs(incidence(n_charts, edges)).T @ np.abs(flows)

    # On a curve, a short arc of another loop is another branch, however near it stays.
    is_other_branch = np.zeros(n_charts, dtype=bool)
    is_other_branch[np.concatenate(loops)] = is_curve

    columns = []
    for loop, chart_flow in zip(loops, chart_flows.T, strict=True):
        is_reached = chart_flow >= _LEAST_FLOW * chart_flow[list(loop)].min()
        regions = components(n_charts, edges[is_reached[edges].all(1)])
        columns.append(_with_rims(regions == regions[loop[0]], edges, is_other_branch))
    return np.column_stack(columns)


def _flows(loops: Sequence[Sequence[int]], cocycles: Floats, edges: Integers, n_charts: int) -> Floats:
    """[E, b1]: the flow along each edge. It is each loop's projection on the harmonic cocycles."""
    identity = sparse.csr_array(sparse.eye_array(len(edges)))
    harmonic, _ = harmonic_cocycles(cocycles, edges, identity, n_charts)
    basis, _ = np.linalg.qr(harmonic)
    return np.asarray(basis @ (basis.T @ loop_edges(loops, edges)))


def _with_rims(is_reached: Mask, edges: Integers, is_other_branch: Mask) -> Mask:
    """Add the regions that lie along the flow's rim, such as a corner, or a chart of noisy rows at one side.

    A region is a connected group of charts that the flow does not reach. Its *border* is the reached charts
    that it touches. A rim extends no farther from its border than that border is long. A tail does.
    """
    n_charts = len(is_reached)
    neighbours = adjacency(n_charts, edges)
    # Distances here count edges. The depth is infinite in other pieces.
    depths = csgraph.dijkstra(neighbours, indices=np.flatnonzero(is_reached), min_only=True)
    regions = components(n_charts, edges[~is_reached[edges].any(1)])

    is_on_loop = is_reached.copy()
    for region in np.unique(regions[depths == 1]):
        is_inside = regions == region
        border = np.flatnonzero(is_reached & (neighbours @ is_inside > 0))
        along_border = csgraph.dijkstra(neighbours[border][:, border])
        border_length = 1 + along_border[np.isfinite(along_border)].max()
        if depths[is_inside].max() <= border_length and not is_other_branch[is_inside].any():
            is_on_loop |= is_inside
    return is_on_loop

"""Telling a closed curve from a loop with tails, which has the same Betti numbers.

From any row of a closed curve, the far side is equally far along it. From the tip of a tail it is farther.
"""

import numpy as np
from scipy.sparse import csgraph

from fastatlas.geometry.graph_charts import Graph

_PROBES = 96  # the rows from which distances are measured
_FAR_SIDE = 0.9  # the quantile of a probe's distances that stands for the far side
# The far side is this many times as far from the outer probes as from the inner ones. Noise alone gives a
# ring up to about 1.4, and a tail half as long as the loop gives 1.6.
_TAILED = 1.45


def has_tails(graph: Graph) -> bool:
    """Whether the rows of a loop's `graph`, which are in random order, also stretch away from the loop."""
    distances = csgraph.dijkstra(graph.lengths, indices=np.arange(min(_PROBES, len(graph.rows))))
    far_sides = [np.quantile(each[np.isfinite(each)], _FAR_SIDE) for each in distances]
    inner, outer = np.quantile(far_sides, [0.1, 0.9])
    return bool(outer > _TAILED * inner)

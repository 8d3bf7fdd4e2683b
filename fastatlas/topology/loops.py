"""Short loops that generate a nerve's first homology.

A shortest set of generators consists of loops that leave some vertex by a shortest path, cross one edge and
return by a shortest path. Those are tried by rising length, and kept when exactly independent.
"""

from collections.abc import Iterator
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csgraph, csr_array

from fastatlas.topology.homology import Homology

# Starting vertices times edges. Within it the search is exhaustive; past it, starting vertices are thinned.
_SEARCH_SIZE = 4_000_000
# With more generators than this, loops run through one breadth-first forest, with no search.
_MAX_SEARCHED_GENERATORS = 256


def _close(parents: NDArray[np.int32], i: int, j: int) -> list[int]:
    """The simple loop made of the edge (i, j) and the tree's path between its ends."""
    up = [i]
    while parents[up[-1]] >= 0:
        up.append(int(parents[up[-1]]))
    height = {vertex: position for position, vertex in enumerate(up)}
    down = [j]
    while down[-1] not in height:
        down.append(int(parents[down[-1]]))
    return up[: height[down[-1]]] + down[::-1]


def _canonical(loop: list[int]) -> list[int]:
    """The same loop, from its lowest vertex toward the lower of that vertex's two neighbours."""
    start = loop.index(min(loop))
    loop = loop[start:] + loop[:start]
    return loop if loop[1] < loop[-1] else loop[:1] + loop[:0:-1]


def _candidates(
    homology: Homology, edges: NDArray[np.int64], lengths: NDArray[np.float64]
) -> Iterator[list[int]]:
    """The shortest loop found for each sum of labels, by rising length."""
    n_vertices = len(homology.labels)
    first, second = edges.T
    # A random linear hash stands in for each label, so that whole trees are summed at once. It only
    # proposes loops; `Homology.independent` judges them.
    keys = np.random.default_rng(0).integers(1 << 62, size=len(homology.generators)).tolist()
    hashes = np.array(
        [sum(keys[g] * value for g, value in homology.labels[i][j]) % (1 << 64) for i, j in edges.tolist()],
        dtype=np.uint64,
    ).view(np.int64)
    roots = np.unique(first[hashes != 0])  # every loop that counts passes through one of these
    roots = roots[:: -(-len(roots) * len(edges) // _SEARCH_SIZE)]
    graph = csr_array((lengths, (first, second)), shape=(n_vertices, n_vertices))
    distances, trees = csgraph.dijkstra(graph, directed=False, indices=roots, return_predecessors=True)

    best: dict[int, tuple[float, int, int]] = {}  # by hash: length, tree, edge
    for tree, (distance, parents) in enumerate(zip(distances, trees, strict=True)):
        along = np.zeros(n_vertices, dtype=np.int64)  # the sum of hashes from the root
        forward, backward = parents[second] == first, parents[first] == second
        along[second[forward]], along[first[backward]] = hashes[forward], -hashes[backward]
        ancestors = np.where(parents < 0, np.arange(n_vertices), parents)
        for _ in range(n_vertices.bit_length()):
            along, ancestors = along + along[ancestors], ancestors[ancestors]
        classes = np.abs(along[first] + hashes - along[second])
        totals = distance[first] + lengths + distance[second]
        closing = np.flatnonzero((classes != 0) & np.isfinite(totals))
        closing = closing[np.argsort(totals[closing], kind="stable")]
        for edge in closing[np.unique(classes[closing], return_index=True)[1]].tolist():
            found = (float(totals[edge]), tree, edge)
            best[int(classes[edge])] = min(found, best.get(int(classes[edge]), found))
    for _, tree, edge in sorted(best.values()):
        yield _close(trees[tree], *edges[edge].tolist())


def short_loops(
    homology: Homology, edges: NDArray[np.int64], overlaps: NDArray[np.float64]
) -> list[list[int]]:
    """b1 independent loops with few vertices; among equally short ones, those with larger `overlaps` [E]."""
    if homology.b1 == 0:
        return []
    loops: Iterator[list[int]] = (_close(homology.parents, *edge) for edge in homology.essential_edges())
    if len(homology.generators) <= _MAX_SEARCHED_GENERATORS:
        weakness = np.log(overlaps.max()) - np.log(overlaps)
        # A whole loop's weakness adds up to less than one edge, so it only breaks ties.
        lengths = 1 + weakness / ((weakness.max() + 1) * len(homology.labels))
        loops = chain(_candidates(homology, edges, lengths), loops)
    return sorted(map(_canonical, homology.independent(loops)), key=lambda loop: (len(loop), loop))

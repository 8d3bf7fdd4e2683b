"""The first homology of a graph with its triangles filled, in exact integer arithmetic.

Every edge gets a label, an integer combination of generators, such that the labels along a loop sum to
the loop's class. A spanning forest is labelled zero. An edge that closes a triangle of labelled edges takes
the sum of the other two, and when there is none, one edge becomes a new generator. Triangles whose labels
then fail to cancel are relations, and b1 is the number of generators less the relations' rank over the
rationals, which is their rank over the reals.

Neighbourhoods are bit sets and equally labelled triangles are visited once, so the cost follows the number
of edges: the 178 million triangles of 1,024 mutually overlapping charts are never listed.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from math import gcd

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csgraph, csr_array

# (generator, coefficient) pairs, by rising generator, with no zero coefficient.
Label = tuple[tuple[int, int], ...]

MAX_EDGES = 1_000_000
# Nerves of data need a few operations an edge. Large random graphs, whose elimination fills in, reach this.
MAX_OPERATIONS = 20_000_000


def _members(bits: int) -> Iterator[int]:
    while bits:
        member = bits.bit_length() - 1
        yield member
        bits ^= 1 << member


def _negated(label: Label) -> Label:
    return tuple([(generator, -value) for generator, value in label]) if label else label


class Homology:
    """H1 of the graph on `n_vertices` with `edges` [E, 2], each pair ascending."""

    def __init__(self, n_vertices: int, edges: NDArray[np.int64]) -> None:
        if len(edges) > MAX_EDGES:
            raise ValueError(
                f"Betti numbers and loops are limited to {MAX_EDGES:,} edges, and this nerve has "
                f"{len(edges):,}: raise tau, or train the gate until its charts are local"
            )
        self._operations = 0
        graph = csr_array((np.ones(len(edges)), (edges[:, 0], edges[:, 1])), shape=(n_vertices, n_vertices))
        _, component = csgraph.connected_components(graph, directed=False)
        roots = np.unique(component, return_index=True)[1]
        self.b0 = len(roots)
        # Breadth first, so that the forest's loops are short. A root's parent is negative.
        self.parents: NDArray[np.int32] = csgraph.dijkstra(
            graph, directed=False, indices=roots, return_predecessors=True, min_only=True
        )[1]
        self.generators: list[tuple[int, int]] = []
        self.labels: list[dict[int, Label]] = [{} for _ in range(n_vertices)]  # [i][j]: from i to j
        self._neighbours = [0] * n_vertices
        pairs: list[list[int]] = edges.tolist()
        for i, j in pairs:
            self._neighbours[i] |= 1 << j
            self._neighbours[j] |= 1 << i
        self._label_edges(pairs)
        self._relations: dict[int, Label] = {}  # echelon form, by leading generator
        for relation in sorted(self._triangle_sums(pairs), key=len):
            self._extend(self._relations, relation)
        self.b1 = len(self.generators) - len(self._relations)

    def independent(self, loops: Iterator[Sequence[int]]) -> list[list[int]]:
        """Each loop that is independent of those before it, until there are b1."""
        self._operations = 0
        span = dict(self._relations)
        chosen: list[list[int]] = []
        while len(chosen) < self.b1:
            loop = list(next(loops))
            total: Label = ()
            for i, j in zip(loop, loop[1:] + loop[:1], strict=True):
                total = self._add(total, self.labels[i][j])
            if self._extend(span, total):
                chosen.append(loop)
        return chosen

    def essential_edges(self) -> list[tuple[int, int]]:
        """b1 edges whose loops through the forest are independent."""
        return [edge for generator, edge in enumerate(self.generators) if generator not in self._relations]

    def _label_edges(self, pairs: list[list[int]]) -> None:
        labels = self.labels
        labelled = [0] * len(labels)
        unlabelled = list(self._neighbours)
        fresh: deque[tuple[int, int]] = deque()

        def assign(i: int, j: int, label: Label) -> None:
            labels[i][j], labels[j][i] = label, _negated(label)
            for a, b in ((i, j), (j, i)):
                labelled[a] |= 1 << b
                unlabelled[a] ^= 1 << b
            fresh.append((i, j))

        def close_triangles() -> None:
            while fresh:
                i, j = fresh.popleft()
                for a, b in ((i, j), (j, i)):
                    if third := unlabelled[a] & labelled[b]:
                        for c in _members(third):
                            assign(a, c, self._add(labels[a][b], labels[b][c]))

        for child, parent in enumerate(self.parents.tolist()):
            if parent >= 0:
                assign(child, parent, ())
        close_triangles()
        for i, j in pairs:
            if j not in labels[i]:
                assign(i, j, ((len(self.generators), 1),))
                self.generators.append((i, j))
                close_triangles()

    def _triangle_sums(self, pairs: list[list[int]]) -> set[Label]:
        """The distinct non-zero sums of labels around a triangle."""
        labels = self.labels
        alike: list[dict[Label, int]] = [defaultdict(int) for _ in labels]  # neighbours, by their label
        for groups, outgoing in zip(alike, labels, strict=True):
            for j, label in outgoing.items():
                groups[label] |= 1 << j
        sums = set()
        for i, j in pairs:
            if not labels[i][j]:
                continue  # a triangle with a non-zero sum is found from one of its non-zero edges
            third = self._neighbours[i] & self._neighbours[j]
            while third:
                k = third.bit_length() - 1
                self._spend(1)
                sums.add(self._add(self._add(labels[i][j], labels[j][k]), labels[k][i]))
                third &= ~(alike[i][labels[i][k]] & alike[j][labels[j][k]])
        return sums - {()}

    def _extend(self, span: dict[int, Label], label: Label) -> bool:
        """Add `label` to the echelon form `span`; false if it was in the span already."""
        while label:
            leading, value = label[-1]
            if leading not in span:
                span[leading] = label
                return True
            row = span[leading]
            label = self._add(label, row, row[-1][1], -value)
            if (divisor := gcd(*[value for _, value in label])) > 1:
                label = tuple([(generator, value // divisor) for generator, value in label])
        return False

    def _add(self, a: Label, b: Label, a_scale: int = 1, b_scale: int = 1) -> Label:
        if a_scale == b_scale == 1 and not (a and b):
            return a or b
        self._spend((len(a) + len(b)) * (1 + (a_scale * b_scale).bit_length() // 64))
        total = {generator: a_scale * value for generator, value in a}
        for generator, value in b:
            total[generator] = total.get(generator, 0) + b_scale * value
        return tuple(sorted([term for term in total.items() if term[1]]))

    def _spend(self, operations: int) -> None:
        self._operations += operations
        if self._operations > MAX_OPERATIONS:
            raise ValueError(
                f"exact Betti numbers and loops are limited to {MAX_OPERATIONS:,} integer operations, and "
                "this nerve needs more. It resembles a large random graph: try another tau, or train the "
                "gate until its charts are local"
            )

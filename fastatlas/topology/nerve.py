"""The method's simplicial complex, its boundary operators and its Hodge Laplacians."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array
from torch import Tensor

from fastatlas.topology.homology import Homology
from fastatlas.topology.loops import short_loops
from fastatlas.topology.matrix import as_overlap_matrix, as_threshold, rounded_like

# Each keeps the result, and the work of building it, to about a gigabyte.
MAX_TRIANGLES = 5_000_000
MAX_LAPLACIAN_ENTRIES = 50_000_000


def _chart_numbers(charts: ArrayLike, n_charts: int) -> NDArray[np.int64]:
    numbers = np.asarray(charts)
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise TypeError(
            f"charts must be a list of integers, got {numbers.dtype} of shape {list(numbers.shape)}"
        )
    if (outside := numbers[(numbers < 0) | (numbers >= n_charts)]).size:
        raise ValueError(f"charts must be between 0 and {n_charts - 1}, got {outside[0]}")
    return np.unique(numbers).astype(np.int64)


class Nerve:
    """The graph of which charts overlap, with its triangles filled in. It has the shape of the data.

    Each of the m charts is a vertex. Charts i and j share an edge when `W[i, j] > tau`. Three charts span a
    triangle when their three edges exist. Below, E is the number of edges and T that of triangles.

    A chart that no row uses is a vertex too, and so counts as a piece. Leave such charts out with `charts`.
    To have the threshold chosen for you, use `read_topology`.

    Args:
        W: the overlap matrix `[m, m]`, as from `layer.overlap.compute()`. It may be a tensor or an array.
        tau: the threshold, strictly between 0 and 1. A higher one gives a smaller nerve. An overlap that
            equals it, in W's own precision, is no edge.
        charts: if given, only these charts are vertices. They keep the numbers that they have in W.

    Attributes:
        charts: the vertices' chart numbers, in ascending order.
        tau: the threshold.
        edges: an array `[E, 2]` of chart numbers. Each row is in ascending order, and the rows are sorted.

    Raises:
        ValueError: if W is not square, finite, non-negative and symmetric. It names the first bad entry.

    Example:
        >>> ring = torch.eye(4).roll(1, 0) + torch.eye(4).roll(-1, 0)  # each chart has two neighbours
        >>> nerve = fastatlas.Nerve(0.1 * ring, tau=0.01)
        >>> nerve.edges.tolist()
        [[0, 1], [0, 3], [1, 2], [2, 3]]
        >>> nerve.betti()
        (1, 1)
    """

    def __init__(self, W: Tensor | ArrayLike, tau: float, *, charts: ArrayLike | None = None) -> None:
        matrix = as_overlap_matrix(W)
        self.tau = as_threshold(tau)
        self.charts = np.arange(len(matrix))
        if charts is not None:
            self.charts = _chart_numbers(charts, len(matrix))
            matrix = matrix[np.ix_(self.charts, self.charts)]
        self._joined = np.triu(matrix > rounded_like(W, self.tau), 1)
        self._overlaps = matrix[self._joined]
        self._ends = np.argwhere(self._joined)  # positions in `charts`
        self.edges: NDArray[np.int64] = self.charts[self._ends]

    def __repr__(self) -> str:
        return f"Nerve(n_charts={len(self.charts)}, n_edges={len(self.edges)}, tau={self.tau:.3g})"

    @cached_property
    def triangles(self) -> NDArray[np.int64]:
        """The triples of charts that all overlap one another.

        Returns:
            An array `[T, 3]` of chart numbers. Each row is in ascending order, and the rows are sorted.

        Raises:
            ValueError: if there are more than 5,000,000 triangles.

        Example:
            >>> fastatlas.Nerve(torch.full((3, 3), 0.1), tau=0.01).triangles.tolist()
            [[0, 1, 2]]
        """
        blocks = [np.empty((0, 3), dtype=np.int64)]
        count = 0
        for i, row in enumerate(self._joined):
            later = np.flatnonzero(row)
            pairs = later[np.argwhere(self._joined[np.ix_(later, later)])]
            count += len(pairs)
            if count > MAX_TRIANGLES:
                raise ValueError(
                    f"triangles, boundary(2) and laplacian(1) are limited to {MAX_TRIANGLES:,} triangles, "
                    "and this nerve has more: raise tau. betti() and loops() do not list triangles"
                )
            blocks.append(np.column_stack([np.full(len(pairs), i), pairs]))
        return self.charts[np.concatenate(blocks)]

    def boundary(self, k: int) -> csr_array:
        """Build a boundary matrix, which gives the ends of each edge or the sides of each triangle.

        B1 has a row for each of `edges`, and a column for each of `charts`. The row of the edge (a, b) has -1
        at a and +1 at b.

        B2 has a row for each of `triangles`, and a column for each of `edges`. The row of the triangle
        (a, b, c) has +1 at (a, b), -1 at (a, c) and +1 at (b, c).

        Args:
            k: 1 for B1, or 2 for B2.

        Returns:
            A sparse float64 array. B1 is `[E, m]`, and B2 is `[T, E]`.

        Raises:
            ValueError: if k is 2 and there are more than 5,000,000 triangles.

        Example:
            >>> triangle = fastatlas.Nerve(torch.full((3, 3), 0.1), tau=0.01)
            >>> triangle.boundary(2).toarray().tolist()
            [[1.0, -1.0, 1.0]]
        """
        if k == 1:
            faces, signs, width = self._ends, [-1.0, 1.0], len(self.charts)
        elif k == 2:
            position = np.array([self.charts.max(initial=0) + 1, 1])
            sides = self.triangles[:, [[0, 1], [0, 2], [1, 2]]]
            faces = np.searchsorted(self.edges @ position, sides @ position)
            signs, width = [1.0, -1.0, 1.0], len(self.edges)
        else:
            raise ValueError(f"k must be 1 or 2 for a boundary operator, got {k!r}")
        starts = np.arange(len(faces) + 1) * len(signs)
        return csr_array((np.tile(signs, len(faces)), faces.flatten(), starts), shape=(len(faces), width))

    def laplacian(self, k: int) -> csr_array:
        """Build a Hodge Laplacian. Its null space has one dimension for each piece (L0) or each loop (L1).

        Args:
            k: 0 for `L0 = B1.T @ B1`, or 1 for `L1 = B1 @ B1.T + B2.T @ B2`. `boundary` defines B1 and B2.

        Returns:
            A sparse float64 array. L0 is `[m, m]`, and L1 is `[E, E]`.

        Raises:
            ValueError: if k is 1 and the nerve is too large. It may have 5,000,000 triangles, and the squares
                of its vertices' degrees may add up to 50,000,000.

        Example:
            >>> edge = fastatlas.Nerve(torch.full((2, 2), 0.1), tau=0.01)
            >>> edge.laplacian(0).toarray().tolist()
            [[1.0, -1.0], [-1.0, 1.0]]
        """
        if k not in (0, 1):
            raise ValueError(f"k must be 0 or 1 for a Laplacian, got {k!r}")
        B1 = self.boundary(1)
        if k == 0:
            return csr_array(B1.T @ B1)
        entries = int(np.square(np.bincount(self.edges.ravel())).sum())
        if entries > MAX_LAPLACIAN_ENTRIES:
            raise ValueError(
                f"laplacian(1) is limited to {MAX_LAPLACIAN_ENTRIES:,} entries, and this nerve needs "
                f"{entries:,}: raise tau. betti() and loops() do not need it"
            )
        B2 = self.boundary(2)
        return csr_array(B1 @ B1.T + B2.T @ B2)

    def betti(self) -> tuple[int, int]:
        """Count the nerve's connected pieces and its independent loops.

        These are the Betti numbers over the reals. They come from exact integer arithmetic, so no tolerance
        on an eigenvalue can change them.

        Returns:
            The pair (b0, b1), for b0 pieces and b1 loops.

        Raises:
            ValueError: if there are more than 1,000,000 edges, as among 1,415 charts that all overlap. Also
                if the count takes more than 20,000,000 operations, as it can on a large random graph.

        Example:
            >>> fastatlas.Nerve(torch.eye(3), tau=0.01).betti()  # three charts that do not overlap
            (3, 0)
        """
        return self._homology.b0, self._homology.b1

    def loops(self) -> list[list[int]]:
        """Find a short path around each of the nerve's b1 independent loops.

        It looks for the paths with the fewest charts, and among those prefers large overlaps. So a path can
        step over a chart whose two neighbours overlap. On a very large nerve, or with hundreds of loops, the
        search stops early. The paths are then still independent, but may be longer than they need to be.

        Returns:
            A list of chart numbers for each loop, with the shortest list first. Neighbours in a list share an
                edge, as do the last chart and the first.

        Raises:
            ValueError: if the nerve is too large for `betti`.

        Example:
            >>> ring = torch.eye(5).roll(1, 0) + torch.eye(5).roll(-1, 0)  # each chart has two neighbours
            >>> fastatlas.Nerve(0.1 * ring, tau=0.01).loops()
            [[0, 1, 2, 3, 4]]
        """
        return [
            self.charts[loop].tolist() for loop in short_loops(self._homology, self._ends, self._overlaps)
        ]

    @cached_property
    def _homology(self) -> Homology:
        return Homology(len(self.charts), self._ends)

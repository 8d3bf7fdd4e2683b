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
    """The nerve of an atlas with overlaps `W` [m, m], at the threshold `tau` in (0, 1).

    All m charts are vertices, dead ones included. Charts i and j share an edge when `W[i, j] > tau`, and
    three charts span a triangle when their three edges exist.

    Args:
        W: the overlaps, as from `layer.overlap.compute()`.
        tau: the threshold.
        charts: if given, only these are vertices. Edges, triangles and loops keep their numbers in W.

    Attributes:
        charts: the vertices' chart numbers, ascending. They order the columns of B1.
        tau: the threshold.
        edges: [E, 2] chart numbers, each row ascending, the rows sorted.

    Example:
        >>> neighbours = torch.eye(12).roll(1, 0) + torch.eye(12).roll(-1, 0)  # twelve charts in a ring
        >>> Nerve(torch.eye(12) + 0.05 * neighbours, tau=0.01).betti()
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
        """[T, 3] chart numbers, each row ascending, the rows sorted. At most 5 million."""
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
        """B1 [E, m] or B2 [T, E], in float64.

        Row (i, j) of B1 has -1 at i and +1 at j. Row (i, j, k) of B2 has +1 at the edge (i, j), -1 at
        (i, k) and +1 at (j, k).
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
        """L0 = B1^T B1 [m, m] or L1 = B1 B1^T + B2^T B2 [E, E], in float64. Its nullity is b_k."""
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
        """(b0, b1) over the reals, from integer arithmetic: no eigenvalue is compared with a threshold."""
        return self._homology.b0, self._homology.b1

    def loops(self) -> list[list[int]]:
        """b1 short, independent loops, shortest first.

        Each lists its charts in order: neighbours in the list share an edge, as do the last and the first.
        """
        return [
            self.charts[loop].tolist() for loop in short_loops(self._homology, self._ends, self._overlaps)
        ]

    @cached_property
    def _homology(self) -> Homology:
        return Homology(len(self.charts), self._ends)

"""How many dimensions rows have, judged by how thin their neighbourhoods are."""

import functools
import math

import torch
from torch import Tensor

from fastatlas.geometry.blocks import join_blocks, nearest, neighbour_blocks
from fastatlas.geometry.neighbours import find_neighbours

# Rows are thin in d dimensions if a neighbourhood's variance along its axis d + 1 is under this share of
# that along its axis d. The share is 0 for a clean curve or surface, and 1 for a round blob.
THIN = 0.2
CLEAN = 0.1  # thinner rows have no noise to speak of
MOST_DIMENSIONS = 7  # the smallest neighbourhood has too few rows to show more

_SIZES = (16, 24, 32, 48, 64, 96, 128, 192, 256)  # of the neighbourhoods that are tried
_PROBES = 256  # the rows whose neighbourhoods are averaged
_NEARLY_THINNEST = 0.05
_FLAT = 2.0  # all the rows of a plane leave it with at most this many times the variance of a few
_NO_VARIANCE = 1e-6  # of that along the first axis: what rounding leaves
# This share of the rows is a sparse part if its neighbourhoods are `_SPARSE` times as wide as a typical one.
_SPARSEST_SHARE, _SPARSE = 0.025, 2.0
_BENT = 0.09  # the thickness of a neighbourhood that reaches about half way around a tube


class Thickness:
    """How thick shuffled `rows` [n, D] are around a shape of each dimension, in neighbourhoods of each size.

    Noise makes small neighbourhoods thick, and curvature makes large ones thick.
    """

    def __init__(self, rows: Tensor) -> None:
        self._n_columns = rows.shape[1]
        self._sizes = [size for size in _SIZES if size <= len(rows) / 6] or [min(_SIZES[0], len(rows))]
        n_axes = min(self._n_columns, MOST_DIMENSIONS + 1, self._sizes[0] // 2)
        indices = nearest(rows[:_PROBES], rows, self._sizes[-1])[1]
        variances = torch.stack([_mean_variances(rows, indices[:, :size], n_axes) for size in self._sizes])
        self._rows, self._variances = rows, variances
        floor = _NO_VARIANCE * variances[:, :1]  # or else rows that have run out of axes would give 0 / 0
        self._shares = (variances[:, 1:] / variances[:, :-1].maximum(floor)).nan_to_num().cpu()  # [sizes, d]

    def around(self, dim: int) -> float:
        """The least thickness around a shape of `dim` dimensions. It is 0 if no column is to spare."""
        if dim >= self._n_columns:
            return 0.0
        return float(self._shares[:, dim - 1].min()) if dim <= self._shares.shape[1] else 1.0

    def lowest_thin_dim(self) -> int | None:
        """The lowest dimension in which the rows are thin, with a column to spare. None if there is none."""
        return next((dim for dim in range(1, self._n_columns) if self.around(dim) < THIN), None)

    def is_curve_or_surface(self) -> bool:
        """Whether the rows are thin around a curve, or around a surface that bends.

        Other ways to be thin do not show that there is little noise. Noisy rows in a plane are thin in two
        dimensions, and rows that were normalised are thin in one less than their columns.
        """
        dim = self.lowest_thin_dim()
        return dim == 1 or (dim == 2 and not self._is_a_plane)

    @functools.cached_property
    def _is_a_plane(self) -> bool:
        """Whether all the rows together are hardly thicker around one plane than a neighbourhood is."""
        overall = torch.linalg.svdvals(self._rows - self._rows.mean(0)).square() / len(self._rows)
        local = self._variances[self._sizes.index(self.thinnest_size(2))]
        return bool(overall[2] <= _FLAT * local[2] + _NO_VARIANCE * overall[0])

    def thinnest_size(self, dim: int) -> int:
        """The fewest neighbours among which the rows are nearly at their thinnest around `dim`."""
        is_enough = self._shares[:, dim - 1] <= self.around(dim) + _NEARLY_THINNEST
        return self._sizes[int(is_enough.nonzero()[0])]


def sparse_part_is_thick(rows: Tensor) -> bool:
    """Whether a surface's `rows` [n, D] have a sparse part, where neighbourhoods are too wide to be flat."""
    neighbours = find_neighbours(rows)
    radii = neighbours.distances[:, -1]
    sparsest = radii.topk(math.ceil(_SPARSEST_SHARE * len(rows))).indices
    if radii[sparsest].median() < _SPARSE * radii.median():
        return False
    neighbourhoods = rows[neighbours.indices[sparsest]]
    variances = torch.linalg.svdvals(neighbourhoods - neighbourhoods.mean(1, keepdim=True)).square()
    return bool((variances[:, 2] / variances[:, 1]).median() >= _BENT)


def _mean_variances(rows: Tensor, neighbours: Tensor, n_axes: int) -> Tensor:
    """The mean variance [n_axes] along the principal axes of the neighbourhoods `neighbours` [n, k].

    The axes come from half of the rows, and the variance from the others. Otherwise few rows would look thin.
    """

    def variances(block: Tensor) -> list[Tensor]:
        axes = principal_axes(rows[block[:, 0::2]], n_axes)[1]
        return [(rows[block[:, 1::2]] @ axes.mT).var(1)]

    blocks = neighbour_blocks(neighbours, rows.shape[1])
    return join_blocks(map(variances, blocks), len(neighbours))[0].mean(0)


def principal_axes(neighbourhoods: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The means [n, 1, D] and the first principal axes [n, count, D] of `neighbourhoods` [n, k, D]."""
    means = neighbourhoods.mean(1, keepdim=True)
    return means, torch.linalg.svd(neighbourhoods - means, full_matrices=False).Vh[:, :count]

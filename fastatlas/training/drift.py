"""Noticing that a stream has moved on to other rows than those that it began with."""

import numpy as np
import torch
from torch import Tensor

from fastatlas._torch import without_autocast, without_tf32
from fastatlas.geometry import join_blocks
from fastatlas.layer.huge_rows import find_ball

# How many ordinary rows of each part of the stream are compared: an eighth, within these limits.
# More notice a smaller change, at a quadratic cost.
_LEAST_COMPARED, _MOST_COMPARED = 128, 1024
# A row is foreign to the other part if this many rows of its own part are nearer than any of the other's.
# If both parts come from one distribution, the chance of that is 2 ** -16.
_NEIGHBOURS = 16
_LEAST_FOREIGN_ROWS = 16
# How much the foreign rows must add to the mean squared distance from a row to its nearest neighbour, when
# neighbours come from the other part. Less would take a corpus's change of topic for drift.
_LEAST_GROWTH = 0.5
_ROUNDING = 1e-5  # of a squared distance in float32, as a share of the row's squared length
_BLOCK_ROWS = 128


class DriftWatch:
    """Compares later parts of a stream with its `first` rows [n, D]. A part should have about as many."""

    def __init__(self, first: Tensor, rng: np.random.Generator) -> None:
        self._rng = rng
        self._n_compared = min(max(len(first) // 8, _LEAST_COMPARED), _MOST_COMPARED, len(first))
        self._extent = find_ball(first)
        self._first = self._sample(first, torch.arange(len(first), device=first.device))

    def has_drifted(self, buffer: Tensor, places: Tensor) -> bool:
        """Whether the rows `buffer[places]` reach where the first rows do not, or the other way round."""
        later = self._sample(buffer, places)
        with without_autocast(buffer.device), without_tf32():
            return _has_foreign_rows(later, self._first) or _has_foreign_rows(self._first, later)

    def reaches_further(self, rows: Tensor) -> bool:
        """Whether `rows` [n, D], however few, reach where the first rows do not."""
        later = self._sample(rows, torch.arange(len(rows), device=rows.device))
        with without_autocast(rows.device), without_tf32():
            return _has_foreign_rows(later, self._first)

    def _sample(self, buffer: Tensor, places: Tensor) -> Tensor:
        """The rows to compare: a random choice of the ordinary ones, and another of the huge ones.

        Huge rows are drawn separately, since even a small far cluster needs a chart.
        """
        places = places[torch.from_numpy(self._rng.permutation(len(places))).to(places.device)]
        is_huge = self._extent.is_huge(buffer)[places]
        chosen = torch.cat([places[~is_huge][: self._n_compared], places[is_huge][: self._n_compared]])
        return buffer[chosen] - self._extent.centre


def _has_foreign_rows(own: Tensor, other: Tensor) -> bool:
    """Whether the rows `own` [n, D] reach so far beyond `other` [k, D] that they need other charts."""
    if len(own) <= _NEIGHBOURS:
        return False

    def neighbours_of(block: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # The nearest row of its own part is the row itself.
        within = torch.cdist(block, own).topk(_NEIGHBOURS + 1, largest=False).values
        return within[:, 1].square(), within[:, -1].square(), torch.cdist(block, other).amin(1).square()

    to_own, to_last_own, to_other = join_blocks(map(neighbours_of, own.split(_BLOCK_ROWS)), len(own))
    is_foreign = to_other > to_last_own + _ROUNDING * own.square().sum(1)
    if is_foreign.sum() < _LEAST_FOREIGN_ROWS:
        return False
    growth = (to_other - to_own)[is_foreign].sum()
    usual_total = to_own.clamp(max=4 * to_own.median()).sum()  # which huge rows must not decide
    return bool(growth > _LEAST_GROWTH * usual_total)

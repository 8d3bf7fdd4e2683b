"""The shape of one region, from the votes of untrained covers."""

import statistics
from collections.abc import Sequence

import numpy as np
import torch

from fastatlas.fitting.denoised import SURE_COVERS, denoised_votes, dim_to_denoise
from fastatlas.fitting.ladder import Ladder
from fastatlas.fitting.region import SAMPLE_ROWS, Region
from fastatlas.fitting.votes import BELIEVED, Vote, is_closed, support, winner
from fastatlas.geometry.dimension import MOST_DIMENSIONS
from fastatlas.topology.persistence import Betti

# A blob that has no thin shape gets as many dimensions as hold this share of its variance.
_BLOB_VARIANCE = 0.9
_SOLID = 0.85  # rows fill a solid if they are this thick around both a curve and a surface
_ROWS_PER_CHART_IN_A_SOLID = 16
_PLAIN_MARGIN = 3.0  # a closed surface with this margin needs no denoised covers, which are slow
_OVERWHELMING_MARGIN = 6.0  # a closed curve with this margin stands even if they do not find it


class Survey:
    """Covers a `region` many times, and counts their votes. Nothing here depends on `chart_dim`.

    Attributes:
        ladder: what draws the region's covers. None for a tiny region, which gets one chart and no votes.
        votes: those of the ladder, coarsest first, and then those of the denoised covers.
        betti: the answer.
        margin: the answer's support, over the least that is believed.
    """

    def __init__(self, region: Region, backend: str, rng: np.random.Generator) -> None:
        self.region = region
        self.ladder: Ladder | None = None
        self.votes: list[Vote] = []
        self.betti: Betti = (1, 0, 0)
        self.margin = 0.0
        if not region.is_tiny:
            self.ladder = Ladder(region.points, is_surface=region.thickness.lowest_thin_dim() == 2)
            self._count_votes(self.ladder.votes(self._worthwhile(self.ladder.sizes), rng), backend, rng)

    def _count_votes(self, along_graph: list[Vote], backend: str, rng: np.random.Generator) -> None:
        dim = None if _is_plainly_a_closed_surface(along_graph) else dim_to_denoise(self.region)
        denoised = [] if dim is None else denoised_votes(self.region, dim, backend, rng)
        self.votes = along_graph + denoised
        self.betti = winner(self.votes)

        # Noise bridges a narrow gap in the graph, which adds loops to a closed shape. Denoising undoes that.
        if dim is not None and not is_closed(self.betti, dim) and len(denoised) >= SURE_COVERS:
            self.betti, self.margin = winner(denoised), 1.0
            return

        # Both kinds of cover read the same rows, so two weak signs do not add up to a sure one.
        graph_margin, denoised_margin = (_margin(votes, self.betti) for votes in (along_graph, denoised))
        # Denoised covers look for just this kind of answer. If they do not find it, noise may have made it.
        if dim is not None and is_closed(self.betti, dim) and graph_margin < _OVERWHELMING_MARGIN:
            graph_margin = min(graph_margin, 1.0)
        self.margin = max(graph_margin, denoised_margin)

    def _worthwhile(self, sizes: list[int]) -> list[int]:
        """The `sizes`, but for a solid not the finest. They take long to read, and show only chance."""
        if min(self.region.thickness.around(dim) for dim in (1, 2)) < _SOLID:
            return sizes
        return [size for size in sizes if size * _ROWS_PER_CHART_IN_A_SOLID <= len(self.region.rows)] or sizes

    @property
    def agreeing(self) -> list[Vote]:
        return [vote for vote in self.votes if vote.betti == self.betti]

    @property
    def finest_agreeing(self) -> int:
        """The number of charts in the finest cover that gives the answer."""
        return max((vote.n_charts for vote in self.agreeing), default=0)

    @property
    def rows_in_smallest_piece(self) -> int:
        """About how many distinct rows the answer's smallest piece has."""
        shares = [vote.smallest_piece for vote in self.agreeing if vote.smallest_piece is not None]
        return round(self.region.n_distinct * (statistics.median(shares) if shares else 1 / self.betti[0]))

    @property
    def is_sheet(self) -> bool:
        """Whether the region is a thin curve or surface with no loop and no void. It may be rolled up."""
        return not any(self.betti[1:]) and not self.is_blob

    @property
    def is_blob(self) -> bool:
        """Whether the region has no loop, no void, and no thin shape."""
        is_thin = not self.region.is_tiny and self.region.thickness.is_curve_or_surface()
        return not is_thin and not any(self.betti[1:])

    def dimension(self) -> int:
        """The dimension of the region's shape: the lowest that its rows are thin in and its answer fits."""
        if self.region.is_tiny:
            return 1
        _, loops, voids = self.betti
        thin_dim = self.region.thickness.lowest_thin_dim()
        if voids:
            return 2
        if loops and thin_dim not in (1, 2):
            return 1 if any(vote.is_curve for vote in self.agreeing) else 2
        return thin_dim or self._dimension_of_a_blob()

    def _dimension_of_a_blob(self) -> int:
        variances = torch.linalg.svdvals(self.region.points[:SAMPLE_ROWS]).square()
        n_too_few = int((variances.cumsum(0) < _BLOB_VARIANCE * variances.sum()).sum())
        return min(n_too_few + 1, MOST_DIMENSIONS + 1)


def _margin(votes: Sequence[Vote], betti: Betti) -> float:
    return support(votes).get(betti, 0.0) / BELIEVED


def _is_plainly_a_closed_surface(votes: Sequence[Vote]) -> bool:
    betti = winner(votes)
    return is_closed(betti, 2) and _margin(votes, betti) >= _PLAIN_MARGIN


def total_betti(surveys: Sequence[Survey]) -> Betti:
    """The Betti numbers of all the regions together."""
    pieces, loops, voids = (sum(survey.betti[dim] for survey in surveys) for dim in range(3))
    return pieces, loops, voids

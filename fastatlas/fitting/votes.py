"""From what many covers show to one answer.

A cover that is too coarse misses features, and so does one that is too fine for its rows. Chance adds
features, but seldom the same ones twice. So of the answers that several covers agree on, the one with most
features wins.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fastatlas.geometry import Cover
from fastatlas.topology.persistence import Betti

# An answer is believed if the clarities of its votes add up to this. Less would find features that few covers
# resolve, and let chance through more often.
BELIEVED = 1.4
DOUBTED = 1.0  # a rival answer casts doubt with this much. Less would let one stray cover do so
# More voids than pieces are believed only if this many of the finest covers all show them.
_FINEST = 3


class Vote(NamedTuple):
    """One cover's answer."""

    betti: Betti
    clarity: float  # from 0 to 1
    cover: Cover
    is_curve: bool  # whether its charts follow each other in single file
    smallest_piece: float | None = None  # its share of the rows, if the cover measured that

    @property
    def n_charts(self) -> int:
        return len(self.cover.centres)


def is_closed(betti: Betti, dim: int) -> bool:
    """Whether these are the Betti numbers of closed curves (`dim` 1), or of closed two-sided surfaces (2)."""
    pieces, loops, voids = betti
    if dim == 1:
        return loops == pieces and voids == 0
    return dim == 2 and voids == pieces and loops % 2 == 0


def without_pinched_voids(ladder: Sequence[Vote]) -> list[Vote]:
    """The votes of a ladder, coarsest first, with at most one void for each piece unless the finest insist.

    A connected surface has at most one void, unless it touches itself. But where it narrows to less than a
    chart, as at a neck or a wrist, a cover pinches it and splits the void. Each resolution pinches other
    places.
    """
    finest = {vote.betti for vote in ladder[-_FINEST:]}
    confirmed = finest if len(finest) == 1 else set()
    votes = []
    for vote in ladder:
        pieces, loops, voids = vote.betti
        votes.append(
            vote if vote.betti in confirmed else vote._replace(betti=(pieces, loops, min(voids, pieces)))
        )
    return votes


def support(votes: Sequence[Vote]) -> dict[Betti, float]:
    """For each answer, the sum of the clarities of its votes."""
    sums: dict[Betti, float] = defaultdict(float)
    for vote in votes:
        sums[vote.betti] += vote.clarity
    return dict(sums)


def winner(votes: Sequence[Vote]) -> Betti:
    """The believed answer with most features, or else the best supported. No votes give (1, 0, 0)."""
    sums = support(votes)
    believed = [betti for betti in sums if sums[betti] >= BELIEVED]
    if believed:
        return max(believed, key=lambda betti: (sum(betti), sums[betti]))
    return max(sums, key=lambda betti: sums[betti], default=(1, 0, 0))

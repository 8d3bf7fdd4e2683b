"""From what the resamples show to one answer, and the reasons to doubt it."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from fastatlas.geometry.denoising import THIN
from fastatlas.topology.plateaus import Betti, Plateau

_SURE_MARGIN = 1.5


class Verdict:
    """The commonest of the resamples' `answers`. One that was too dense to read is None."""

    def __init__(self, answers: Sequence[Plateau | None]) -> None:
        self.answers = answers
        votes = Counter(answer.betti for answer in answers if answer)
        # Noise fills a shape in far more often than it shows the same feature twice, so ties go to more.
        self.betti = max(votes, key=lambda betti: (votes[betti], sum(betti)), default=(1, 0, 0))

    def support(self, betti: Betti) -> tuple[int, float]:
        """How many resamples gave `betti`, and their median margin."""
        margins = [answer.margin for answer in self.answers if answer and answer.betti == betti]
        return len(margins), statistics.median(margins or [0.0])

    def doubts(self, chart_dim: int, thickness: float) -> Iterator[str]:
        n_agreeing, margin = self.support(self.betti)
        if n_agreeing < len(self.answers):
            others = ", ".join(sorted({str(each.betti) for each in self.answers if each} - {str(self.betti)}))
            yield (
                f"Only {n_agreeing} of {len(self.answers)} resamples give {self.betti}; the others "
                f"{f'give {others}' if others else 'are too dense to read'}. More rows or less noise "
                "would settle it."
            )
        elif margin < _SURE_MARGIN:
            yield (
                f"{self.betti} lasts only {margin:.1f} times as long as chance can make an answer last. "
                "More rows or less noise would settle it."
            )
        # Agreement cannot see a bias that all resamples share. Noise fills holes and joins what passes close
        # by, and neither leaves a closed curve or surface of the stated dimension.
        pieces, loops, voids = self.betti
        closed = {1: (loops, voids) == (pieces, 0), 2: voids == pieces and loops % 2 == 0}
        if thickness >= THIN and not closed.get(chart_dim):
            yield (
                f"The rows spread too far from any {chart_dim}-dimensional shape to be sure of {self.betti}: "
                "noise this thick can hide a loop or void, and join parts that are close. Check chart_dim."
            )

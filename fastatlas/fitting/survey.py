"""Several untrained covers of the same data, and the Betti numbers that they agree on.

As the threshold falls, a nerve first closes the holes between its own cells, then shows the data's shape,
then fills the data's holes too, smallest first. The shape is therefore the first answer that lasts.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from fastatlas.fitting.covers import EvenCovers, filtration
from fastatlas.fitting.dataset import Dataset
from fastatlas.fitting.neighbours import gap_fillers
from fastatlas.layer import AtlasAutoencoder
from fastatlas.topology.persistence import Integers
from fastatlas.topology.reading import Betti, thresholds

# Lengths below count these thresholds. From one to the next, -log tau grows by 6%.
TAUS = thresholds((math.exp(-18.5), math.exp(-1)), 51)
_SIZES = (0.75, 0.9, 1.05, 1.2)  # of the covers, around the number of charts that the data can bear
_LASTING = 5.5
_LASTING_VOID = 2.5  # chance punches holes in a surface, but hardly ever seals a void
_LASTING_PUNCTURE = 10
_CERTAIN = 7.5
_RIVAL = 4


@dataclass(frozen=True)
class Answer:
    """Betti numbers, where in `TAUS` they first tend to hold, and for how long in each cover."""

    betti: Betti
    start: float
    lengths: Integers

    @property
    def length(self) -> float:
        return float(self.lengths.mean())


def list_answers(curves: Integers) -> list[Answer]:
    """The answers in `curves` [covers, thresholds, 3], in order of appearance."""
    answers = []
    for b0, b1, b2 in np.unique(curves.reshape(-1, 3), axis=0).tolist():
        holds = (curves == (b0, b1, b2)).all(axis=2)
        answers.append(Answer((b0, b1, b2), float(np.quantile(holds.nonzero()[1], 0.15)), holds.sum(axis=1)))
    return sorted(answers, key=lambda answer: answer.start)


def first_lasting(answers: list[Answer]) -> Answer:
    """The first answer that lasts too long to be chance or, if none does, the one that lasts longest."""
    for position, answer in enumerate(answers):
        b0, b1, b2 = answer.betti
        later = [other for other in answers[position + 1 :] if other.length >= _LASTING_VOID]
        if any(other.betti == (b0, b1, b2 + 1) and other.length > answer.length / 2 for other in later[:1]):
            needed = _LASTING_PUNCTURE  # a closed surface with one last hole in it looks like this
        elif later and all(other.betti[2] < b2 and other.betti[1] < b1 for other in later[-1:]):
            needed = _LASTING_VOID
        else:
            needed = _LASTING
        if answer.length >= needed and np.count_nonzero(answer.lengths) > len(answer.lengths) / 2:
            return answer
    return max(answers, key=lambda answer: answer.length)


class Survey:
    """`covers` come from `maker`, with different seeds and numbers of charts, and `betti` is their verdict."""

    def __init__(self, dataset: Dataset, chart_dim: int, backend: str, rng: np.random.Generator) -> None:
        neighbours, inliers = dataset.neighbours, dataset.inliers
        fillers = gap_fillers(neighbours, inliers)
        rows = neighbours.rows[inliers]
        spacing = float(neighbours.distances[inliers, -1].quantile(0.98))
        self.maker = EvenCovers(
            torch.cat([rows, fillers]), chart_dim, spacing, min(len(rows) / 5.5, 24 * len(rows) ** 0.25)
        )
        self.covers = [
            self.maker.draw(math.ceil(size * self.maker.n_charts), int(rng.integers(2**62)))
            for size in _SIZES
        ]
        witnesses = torch.cat([dataset.in_frame(dataset.witnesses), fillers])
        self.found = [
            filtration(witnesses, cover, TAUS[-1], backend, None).persistence for cover in self.covers
        ]
        self._answers = list_answers(np.stack([each.betti(TAUS) for each in self.found]))
        self.verdict = first_lasting(self._answers)
        self.betti = self.verdict.betti

    def doubts_about(self, betti: Betti, layer: AtlasAutoencoder) -> list[str]:
        return [] if betti == self.betti else ["differs"]

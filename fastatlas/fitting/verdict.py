"""From the barcodes of several covers to one answer, and the reasons to doubt it.

As the threshold falls, a nerve first closes the holes between its own cells, then shows the data's shape,
then fills the data's holes too, smallest first. The shape is therefore the first answer that lasts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from fastatlas.topology.persistence import Integers, Persistence
from fastatlas.topology.reading import Betti, thresholds

TAUS = thresholds((math.exp(-18.5), math.exp(-1)), 51)
_STEP = math.log(18.5) / 50

# Lengths, in steps of TAUS. Lower ones see smaller features, and take more chance gaps for features.
_FLEETING = 1.5
_BRIEF = 2.5
_RIVAL = 4
_LASTING = 5.5
_CERTAIN = 7
_LASTING_PUNCTURE = 10
_LASTING_CURVE = 14
_LATE = 8
_LASTING_BRIDGE = 17
_SUSPICIOUS_BAR = 15
_REAL_BAR = 22


@dataclass(frozen=True)
class Answer:
    """Betti numbers, where in `TAUS` they tend to start holding, and for how long in each cover."""

    betti: Betti
    start: float
    lengths: Integers
    length: float  # the mean


def judge(covers: Sequence[Persistence], chart_dim: int) -> tuple[Answer, list[str]]:
    """The covers' answer, and the doubts about it. With no doubts it is reliable."""
    answers = _answers(np.stack([cover.betti(TAUS) for cover in covers]))
    verdict = _first_lasting(answers, chart_dim)
    earlier = [answer for answer in answers if answer.start < verdict.start and answer.length >= _BRIEF]
    dismissed = _longest_dismissed_bar(covers, verdict)
    if dismissed >= _REAL_BAR and earlier:
        verdict = earlier.pop()
    bridged = chart_dim > 1 and verdict.length < _LASTING_BRIDGE and _loop_delay(covers, verdict) >= _LATE
    if bridged:
        b0, b1, b2 = verdict.betti
        unbridged = [
            each for each in answers if each.betti == (b0, b1 - 1, b2) and each.start <= verdict.start
        ]
        verdict = unbridged[-1] if unbridged else verdict

    rivals = [answer for answer in earlier if answer.length >= max(_RIVAL, verdict.length / 2.5)]
    # On a curve, chance makes no loops of any length.
    suspicious = _REAL_BAR if any(verdict.betti[1:]) else _SUSPICIOUS_BAR if chart_dim > 1 else _BRIEF
    doubts = []
    blob = verdict.betti == (1, 0, 0) and all(cover.cone > TAUS[-1] for cover in covers)
    if not blob and not all(cover.covers(_tau(verdict.start + _CERTAIN), TAUS[0]) for cover in covers):
        doubts.append("The covers' nerves are too dense to read. The data has too many dimensions for them.")
    elif verdict.length < _CERTAIN or verdict.lengths.min() < _BRIEF:
        doubts.append(
            f"Independent covers give {verdict.betti} only over a short range of thresholds, or not all of "
            "them do. More rows or less noise would settle it."
        )
    elif bridged:
        doubts.append(
            "A loop closes only across a gap, as between two close sheets. More rows would tell whether the "
            "gap is real."
        )
    elif rivals:
        doubts.append(
            f"Independent covers give {rivals[-1].betti} at a finer scale and {verdict.betti} at a coarser "
            "one. More rows would tell a small feature from a gap in the sample."
        )
    elif dismissed >= suspicious:
        doubts.append(
            "A loop or void lasts long but never stands clear of the noise, so it was not counted. Look at "
            "the barcode. More rows or less noise would settle it."
        )
    return verdict, doubts


def _answers(curves: Integers) -> list[Answer]:
    """The answers in `curves` [covers, thresholds, 3], in order of appearance. One that returns is new."""
    answers = []
    for b0, b1, b2 in np.unique(curves.reshape(-1, 3), axis=0).tolist():
        holds = (curves == (b0, b1, b2)).all(axis=2)
        for (stretch,) in ndimage.find_objects(ndimage.label(holds.any(axis=0))[0]):
            lengths = holds[:, stretch].sum(axis=1)
            if lengths.mean() >= _FLEETING or stretch.stop == len(TAUS):
                start = stretch.start + float(np.quantile(holds[:, stretch].nonzero()[1], 0.15))
                answers.append(Answer((b0, b1, b2), start, lengths, float(lengths.mean())))
    return sorted(answers, key=lambda answer: answer.start)


def _first_lasting(answers: list[Answer], chart_dim: int) -> Answer:
    """The first answer that lasts too long to be chance or, if none does, the one that lasts longest."""
    for position, answer in enumerate(answers):
        b0, b1, b2 = answer.betti
        later = [other for other in answers[position + 1 :] if other.length >= _BRIEF]
        if chart_dim == 1:  # one gap is enough to cut a curve
            needed: float = _LASTING_CURVE
        elif later and later[0].betti == (b0, b1, b2 + 1) and later[0].length > answer.length / 2:
            needed = _LASTING_PUNCTURE  # a closed surface with one last hole in it looks like this
        elif later and later[-1].betti[2] < b2 and later[-1].betti[1] < b1:
            needed = _BRIEF  # chance punches holes in a surface, but hardly ever seals a void
        else:
            needed = _LASTING
        if answer.length >= needed and 2 * np.count_nonzero(answer.lengths) > len(answer.lengths):
            return answer
    return max(answers, key=lambda answer: answer.length)


def _tau(position: float) -> float:
    return float(TAUS[min(int(position), len(TAUS) - 1)])


def _loop_delay(covers: Sequence[Persistence], verdict: Answer) -> float:
    """How long after the cells have joined up the verdict's last loop closes, in a typical cover.

    The loops of a surface are there as soon as its cells are joined. One that bridges two sheets comes later.
    """
    tau = _tau(verdict.start + verdict.length / 2)
    delays = []
    for cover in covers:
        joins, loops = cover.bars[0][:, 1], cover.bars[1]
        joined = joins[joins > tau].min(initial=TAUS[0])
        closed = loops[(loops[:, 0] > tau) & (loops[:, 1] <= tau), 0].min(initial=joined)
        delays.append(math.log(math.log(closed) / math.log(joined)) / _STEP)
    return float(np.median(delays))


def _longest_dismissed_bar(covers: Sequence[Persistence], verdict: Answer) -> float:
    """The length, in a typical cover, of the longest loop or void that is gone once the verdict holds."""
    tau = _tau(verdict.start + min(verdict.length / 2, _RIVAL))
    longest = []
    for cover in covers:
        bars = np.concatenate(cover.bars[1:])
        births, deaths = np.log(np.minimum(bars[bars[:, 1] >= tau], TAUS[0])).T
        longest.append(np.log(deaths / births).max(initial=0) / _STEP)
    return float(np.median(longest))

"""Telling the data's shape from chance, in the barcode of a soft gate.

As the threshold falls, a nerve first closes the holes between its own charts, then shows the data's shape,
then fills the data's holes too, smallest first. The shape is the first answer that *outlasts chance*: it
stays the same over a wider range of thresholds than noise would give.

Two charts overlap by about erfc of their distance. Lengths here are logarithms of ratios of such distances,
so they depend neither on the data's units nor on the gate's temperature.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import erfc, erfcinv

from fastatlas.topology.persistence import Betti, Floats, Persistence

Window = tuple[float, float]

FLOOR = 1e-8  # lower thresholds change no answer, and cost as much again
_STEP = 0.01
_LENGTHS = np.arange(0, np.log(5), _STEP)  # from the distance between neighbours
_USUAL_OVERLAPS = (1e-3, 0.45)  # of neighbours: outside these, erfc is no guide to a distance
# The null: how long chance keeps up a wrong answer on a surface and on a curve, which one gap can cut. They
# are told apart by how much further a chart's fourth neighbour is than its second.
_CHANCE = (0.19, 0.32)
_FOURTH_NEIGHBOUR = (0.2, 0.6)
_CHANCE_VOID = 0.22  # chance punches holes in a surface, but seals no void for longer than this
_FLEETING = 0.025


class Plateau(NamedTuple):
    """An answer, the thresholds at which it holds, and how many times longer than chance it lasts."""

    betti: Betti
    window: Window
    margin: float


def neighbour_overlaps(relative: Floats) -> tuple[float, float]:
    """How much a typical chart overlaps its second and its fourth neighbour, given `relative` [m, m]."""
    strongest = -np.partition(-np.pad(relative, ((0, 0), (0, 5))), (2, 4), axis=1)[:, [2, 4]]
    second, fourth = np.median(strongest, axis=0) if len(relative) else (0, 0)
    return float(second), float(fourth)


def is_curve(overlaps: tuple[float, float]) -> bool:
    """Whether charts with these `neighbour_overlaps` lie along a curve, not on a surface or in a solid."""
    second = erfcinv(np.clip(overlaps[0], *_USUAL_OVERLAPS))
    fourth = erfcinv(max(overlaps[1], FLOOR))
    return bool(fourth > second * np.exp(np.mean(_FOURTH_NEIGHBOUR)))


def first_lasting(persistence: Persistence, overlaps: tuple[float, float]) -> Plateau | None:
    """The first answer that outlasts chance or, if none does, the longest. None if too dense to say."""
    unit = erfcinv(np.clip(overlaps[0], *_USUAL_OVERLAPS))

    def length_of(tau: Floats | float) -> Floats:
        return np.asarray(np.log(np.maximum(erfcinv(np.maximum(tau, FLOOR)) / unit, 1)))

    taus = np.maximum(erfc(unit * np.exp(_LENGTHS)), FLOOR)
    readable = np.array([persistence.covers(tau, tau) for tau in taus])
    curve = np.where(readable[:, None], persistence.betti(taus), -1)
    edges = np.flatnonzero(np.r_[True, (curve[1:] != curve[:-1]).any(axis=1), True])
    runs = [(tuple(curve[a].tolist()), a, b) for a, b in pairwise(edges.tolist()) if readable[a]]
    lengths = [_STEP * (stop - start) for _, start, stop in runs]
    chance = float(np.interp(length_of(overlaps[1]), _FOURTH_NEIGHBOUR, _CHANCE))

    def plateau(position: int) -> Plateau:
        betti, start, stop = runs[position]
        seen = np.count_nonzero(taus[start:stop] >= persistence.cone)  # past that, nothing could have shown
        return Plateau(betti, (float(taus[stop - 1]), float(taus[start])), float(_STEP * seen / chance))

    def lasts(position: int) -> bool:
        (b0, b1, b2), start, _ = runs[position]
        length, later = lengths[position], range(position + 1, len(runs))
        following = next((other for other in later if lengths[other] >= chance / 2), None)
        if following and runs[following][0] == (b0, b1, b2 + 1) and lengths[following] >= length / 2:
            return length >= 2 * chance  # a closed surface with one last hole in it looks like this
        if b2 and length >= _FLEETING and (not later or runs[position + 1][0][2] <= b2 + 1):
            voids = persistence.bars[2]
            births, deaths = voids[(voids[:, 0] > taus[start]) & (voids[:, 1] <= taus[start])].T
            if (length_of(deaths) - length_of(births) >= _CHANCE_VOID).all():
                return True
        return length >= chance

    first = next(filter(lasts, range(len(runs))), None)
    if first is None and readable.mean() < 0.5:
        return None
    return plateau(int(np.argmax(lengths)) if first is None else first)

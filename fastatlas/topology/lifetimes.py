"""Counting the features of one cover that outlive chance, given the distances between its charts.

Join the charts that are nearer than some distance, and let that distance grow. Pieces, loops and voids are
born and die. A feature's *lifetime* is the distance at which it dies over that at which it was born.
Distances are in units of the spacing between charts, and a birth before 1 counts as 1.

The gaps between neighbouring charts make many short-lived features. They are told from the data's own by a
threshold, which goes into the widest gap between the lifetimes.
"""

from typing import NamedTuple

import numpy as np

from fastatlas.topology.persistence import FIELD, Betti, Floats, flag_persistence

# The charts are joined up to this distance. Farther would cost more, and every threshold lies well within it.
_FARTHEST = 4.0
# The share of `flag_persistence`'s usual effort that one cover gets, since a fit reads many.
_EFFORT = 0.2
# A cover that is too dense to read up to this distance cannot show a loop.
_LEAST_READABLE = 1.8

# For pieces, loops and voids. Chance nearly always gives a lifetime as long as the first number, and hardly
# ever one as long as the second. They hold for 100 charts with many rows each.
_THRESHOLD_RANGES = ((1.55, 2.4), (1.55, 2.25), (1.11, 1.4))
# Among m charts, chance has more tries. Both numbers grow as this power of m.
_POWERS_OF_CHARTS = (0.02, 0.03, 0.015)
# With under `_AMPLE_ROWS` in a chart, chance gaps between rows open holes. Both grow as this power of the
# shortage.
_POWERS_OF_SHORTAGE = (0.08, 0.08, 0.0)
_AMPLE_ROWS = 16
# A feature that is born later than this was made by joining charts across a gap in the data.
_LATEST_BIRTHS = (np.inf, 1.7, 2.6)


class Count(NamedTuple):
    """A cover's Betti numbers, and how clear they are.

    `clarity` is the share of the plausible thresholds that give them, in the dimension where that is least.
    """

    betti: Betti
    clarity: float


def lasting_features(distances: Floats, rows_per_chart: float) -> Count | None:
    """Count the features of charts at `distances` [m, m]. None if their nerve is too dense to read."""
    bars = _bars(distances)
    return None if bars is None else count_lasting(bars, len(distances), rows_per_chart)


def _bars(distances: Floats) -> list[Floats] | None:
    """For pieces, loops and voids, the distances [n, 2] at which each feature is born and dies."""
    persistence = flag_persistence(np.exp(-distances), np.exp(-_FARTHEST), FIELD, _EFFORT)
    if -np.log(persistence.floor) < _LEAST_READABLE:
        return None
    # A feature that is still alive where the reading stopped is known to live only that long.
    bars = [-np.log(np.maximum(each, persistence.floor)) for each in persistence.bars]
    bars[0][0, 1] = np.inf  # but one piece never dies
    return bars


def count_lasting(bars: list[Floats], n_charts: int, rows_per_chart: float) -> Count:
    """The count of the features in `bars` that outlive chance."""
    shortage = max(_AMPLE_ROWS / rows_per_chart, 1)
    counts, clarities = [], []
    for dim, (births, deaths) in enumerate(each.T for each in bars):
        lifetimes = (deaths / np.maximum(births, 1))[births < _LATEST_BIRTHS[dim]]
        growth = (n_charts / 100) ** _POWERS_OF_CHARTS[dim] * shortage ** _POWERS_OF_SHORTAGE[dim]
        low, high = growth * np.array(_THRESHOLD_RANGES[dim])
        falling = np.r_[high, np.sort(lifetimes.clip(low, high))[::-1], low]
        gaps = np.log(falling[:-1] / falling[1:])  # gaps[j] has j lifetimes above it
        counts.append(int(gaps.argmax()))
        clarities.append(float(gaps.max() / np.log(high / low)))
    pieces, loops, voids = counts
    return Count((pieces, loops, voids), min(clarities))

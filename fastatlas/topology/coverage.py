"""Whether an overlap matrix W was measured on rows from only a part of its atlas.

That happens when rows come in order and the tracker has forgotten the early ones, or when W is one rank's.
The charts without rows then look dead, and the live ones show the shape of that part. But an atlas may also
have charts that really are dead. Those are told apart by being few, and by leaving no gap.
"""

import numpy as np

from fastatlas.topology.persistence import Betti, Floats, Integers

# More dead charts than this share could hide a whole piece. Less would doubt more sound readings.
_MOST_DEAD = 0.3
# The least share of its weight that a chart has in common with a neighbour: if both hold rows, and if only it
# does. A chart that is far from all rows has none.
_NEIGHBOURING, _BORDERING = 1e-4, 1e-15


def why_partial(overlaps: Floats, charts: Integers, betti: Betti, is_curve: bool) -> str | None:
    """The sign that `overlaps` [m, m] covers only part of the atlas, or None if there is none.

    Args:
        overlaps: W.
        charts: the live charts, which were read.
        betti: what they read.
        is_curve: whether they form a curve, and not a surface or a solid.
    """
    live = np.isin(np.arange(len(overlaps)), charts)
    dead = ~live
    if dead.mean() > _MOST_DEAD:
        return f"{dead.sum()} of {len(dead)} charts hold almost no rows"

    mass = overlaps.diagonal()
    with_live = overlaps[np.ix_(dead, live)]
    # A chart that never wins a row shares all its weight with the winners. One that keeps most of it to
    # itself has had rows of its own. Alone it holds outliers; with others like it, a region that has faded.
    had_rows = np.flatnonzero(dead)[with_live.sum(1) < mass[dead] / 2]
    touching = overlaps[np.ix_(had_rows, had_rows)] > _NEIGHBOURING * mass[had_rows, None]
    if (n_faded := np.count_nonzero(touching.sum(1) > 1)) > 1:
        return f"the rows of {n_faded} neighbouring charts have almost no weight in it"

    b0, b1, b2 = betti
    is_closed = (b1 if is_curve else b2) >= b0  # then the shape has no edge at which it could go on
    borders_on_rows = (with_live > _BORDERING * mass[live]).any(1)
    if borders_on_rows.any() and not is_closed:
        return "the rows stop at an edge, and the charts go on beyond it"
    return None

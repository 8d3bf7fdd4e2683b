"""Read Betti numbers from an overlap matrix, without having to pick a threshold."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from fastatlas import _checks
from fastatlas.topology.coverage import why_partial
from fastatlas.topology.matrix import as_overlap_matrix
from fastatlas.topology.nerve import Nerve
from fastatlas.topology.persistence import FIELD, Betti, Floats, Integers, Persistence, flag_persistence
from fastatlas.topology.plateaus import Plateau, Window, first_lasting, is_curve, neighbour_overlaps

DEFAULT_WINDOW = (1e-6, 1e-3)
_SHARP = 0.09  # the most that neighbours overlap under a gate that suits the default window
_LARGEST_FIELD = 46337  # GUDHI's
SMALLEST_TAU = 1e-12
_LARGEST_TAU = 0.7
DEAD_MASS = 0.05  # of an even share
_WINDOW_SAMPLES = 41
_CURVE_SAMPLES = 200


class BettiCurve(NamedTuple):
    """The Betti numbers [K, 3] at each of the falling thresholds tau [K]."""

    tau: Floats
    betti: Integers


@dataclasses.dataclass(frozen=True, eq=False)
class Topology:
    """What an overlap matrix says about the data's shape.

    Every threshold here applies to the relative overlaps r_ij = w_ij / min(w_ii, w_jj) of the live charts.

    Attributes:
        betti: the numbers of pieces, loops and voids. From `read_topology`, the commonest answer in the
            window. From `fit`, the answer of its covers, which the layer's W gives too unless `warnings`
            says otherwise.
        reliable: whether `fit` found no reason for doubt. From `read_topology` it is False if W covers
            only part of the atlas, and otherwise None: a single matrix cannot confirm itself.
        warnings: what is doubtful, and what to change.
        relative_tau: a threshold in the window at which the nerve has the window's commonest answer.
        window: the (low, high) range of thresholds that was read.
        agreement: the share of the window that gives that answer. It is not a confidence.
        charts: the live charts' numbers, ascending. A chart is live if it has 5% of an even share of W.
        barcode: for each dimension 0 to 2, an array [n, 2] of (birth, death) thresholds, longest bar first.
            A class lives for birth > tau >= death, and death is 0 if it outlives the curve.
        curve: the Betti numbers over the thresholds.
        nerve: the complex at `relative_tau`, in the layer's own chart numbers.
        n_agreeing: how many of `fit`'s covers gave `betti`. None from `read_topology`.
        n_resamples: how many covers voted. Coarse ones miss small features, so some dissent is usual.
        margin: the evidence for `betti` over the most that chance gives, so 1 is marginal. From `fit` the
            evidence is the covers' votes, in the piece where they are weakest. From `read_topology` it is
            how long the answer lasts, or None if a fixed window was read.

    Example:
        >>> neighbours = torch.eye(12).roll(1, 0) + torch.eye(12).roll(-1, 0)  # twelve charts in a ring
        >>> topology = fastatlas.read_topology(torch.eye(12) + 0.05 * neighbours)
        >>> topology.betti, len(topology.nerve.edges), topology.reliable
        ((1, 1, 0), 12, None)
    """

    betti: Betti
    reliable: bool | None
    warnings: tuple[str, ...]
    relative_tau: float
    window: Window
    agreement: float
    charts: Integers = dataclasses.field(repr=False)
    barcode: tuple[Floats, Floats, Floats] = dataclasses.field(repr=False)
    curve: BettiCurve = dataclasses.field(repr=False)
    nerve: Nerve = dataclasses.field(repr=False)
    n_agreeing: int | None = None
    n_resamples: int | None = None
    margin: float | None = None


def read_topology(W: Tensor | ArrayLike, *, window: Window | None = None, field: int = FIELD) -> Topology:
    """Read (b0, b1, b2) from the overlaps W [m, m], as the commonest answer over a range of thresholds.

    Args:
        W: as from `layer.overlap.compute()`.
        window: that range, as (low, high). By default (1e-6, 1e-3) for a sharp gate, and for a soft one
            the range of the first answer that outlasts chance.
        field: the prime that homology is computed modulo. With 2, a Klein bottle reads (1, 2, 1).

    Returns:
        A `Topology`. If W covers only part of the atlas, its `reliable` is False, and its `warnings` say so.

    Example:
        >>> neighbours = torch.eye(12).roll(1, 0) + torch.eye(12).roll(-1, 0)  # twelve charts in a ring
        >>> fastatlas.read_topology(torch.eye(12) + 0.05 * neighbours).betti
        (1, 1, 0)
    """
    _checks.positive_int("field", field)
    if not 2 <= field <= _LARGEST_FIELD or any(field % k == 0 for k in range(2, math.isqrt(field) + 1)):
        raise ValueError(f"field must be a prime from 2 to {_LARGEST_FIELD}, got {field}")
    floor = SMALLEST_TAU
    if window is not None:
        if np.shape(window) != (2,) or not 0 < window[0] <= window[1] < 1:
            raise ValueError(f"window must be (low, high) with 0 < low <= high < 1, got {window!r}")
        window = float(window[0]), float(window[1])
        floor = min(window[0], floor)
    filtration = Filtration(W, floor, field)
    return filtration.doubt_if_partial(filtration.read(window), W)


def thresholds(window: Window, count: int) -> Floats:
    """Falling, and geometric in -log tau, which a distance gate makes proportional to a squared length."""
    low, high = window
    return np.clip(np.exp(-np.geomspace(-np.log(high), -np.log(low), count)), low, high)


class Filtration:
    """The nerves of one overlap matrix at every relative threshold down to `floor`."""

    def __init__(self, W: Tensor | ArrayLike, floor: float = SMALLEST_TAU, field: int = FIELD) -> None:
        overlaps = as_overlap_matrix(W)
        mass = overlaps.diagonal()
        live = (mass > 0) & (mass >= DEAD_MASS * mass.mean())
        divisor = np.where(live, mass, np.inf)
        overlaps /= np.minimum.outer(divisor, divisor)
        self.relative = np.minimum(overlaps, 1, out=overlaps)
        self.charts = np.flatnonzero(live)
        among_live = self.relative[np.ix_(live, live)]
        self.persistence: Persistence = flag_persistence(among_live, floor, field)
        self._floor, self._overlaps = floor, neighbour_overlaps(among_live)

    def plateau(self) -> Plateau | None:
        return first_lasting(self.persistence, self._overlaps)

    def read(self, window: Window | None = None, insist: bool = False) -> Topology:
        """Read the nerve in the `window`, or by default in one that suits it.

        `insist` is for a caller whose user chose neither the window nor the charts. It reads a nerve that is
        too dense as near to the window as can be afforded, and gives no advice about either.
        """
        persistence = self.persistence
        suits_default = self._overlaps[0] <= _SHARP and persistence.covers(*DEFAULT_WINDOW)
        plateau = None if window or suits_default else self.plateau()
        window = window or (plateau.window if plateau else DEFAULT_WINDOW)
        if insist and not persistence.covers(*window):
            floor = min(persistence.floor, float(np.nextafter(1, 0)))
            window = floor, max(floor, window[1])
        elif not persistence.covers(*window):
            raise ValueError(
                f"W's nerve is too dense to read below a relative threshold of {persistence.floor:.3g}, and "
                f"the window reaches {window[0]:.3g}; use a higher window, a sharper gate or fewer charts"
            )
        tau = thresholds(window, _WINDOW_SAMPLES)
        readings = persistence.betti(tau)
        options, counts = np.unique(readings, axis=0, return_counts=True)
        commonest = options[counts.argmax()]
        matching = tau[(readings == commonest).all(axis=1)]
        relative_tau, agreement = float(matching[len(matching) // 2]), len(matching) / len(tau)

        complete = persistence.covers(self._floor, _LARGEST_TAU)
        lowest = self._floor if complete else persistence.floor
        curve_tau = thresholds((lowest, max(_LARGEST_TAU, window[1], lowest)), _CURVE_SAMPLES)
        b0, b1, b2 = commonest.tolist()
        return Topology(
            betti=(b0, b1, b2),
            reliable=None,
            warnings=(*self._warnings(window), *([] if insist else self._advice(window, agreement))),
            relative_tau=relative_tau,
            window=(float(window[0]), float(window[1])),
            agreement=agreement,
            charts=self.charts,
            barcode=persistence.bars,
            curve=BettiCurve(curve_tau, persistence.betti(curve_tau)),
            nerve=Nerve(self.relative, relative_tau, charts=self.charts),
            margin=plateau.margin if plateau else None,
        )

    def doubt_if_partial(self, topology: Topology, W: Tensor | ArrayLike) -> Topology:
        """`topology`, which was read from W, marked as unreliable if W covers only part of the atlas."""
        if len(self.charts) in (0, len(self.relative)):  # an empty W shows no shape, and has its own warning
            return topology
        sign = why_partial(as_overlap_matrix(W), self.charts, topology.betti, is_curve(self._overlaps))
        if sign is None:
            return topology
        warning = (
            f"W covers only part of the atlas: {sign}. The rows may have come in order, or be one rank's "
            "share. Track a shuffled pass over all of them, and join ranks with compute(sync=True). If the "
            "data has left those charts for good, revive them."
        )
        return dataclasses.replace(topology, reliable=False, warnings=(*topology.warnings, warning))

    def _warnings(self, window: Window) -> Iterator[str]:
        n_charts, n_live = len(self.relative), len(self.charts)
        if n_live == 0:
            yield "W is zero: no rows were tracked. Run the layer in training mode with tracking on."
            return
        if n_live < n_charts:
            yield f"{n_charts - n_live} of {n_charts} charts hold almost no rows and were left out."
        if not self.persistence.covers(max(window[0] / 100, self._floor), _LARGEST_TAU):
            yield f"The nerve is dense, so the barcode stops at {self.persistence.floor:.3g}."

    def _advice(self, window: Window, agreement: float) -> Iterator[str]:
        if len(self.charts) and self.persistence.cone > window[1]:
            yield (
                "One chart overlaps all the others, so the nerve can show no loop or void. If you expect "
                "some, check that the charts were placed on the data, and use more of them."
            )
        if agreement < 0.5:
            yield (
                f"The answer holds over only {agreement:.0%} of the window. Look at the barcode, and move "
                "the window to where its long bars stand alone."
            )

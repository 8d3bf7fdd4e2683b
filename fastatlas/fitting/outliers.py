"""The rows that a fit sets aside, and whether their positions mean anything to the user."""

from array import array

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastatlas.fitting.loaders import TracedLoader
from fastatlas.fitting.source import Sample

_PROBES = 256  # rows that are looked for again: more would notice a slighter shuffle
_SAME_ROW = 1e-2  # of the data's radius, which allows for a model's rounding
_FOUND_AGAIN = 0.9  # of the outliers, where fresh noise moves a few across the border


class Outliers:
    """Collects the outliers of a pass over the data, and compares its order with an earlier `sample`'s.

    `inside` [n] flags the sample's inliers, and `radius` is the data's. `loader` is that of the `Source`.
    """

    def __init__(self, sample: Sample, inside: Tensor, radius: float, loader: TracedLoader | None) -> None:
        self._probes = Sample(sample.rows[:_PROBES].clone(), sample.positions[:_PROBES])
        self._earlier = sample.positions[~inside.cpu().numpy()]
        self._radius, self._loader = radius, loader
        self._positions = array("q")
        self._rows_repeat = True

    def __len__(self) -> int:
        return len(self._positions)

    def add(self, batch: Tensor, inside: Tensor, start: int) -> None:
        """Take the pass's next `batch` [n, D], whose first row has the position `start`."""
        self._positions.extend((start + (~inside).nonzero()[:, 0]).tolist())
        places = torch.from_numpy(self._probes.positions - start).to(batch.device)
        here = (places >= 0) & (places < len(batch))
        moved = (batch[places[here]] - self._probes.rows[here]).norm(dim=1)
        self._rows_repeat &= bool((moved <= _SAME_ROW * self._radius).all())

    def positions(self) -> NDArray[np.int64] | None:
        """In ascending order. None if they would name other rows on the user's own pass."""
        positions = np.array(self._positions, np.int64)
        if not len(positions):
            return positions
        if self._loader is not None:
            return self._loader.trace(positions)
        # A stream that adds noise repeats no row, and may still keep its order.
        outliers_repeat = np.isin(self._earlier, positions).sum() > _FOUND_AGAIN * len(self._earlier)
        return positions if self._rows_repeat or outliers_repeat else None

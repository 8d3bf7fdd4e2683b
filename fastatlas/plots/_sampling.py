"""Choosing the rows to draw."""

import numpy as np
from numpy.typing import ArrayLike

from fastatlas._arrays import as_tensor
from fastatlas.analysis.rows import Rows, flattened
from fastatlas.layer import AtlasAutoencoder
from fastatlas.topology.persistence import Floats

_MAX_ROWS = 30_000  # more would only paint over these
_MAX_VALUES = 10_000_000  # rows times columns, to bound the memory


def sample_rows(layer: AtlasAutoencoder, data: Rows, outliers: ArrayLike | None) -> Floats:
    """[n, D]: a random sample of the rows of `data` [..., D], without those at the positions `outliers`."""
    flat, leading = flattened(layer, "data", data)
    if not leading or 0 in leading:
        raise ValueError(f"data must have a non-empty shape [..., {layer.dim}], got {[*leading, layer.dim]}")
    left_out = np.asarray(() if outliers is None else outliers, dtype=np.int64)
    inliers = np.delete(np.arange(flat.shape[0]), left_out)
    n_rows = min(len(inliers), _MAX_ROWS, _MAX_VALUES // layer.dim)
    chosen = np.sort(np.random.default_rng(0).choice(inliers, n_rows, replace=False))
    rows = as_tensor(flat[chosen]).cpu().double().numpy()
    if (bad := ~np.isfinite(rows).all(1)).any():
        raise ValueError(f"data must be finite, got NaN or infinity in row {chosen[bad.argmax()]}")
    return rows

import numpy as np
import torch

from benchmarks.topology.shapes import SHAPES, cloud
from fastatlas import AtlasAutoencoder, Cover, read_topology
from fastatlas.geometry import find_cover


def ring(angles):
    return np.column_stack([np.cos(angles), np.sin(angles)])


def atlas(rows, n_charts, chart_dim, *, softness=None, seed=0, **options):
    """Charts placed on `rows`, and their topology. `softness` is a temperature, in squared chart spacings."""
    rows = torch.as_tensor(rows, dtype=torch.float32)
    layer = AtlasAutoencoder(rows.shape[1], n_charts, chart_dim, track_overlap=True, **options)
    cover, window = None, {}
    if softness is not None:
        centres = find_cover(rows, n_charts, seed).centres
        spacing = torch.cdist(centres, centres).sort(1).values[:, 1].median()
        cover, window = Cover(centres, softness * float(spacing) ** 2), {"window": (0.03, 0.1)}
    layer.initialize(rows, seed=seed, cover=cover)
    with torch.no_grad():
        layer(rows)
    return layer.eval(), read_topology(layer.overlap.compute(), **window)


def shape_atlas(name, n_charts, *, seed=0, noise=0.02, **options):
    rows = cloud(SHAPES[name], seed, noise=noise)
    return *atlas(rows, n_charts, SHAPES[name].chart_dim, seed=seed, **options), rows

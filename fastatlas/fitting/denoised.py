"""Covers for rows whose noise is so thick that it fills the holes in their neighbour graph.

Suppose that the rows are a curve, or a surface, plus noise. Then move them onto it, and put the charts there.
The charts are read through a soft distance gate, like the layer's. If the supposition is wrong, the moved rows
tear into strands and sheets. So only a closed curve or surface counts as a vote.
"""

from collections.abc import Iterator

import numpy as np
import torch

from fastatlas.fitting.gate_reading import gate_filtration
from fastatlas.fitting.region import SAMPLE_ROWS, Region
from fastatlas.fitting.votes import Vote, is_closed
from fastatlas.geometry import Cover
from fastatlas.geometry.denoising import fit_gaussians, flatten
from fastatlas.geometry.dimension import SHAPELESS, THIN
from fastatlas.geometry.graph_charts import assign_charts, chart_means, neighbour_graph
from fastatlas.geometry.kmeans import usual_temperature
from fastatlas.geometry.neighbours import find_neighbours

_LEAST_ROWS = 200  # fewer cannot be averaged without losing the shape
_RESAMPLE_SHARE = 0.95
_RELATIVE_SIZES = (0.8, 1.2, 0.95, 1.05, 1.0)  # of the covers
# On a surface, each neighbourhood that is just wider than the noise gets this many charts.
_CHARTS_PER_NEIGHBOURHOOD = 11.5
# The gate's temperature, in usual temperatures, on a curve and on a surface. A softer gate lets more rows speak
# for each overlap, and blurs small holes.
_SOFTNESS = {1: 20.0, 2: 9.0}
# A cover whose answer lasts this many times as long as chance gives a whole vote. Any closed answer gives half.
_CLEAR_MARGIN = 2.0


def denoised_votes(region: Region, backend: str, rng: np.random.Generator) -> Iterator[Vote]:
    """The votes for a closed curve or surface, whichever the rows are thinner around. Thin rows give none."""
    points = region.points[:SAMPLE_ROWS]
    dim = min(range(1, min(points.shape[1], 3)), key=region.thickness.around, default=1)
    thickness = region.thickness.around(dim)
    if not THIN <= thickness < SHAPELESS or len(points) < _LEAST_ROWS:
        return
    n_rows = round(_RESAMPLE_SHARE * len(points))
    n_neighbours = region.thickness.thinnest_size(dim)
    # A curve gets the square root, since more charts would sit side by side in its noise.
    n_charts = min(_CHARTS_PER_NEIGHBOURHOOD * (n_rows / n_neighbours) ** (dim / 2), 24 * n_rows**0.25)

    for relative_size in _RELATIVE_SIZES:
        noisy = points[rng.permutation(len(points))[:n_rows]]
        flat = flatten(noisy, dim, n_neighbours // 2)
        graph = neighbour_graph(find_neighbours(flat))
        labels = assign_charts(graph, round(relative_size * n_charts), rng)
        centres = torch.from_numpy(chart_means(graph.rows, labels)).to(points)
        if dim == 1:  # a surface's charts have too few rows each to gain by it
            centres = fit_gaussians(centres, noisy, flat)
        cover = Cover(centres, _SOFTNESS[dim] * usual_temperature(flat, centres))

        plateau = gate_filtration(region.points[: 2 * SAMPLE_ROWS], cover, backend, None).plateau()
        if plateau and is_closed(plateau.betti, dim):
            clarity = min(max(plateau.margin / _CLEAR_MARGIN, 0.5), 1.0)
            yield Vote(plateau.betti, clarity, cover, is_curve=dim == 1)

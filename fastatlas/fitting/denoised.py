"""Covers for rows whose noise is so thick that it fills the holes in their neighbour graph.

Suppose that the rows are a curve, or a surface, plus noise. Then move them onto it, and put the charts there.
The charts are read through a soft distance gate, like the layer's. If the supposition is wrong, the moved
rows tear into strands and sheets. So only a closed curve or surface counts as a vote.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import torch

from fastatlas.fitting.gate_reading import gate_filtration
from fastatlas.fitting.region import SAMPLE_ROWS, Region
from fastatlas.fitting.votes import Vote, is_closed
from fastatlas.geometry import Cover
from fastatlas.geometry.denoising import fit_gaussians, flatten
from fastatlas.geometry.dimension import CLEAN
from fastatlas.geometry.graph_charts import assign_charts, chart_means, neighbour_graph
from fastatlas.geometry.kmeans import usual_temperature
from fastatlas.geometry.neighbours import find_neighbours

_LEAST_ROWS = 200  # fewer cannot be averaged without losing the shape
# Around a curve, and around a surface. Thicker rows are a solid, whose rim can pass for a closed shape.
_MOST_THICKNESS = {1: 0.8, 2: 0.6}
_RESAMPLE_SHARE = 0.95
# The sizes of the covers, relative to the usual one. Each pair shares a resample, since denoising it is slow.
_RELATIVE_SIZES = ((0.85, 1.15), (0.9, 1.2), (0.95, 1.25), (1.0, 1.3))
# On a surface, each neighbourhood that is just wider than the noise gets this many charts.
_CHARTS_PER_NEIGHBOURHOOD = 11.5
_LEAST_ROWS_PER_CHART, _MOST_CHARTS = 7, 180  # more charts would starve, or take long to read
# The gate's temperature, in usual temperatures. A softer gate lets more rows speak for each overlap, and
# blurs small holes.
_SOFTNESS = 12.0
_CLARITY = 0.5  # what a closed answer counts for. Three such covers are then believed, and five are reliable
SURE_COVERS = 5
# Reading stops once this many covers are not closed, by how many are closed so far. One or two closed covers
# earn more tries, but a reliable answer must hold in five of the first eight.
_MOST_MISSES = (6, 8, 10, 4, 4, 3, 0)


def dim_to_denoise(region: Region) -> int | None:
    """1 or 2, whichever the rows are thinner around. None if they are too clean, too thick or too few."""
    dim = min(range(1, min(region.points.shape[1], 3)), key=region.thickness.around, default=1)
    is_suited = CLEAN <= region.thickness.around(dim) < _MOST_THICKNESS[dim]
    return dim if is_suited and len(region.points) >= _LEAST_ROWS else None


def denoised_votes(region: Region, dim: int, backend: str, rng: np.random.Generator) -> list[Vote]:
    """The votes of covers on a curve (`dim` 1) or on a surface (2)."""
    votes: list[Vote] = []
    for n_read, cover in enumerate(_denoised_covers(region, dim, rng), start=1):
        plateau = gate_filtration(region.points[: 2 * SAMPLE_ROWS], cover, backend, None).plateau()
        if plateau and is_closed(plateau.betti, dim):
            votes.append(Vote(plateau.betti, _CLARITY, cover, is_curve=dim == 1))
        if n_read - len(votes) >= _MOST_MISSES[len(votes)]:
            break
    return votes


def _denoised_covers(region: Region, dim: int, rng: np.random.Generator) -> Iterator[Cover]:
    points = region.points[:SAMPLE_ROWS]
    n_rows = round(_RESAMPLE_SHARE * len(points))
    n_neighbours = region.thickness.thinnest_size(dim)
    # A curve gets the square root, since more charts would sit side by side in its noise.
    n_charts = _CHARTS_PER_NEIGHBOURHOOD * (n_rows / n_neighbours) ** (dim / 2)
    n_charts = min(n_charts, n_rows / _LEAST_ROWS_PER_CHART, _MOST_CHARTS)

    for relative_sizes in itertools.cycle(_RELATIVE_SIZES):
        noisy = points[rng.permutation(len(points))[:n_rows]]
        flat = flatten(noisy, dim, n_neighbours // 2)
        graph = neighbour_graph(find_neighbours(flat))
        for relative_size in relative_sizes:
            labels = assign_charts(graph, round(relative_size * n_charts), rng)
            centres = torch.from_numpy(chart_means(graph.rows, labels)).to(points)
            if dim == 1:  # a surface's charts have too few rows each to gain by it
                centres = fit_gaussians(centres, noisy, flat)
            yield Cover(centres, _SOFTNESS * usual_temperature(flat, centres))

"""Covering rows with charts: centres by k-means, and a temperature from their spacing.

Rows here are centred and of rms radius 1. Random numbers come from a CPU generator of our own, so the
caller's random state is untouched and a seed means the same on every device.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastatlas.geometry.blocks import join_blocks, nearest, squared_distances

_ROWS_PER_CENTRE = 256  # more would hardly move a centre
_SEEDING_ROUNDS = 64
_SEEDING_TRIALS = 3
_LLOYD_FLOP = 6e11  # caps the iterations at thousands of charts
# Wide rows are seeded and first iterated on in a random projection. A wider one would keep distances better
# than to a tenth, and save less time.
_SKETCH_DIM = 128
_LEAST_DIM_SKETCHED = 4 * _SKETCH_DIM
_LAST_ITERATIONS = 2  # these work on the rows themselves, and move no starved centre
_STARVED = 0.1  # of an even share
# Float32 rounds a squared distance by about 1e-7, which must stay well under one unit of the logits.
_LEAST_TEMPERATURE = 1e-5
_ISOLATED = 25  # times the usual squared distance from a row to its second centre


class Cover(NamedTuple):
    """A gate, given by its centres: softmax(offset - |row - centre|^2 / temperature).

    With offsets, any linear gate can be written so.

    Attributes:
        centres: one for each chart, [m, D].
        temperature: in squared units of the rows. A higher one makes the charts overlap more.
        offsets: what each chart's logit gains, [m]. None means zeros.

    Example:
        >>> rows = torch.randn(200, 2)
        >>> cover = fastatlas.Cover(centres=torch.tensor([[-1.0, 0.0], [1.0, 0.0]]), temperature=0.5)
        >>> layer = fastatlas.AtlasAutoencoder(dim=2, n_charts=2, chart_dim=1)
        >>> _ = layer.initialize(rows, cover=cover)
        >>> layer(cover.centres, return_details=True).alpha.argmax(1).tolist()
        [0, 1]
    """

    centres: Tensor
    temperature: float
    offsets: Tensor | None = None


def find_cover(rows: Tensor, n_charts: int, seed: int) -> Cover:
    """Cover float32 `rows` [N, D] by k-means."""
    generator = torch.Generator().manual_seed(seed)
    if len(rows) > (enough := max(_ROWS_PER_CENTRE * n_charts, 4096)):
        chosen = torch.randperm(len(rows), generator=generator, device="cpu")[:enough].to(rows.device)
        rows = rows[chosen]
    flop = len(rows) * n_charts * (2 * rows.shape[1] + 200)  # finding a minimum waits on memory
    iterations = min(max(int(_LLOYD_FLOP / flop), 4), 10)

    points = _sketch(rows, generator)
    centres = _seed_centres(points, n_charts, generator)
    for _ in range(iterations - _LAST_ITERATIONS):
        errors, labels = _assign(points, centres)
        centres, counts = _means(points, labels, centres)
        starved = counts < _STARVED * len(rows) / n_charts
        if starved.any():
            # Half way from a well-fed centre to one of its rows: on the row, it would win that row alone.
            donors = _draw(errors.clamp(min=0) * ~starved[labels], int(starved.sum()), generator)
            centres[starved] = (points[donors] + centres[labels[donors]]) / 2

    if points is not rows:
        nearest_rows = nearest(centres, points, 1)[1][:, 0]  # for a centre that no row is assigned to
        centres, _ = _means(rows, _assign(points, centres)[1], rows[nearest_rows])
    for _ in range(_LAST_ITERATIONS):
        centres, _ = _means(rows, _assign(rows, centres)[1], centres)
    return Cover(centres, usual_temperature(rows, centres))


def _sketch(rows: Tensor, generator: torch.Generator) -> Tensor:
    """A random projection of wide `rows`, which roughly keeps their distances. Others stay as they are."""
    if rows.shape[1] < _LEAST_DIM_SKETCHED:
        return rows
    directions = torch.randn(rows.shape[1], _SKETCH_DIM, generator=generator, device="cpu", dtype=rows.dtype)
    return rows @ (directions / math.sqrt(_SKETCH_DIM)).to(rows.device)


def _assign(rows: Tensor, centres: Tensor) -> list[Tensor]:
    """Each row's squared distance from its nearest centre, and that centre's index. Both are [N]."""
    return join_blocks((block.min(1) for block in squared_distances(rows, centres)), len(rows))


def _means(rows: Tensor, labels: Tensor, defaults: Tensor) -> tuple[Tensor, Tensor]:
    """The mean [m, D] and the count [m] of the rows with each label. An unused label keeps its default."""
    # Unlike index_add_, a sum over sorted bags repeats bit for bit on a GPU.
    by_label, order = labels.sort(stable=True)
    bounds = torch.searchsorted(by_label, torch.arange(len(defaults) + 1, device=rows.device))
    counts = bounds.diff()
    sums = torch.nn.functional.embedding_bag(order, rows, bounds[:-1], mode="sum")
    return torch.where(counts[:, None] > 0, sums / counts[:, None], defaults), counts


def _draw(odds: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """`count` indices, in proportion to `odds` [N]."""
    cumulative = odds.cpu().cumsum(0, dtype=torch.float64)
    targets = torch.rand(count, generator=generator, dtype=torch.float64, device="cpu") * cumulative[-1]
    return torch.searchsorted(cumulative, targets).to(odds.device)


def _seed_centres(rows: Tensor, n_charts: int, generator: torch.Generator) -> Tensor:
    """Greedy k-means++, taking several centres a round so that thousands need no more rounds than dozens."""
    norms = rows.square().sum(1)

    def distances_from(indices: Tensor) -> Tensor:
        return torch.addmm(norms, rows[indices], rows.T, alpha=-2).add_(norms[indices, None]).clamp_(min=0)

    chosen = _draw(torch.ones_like(norms), 1, generator).repeat(n_charts)
    least = distances_from(chosen[:1])[0]  # each row's squared distance from the centres so far
    remaining = n_charts - 1
    while remaining:
        # Centres of one round can't see each other, so a round adds few beside those already placed.
        count = min(remaining, -(-n_charts // _SEEDING_ROUNDS), 1 + (n_charts - remaining) // 8)
        candidates = _draw(least, count * _SEEDING_TRIALS, generator)
        distances = distances_from(candidates).clamp_(max=least)
        best = distances.sum(1).view(count, -1).argmin(1)
        best += _SEEDING_TRIALS * torch.arange(count, device=rows.device)
        chosen[n_charts - remaining :][:count] = candidates[best]
        least = distances[best].amin(0)
        remaining -= count
    return rows[chosen]


def usual_temperature(rows: Tensor, centres: Tensor) -> float:
    """Soft enough that neighbouring charts overlap, and sharp enough that charts two apart hardly do."""
    squares = nearest(rows, centres, min(2, len(centres)))[0]
    # A tight cluster far from the rest overlaps nothing at any temperature, and would blur all other charts.
    is_counted = squares[:, -1] <= _ISOLATED * squares[:, -1].median().clamp(min=_LEAST_TEMPERATURE)
    weights = is_counted.to(squares.dtype)
    first, second = (weights @ squares / weights.sum())[[0, -1]].tolist()
    return max(float((second - first) / 6 + first / 12), _LEAST_TEMPERATURE)

"""A linear gate that is trained to share rows among charts as the neighbour graph does.

A distance gate spreads each chart equally in all directions, also into the holes of a thick shape. This one
starts as a distance gate, and learns by cross-entropy to spread each chart along the data.
"""

import math

import torch
from torch import Tensor

from fastatlas.geometry.kmeans import Cover

_ITERATIONS = 25  # of L-BFGS. More would hardly lower the loss


def train_gate(cover: Cover, rows: Tensor, targets: Tensor) -> Cover:
    """Train the distance gate of `cover` until its weights on `rows` [n, D] are near the `targets` [n, m]."""
    n_charts = len(cover.centres)
    unit = math.sqrt(cover.temperature)  # in this unit of length, the temperature is 1
    rows, centres = rows / unit, cover.centres / unit
    squared_distances = torch.cdist(rows, centres).square()

    # Each chart's logit gains a slope and an offset about its own centre, and all share a sharpness.
    slopes = torch.zeros_like(centres, requires_grad=True)
    offsets = centres.new_zeros(n_charts, requires_grad=True)
    log_sharpness = centres.new_zeros(1, requires_grad=True)
    gain = math.sqrt(n_charts)  # a chart sees 1/m of the rows, and this evens out the loss's curvature
    optimizer = torch.optim.LBFGS(
        [slopes, offsets, log_sharpness], max_iter=_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        linear = torch.addmm(offsets - (centres * slopes).sum(1), rows, slopes.T)
        logits = gain * linear - log_sharpness.exp() * squared_distances
        cross_entropy = torch.nn.functional.cross_entropy(logits, targets)
        torch.autograd.backward(cross_entropy)
        return cross_entropy.detach()

    optimizer.step(loss)  # type: ignore[no-untyped-call]

    # Complete the square, to write each logit as an offset less a squared distance again.
    sharpness = float(log_sharpness.detach().exp())
    moves = gain * slopes.detach() / (2 * sharpness)
    new_offsets = gain * offsets.detach() + sharpness * moves.square().sum(1)
    return Cover((centres + moves) * unit, cover.temperature / sharpness, new_offsets)

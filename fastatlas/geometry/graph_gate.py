"""A linear gate that is trained to share rows among charts as the neighbour graph does.

A distance gate spreads each chart equally in all directions, also into the holes of a thick shape. This one
starts as a distance gate, and learns by cross-entropy to spread each chart along the data.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from torch import Tensor

from fastatlas.geometry.kmeans import Cover

_ITERATIONS = 25  # of L-BFGS. More would hardly lower the loss


def train_gate(cover: Cover, rows: Tensor, targets: Tensor) -> Cover:
    """Train the distance gate of `cover` until its weights on `rows` [n, D] are near the `targets` [n, m]."""
    n_charts = len(cover.centres)
    unit = math.sqrt(cover.temperature)  # in this unit of length, the temperature is 1
    rows, centres = rows / unit, cover.centres / unit
    squared_distances = torch.cdist(rows, centres).square()

    # Each chart's logit gains a slope and an offset about its own centre, and all share a sharpness. A chart
    # sees 1/m of the rows, so scaling its own parameters evens out the loss's curvature.
    def unpack(parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        own = math.sqrt(n_charts) * parameters[1:].view(n_charts, -1)
        return parameters[0].exp(), own[:, 1:], own[:, 0]

    @torch.enable_grad()
    def loss_and_gradient(values: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        parameters = torch.from_numpy(values).to(rows).requires_grad_()
        sharpness, slopes, offsets = unpack(parameters)
        linear = torch.addmm(offsets - (centres * slopes).sum(1), rows, slopes.T)
        loss = torch.nn.functional.cross_entropy(linear - sharpness * squared_distances, targets)
        [gradient] = torch.autograd.grad(loss, parameters)
        return loss.item(), gradient.cpu().double().numpy()

    # torch.optim has L-BFGS too, but its first use takes seconds to import the compiler.
    start = np.zeros(1 + n_charts + centres.numel())
    found = minimize(loss_and_gradient, start, method="L-BFGS-B", jac=True, options={"maxiter": _ITERATIONS})
    sharpness, slopes, offsets = unpack(torch.from_numpy(found.x).to(rows))

    # Complete the square, to write each logit as an offset less a squared distance again.
    moves = slopes / (2 * sharpness)
    offsets = offsets + sharpness * moves.square().sum(1)
    return Cover((centres + moves) * unit, cover.temperature / float(sharpness), offsets)

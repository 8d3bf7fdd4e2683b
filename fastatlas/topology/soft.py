"""Betti numbers that gradients pass through.

As the threshold tau falls, each piece or loop of the nerve appears at one overlap and ends at another. So a
Betti number is a sum of steps in tau: one up and one down for each piece or loop. Here every step becomes a
sigmoid in log tau.

A smoothed count of a Laplacian's small eigenvalues would also be differentiable. But its threshold drifts
from tau, and its bias grows with the number of charts. This count has neither flaw.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import coo_matrix
from torch import Tensor

from fastatlas import _checks
from fastatlas.topology._gudhi import SimplexTree, reduce_graph
from fastatlas.topology.matrix import as_overlap_matrix, as_threshold
from fastatlas.topology.persistence import FIELD

# Overlaps this many temperatures below tau are left out. Each would move the result by under 1e-13.
_REACH = 30
# All pairs of 256 charts. Their 2.8 million triangles take seconds.
MAX_EDGES = 32_768


def _changes(ranks: coo_matrix, n_ranks: int) -> NDArray[np.float64]:
    """How b0 and b1 change [2, 1 + n_ranks] as the vertices enter, and then the edges of rank 1, 2, ..."""
    tree = SimplexTree()
    tree.insert_batch(np.arange(ranks.shape[0])[None], np.zeros(ranks.shape[0]))
    tree.insert_edges_from_coo_matrix(reduce_graph(ranks))
    tree.expansion(2)
    changes = np.zeros((2, 1 + n_ranks))
    for k, (birth, death) in tree.persistence(FIELD, persistence_dim_max=tree.dimension() < 2):
        changes[k, int(birth)] += 1
        if death < math.inf:
            changes[k, int(death)] -= 1
    return changes


def soft_betti(W: Tensor, tau: float, *, temperature: float) -> Tensor:
    """Count the pieces and loops of `Nerve(W, tau)` smoothly, so that a loss on the counts can train a gate.

    A piece or loop that appears at the overlap a and ends at the overlap b counts
    `sigmoid(log(a / tau) / temperature) - sigmoid(log(b / tau) / temperature)`. So an edge counts half at
    `W[i, j] == tau`, and the result tends to the exact counts as the temperature falls. It equals the mean of
    `Nerve(W, tau * exp(temperature * z)).betti()` over a standard logistic z.

    The gradient reaches the overlaps a and b, and equal overlaps share it. It fades a few temperatures away
    from log tau. An overlap of exactly 0 has none, and b1 has none unless there is a loop at some threshold.

    Training on it changes how the charts cover the data, and says nothing about the data's own shape.
    Fractions can add up to your target, and an unused chart counts as a piece, so check the result with
    `Nerve`. To reshape the rows themselves, use `ShapeLoss`.

    It computes on the CPU and waits for W's device, so keep it outside compiled code and CUDA graphs.

    Args:
        W: the overlap matrix `[m, m]` of m charts. Take it from `ops.overlap`, since a tracker's W carries no
            gradient.
        tau: the threshold, strictly between 0 and 1.
        temperature: the width of each sigmoid, in log tau. It must be positive.

    Returns:
        A tensor `[2]` with the number of pieces b0 and the number of loops b1. It is on W's device, in at
            least float32.

    Raises:
        ValueError: if more than 32,768 pairs of charts overlap by more than `tau * exp(-30 * temperature)`.
            Any W of up to 256 charts is within that limit.

    Example:
        >>> ring = torch.eye(12).roll(1, 0) + torch.eye(12).roll(-1, 0)  # each chart has two neighbours
        >>> fastatlas.soft_betti(0.05 * ring, tau=0.001, temperature=0.1)
        tensor([1., 1.])
    """
    _checks.floats("W", W)
    matrix = as_overlap_matrix(W)
    tau = as_threshold(tau)
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, got {temperature}")

    rows, columns = np.nonzero(np.triu(matrix > tau * math.exp(-_REACH * temperature), 1))
    if len(rows) > MAX_EDGES:
        raise ValueError(
            f"soft_betti is limited to {MAX_EDGES:,} pairs with overlaps above tau * exp(-{_REACH} "
            f"* temperature), got {len(rows):,}: lower the temperature, raise tau or use fewer charts"
        )
    _, rank, ties = np.unique(-matrix[rows, columns], return_inverse=True, return_counts=True)
    changes = _changes(coo_matrix((rank + 1.0, (rows, columns)), shape=matrix.shape), len(ties))
    shares = changes[:, rank + 1] / ties[rank]  # [2, E]
    critical = shares.any(0)
    i, j = (torch.as_tensor(index[critical], device=W.device) for index in (rows, columns))
    # In float64, 1 / w is finite in the backward pass for the smallest float32 overlap.
    overlaps = (W[i, j].cpu().double() + W[j, i].cpu().double()) / 2
    present = torch.sigmoid((overlaps.log() - math.log(tau)) / temperature)
    betti = torch.from_numpy(changes[:, 0]) + torch.from_numpy(shares[:, critical]) @ present
    return betti.to(W.device, torch.promote_types(W.dtype, torch.float32))

"""Functions on a nerve's edges that count the turns of a path around each loop.

A *cocycle* gives each edge a number, which changes sign if the edge is walked backwards. Its numbers sum to 0
around every triangle. So its sum around a closed path depends only on which holes the path encloses.

Adding the differences of any values at the charts changes no such sum. Among all the cocycles that differ in
that way, the *harmonic* one has the least energy: it spreads each turn evenly over the edges.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from fastatlas.analysis.shape.chart_graph import components, incidence
from fastatlas.topology.homology import Homology
from fastatlas.topology.nerve import Nerve
from fastatlas.topology.persistence import Floats, Integers

_ROUNDING = 1e-6  # a number that is this near to an integer counts as one


def loop_edges(loops: Sequence[Sequence[int]], edges: Integers) -> Floats:
    """[E, b1]: 1 where a loop walks one of the sorted `edges` [E, 2] forwards, -1 backwards, and else 0."""
    as_number = np.array([edges.max() + 1, 1])  # a pair of charts as one number, in the same order
    walked = np.zeros((len(edges), len(loops)))
    for column, loop in enumerate(loops):
        steps = np.column_stack([loop, np.roll(loop, -1)])
        positions = np.searchsorted(edges @ as_number, np.sort(steps) @ as_number)
        walked[positions, column] = np.sign(steps[:, 1] - steps[:, 0])
    return walked


def integer_cocycles(nerve: Nerve, loops: Sequence[Sequence[int]], n_charts: int) -> Floats:
    """[E, b1]: cocycles of integers, one for each of the nerve's `loops`.

    Column k sums to 1 around loop k, and to 0 around the others. The exception is when some closed path
    would then make a fraction of a turn: see `_without_fractions`.
    """
    # `Homology` labels each edge with a sum of generators. Each generator's coefficients are a candidate.
    labels = Homology(n_charts, nerve.edges).labels
    terms = [
        (edge, generator, coefficient)
        for edge, (i, j) in enumerate(nerve.edges.tolist())
        for generator, coefficient in labels[i][j]
    ]
    edges, generators, coefficients = np.array(terms).T
    shape = len(nerve.edges), generators.max() + 1
    candidates = sparse.csr_array((coefficients, (edges, generators)), shape=shape)

    cocycles = candidates.toarray().astype(np.float64)
    if candidates.shape[1] > len(loops):  # keep the combinations that sum to 0 around every triangle
        triangle_sums = nerve.boundary(2) @ candidates
        _, combinations = np.linalg.eigh((triangle_sums.T @ triangle_sums).toarray())
        cocycles = cocycles @ combinations[:, : len(loops)]

    sums_around_loops = loop_edges(loops, nerve.edges).T @ cocycles
    return _without_fractions(cocycles @ np.linalg.inv(sums_around_loops))


def _without_fractions(cocycles: Floats) -> Floats:
    """Change the basis until no closed path makes a fraction of a turn, where an angle would jump.

    That happens when one of the loops goes twice around a hole, as the rim of a Moebius strip does.
    The cocycles are 0 on a spanning forest, so each other edge holds the turns of the path that it closes.
    As in Euclid's algorithm, each path that leaves a remainder then replaces one vector of the basis.
    """
    while True:
        remainders = cocycles - cocycles.round()
        edge, column = np.unravel_index(np.abs(remainders).argmax(), remainders.shape)
        if abs(remainders[edge, column]) < _ROUNDING:
            return cocycles.round()
        basis = np.eye(cocycles.shape[1])
        basis[column] = remainders[edge]
        cocycles = cocycles @ np.linalg.inv(basis)


def harmonic_cocycles(
    cocycles: Floats, edges: Integers, energy: sparse.csr_array, n_charts: int
) -> tuple[Floats, Floats]:
    """The harmonic cocycles h [E, b1], and the values [m, b1] at the charts whose differences were added.

    Each column of h has the least `h @ energy @ h`, where `energy` [E, E] is positive definite. If it is the
    identity, h spans the null space of the Hodge Laplacian L1.
    """
    differences = incidence(n_charts, edges)
    laplacian = differences.T @ energy @ differences
    # Adding a constant to a whole piece changes no difference. So each piece's first chart is held at 0.
    _, first_charts = np.unique(components(n_charts, edges), return_index=True)
    holding = np.zeros(n_charts)
    holding[first_charts] = laplacian.diagonal().max()

    factors = splu(sparse.csc_array(laplacian + sparse.diags_array(holding)))
    chart_values = factors.solve(-differences.T @ (energy @ cocycles))
    return cocycles + differences @ chart_values, chart_values

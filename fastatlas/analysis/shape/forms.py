"""Harmonic 1-forms of a nerve: how much of a turn each edge makes around each loop."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import splu

from fastatlas.topology.homology import Homology
from fastatlas.topology.nerve import Nerve
from fastatlas.topology.persistence import Floats, Integers

_ROUNDING = 1e-6


def whole_cocycles(nerve: Nerve, n_charts: int) -> Floats:
    """[E, b1] integers that sum to 0 around every triangle, and count a loop's turns.

    Column k counts 1 on `nerve.loops()[k]` and 0 on the others, where those loops generate all loops.
    """
    labels = Homology(n_charts, nerve.edges).labels
    terms = [(edge, *term) for edge, (i, j) in enumerate(nerve.edges.tolist()) for term in labels[i][j]]
    edges, generators, values = np.array(terms).T
    counts = sparse.csr_array((values, (edges, generators)), shape=(len(nerve.edges), generators.max() + 1))
    loops = nerve.loops()
    cocycles = counts.toarray().astype(np.float64)
    if counts.shape[1] > len(loops):  # keep the combinations of generators that the triangles allow
        relations = nerve.boundary(2) @ counts
        cocycles = cocycles @ np.linalg.eigh((relations.T @ relations).toarray())[1][:, : len(loops)]
    periods = np.array([_sum_around(loop, nerve.edges, cocycles) for loop in loops])
    return _made_whole(cocycles @ np.linalg.inv(periods))


def _sum_around(loop: list[int], edges: Integers, form: Floats) -> Floats:
    steps = np.column_stack([loop, np.roll(loop, -1)])
    position = np.array([edges.max() + 1, 1])
    found = np.searchsorted(edges @ position, np.sort(steps) @ position)
    return np.asarray(np.sign(steps[:, 1] - steps[:, 0]) @ form[found])


def _made_whole(cocycles: Floats) -> Floats:
    """Change the basis until no loop makes a fraction of a turn, which would tear the angle.

    The cocycles are 0 on a spanning forest, so each edge holds one loop's turns. Independent loops can still
    be multiples of others. As in Euclid's algorithm, each remainder then replaces one of the basis.
    """
    while True:
        remainders = cocycles - cocycles.round()
        edge, column = np.unravel_index(np.abs(remainders).argmax(), remainders.shape)
        if abs(remainders[edge, column]) < _ROUNDING:
            return cocycles.round()
        basis = np.eye(cocycles.shape[1])
        basis[column] = remainders[edge]
        cocycles = cocycles @ np.linalg.inv(basis)


def harmonic(
    cocycles: Floats, edges: Integers, energy: sparse.csr_array, n_charts: int
) -> tuple[Floats, Floats]:
    """The forms h = cocycles + B1 turns [E, b1] with the least h^T energy h, and those turns [m, b1].

    They span the null space of the Hodge Laplacian L1, with `energy` [E, E] as the edges' inner product.
    """
    starts = 2 * np.arange(len(edges) + 1)
    signs = np.tile([-1.0, 1.0], len(edges))
    boundary = sparse.csr_array((signs, edges.ravel(), starts), shape=(len(edges), n_charts))
    laplacian = boundary.T @ energy @ boundary
    # Each piece may turn as a whole, so its first chart is held at 0.
    pieces = csgraph.connected_components(boundary.T @ boundary, directed=False)[1]
    held = np.zeros(n_charts)
    held[np.unique(pieces, return_index=True)[1]] = laplacian.diagonal().max()
    solve = splu(sparse.csc_array(laplacian + sparse.diags_array(held))).solve
    turns = solve(-boundary.T @ (energy @ cocycles))
    return cocycles + boundary @ turns, turns

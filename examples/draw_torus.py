"""Fit a torus, and draw its charts, their nerve and its two loops.

python -m examples.draw_torus [torus.png]
"""

import sys

import numpy as np

import fastatlas


def main(path: str = "torus.png") -> None:
    around, through = np.random.default_rng(0).uniform(0, 2 * np.pi, (2, 30_000))
    radius = 2.2 + np.cos(through)
    points = np.column_stack([radius * np.cos(around), radius * np.sin(around), np.sin(through)])

    result = fastatlas.fit(points, chart_dim=2, n_charts=160, steps=200)
    print("Betti numbers:", result.topology.betti)
    print("Charts around each loop:", result.topology.nerve.loops())
    fastatlas.plots.nerve(result.layer, points, result.topology).savefig(path)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""How well `circular_coordinates` and `orientable` do after `fit` with its defaults.

    python -m benchmarks.analysis.shapes [--data FOLDER]

FOLDER holds head_direction.npy [rows, cells] and head_direction_angle.npy [rows], in radians.
"""

import argparse
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.decomposition import PCA

import fastatlas
from benchmarks.analysis.records import record
from benchmarks.topology.shapes import SHAPES, Points, cloud
from examples.angle_errors import angle_errors

SEEDS = range(11, 16)
FITTED_ROWS = 4000
ORIENTABLE = {
    **dict.fromkeys(("cylinder", "torus", "sphere"), True),
    **dict.fromkeys(("Mobius band", "Klein bottle", "projective plane"), False),
}
NOISES = (0.02, 0.1)


def _angles(name: str, rows: Points, truths: Points, chart_dim: int) -> Iterator[list[str]]:
    """Fit some of `rows`, and hold the angles of the others against each of `truths` [N, k]."""
    errors: dict[str, list[Points]] = defaultdict(list, {"default": [], "`uniform=True`": []})
    for seed in SEEDS:
        fitted, new = np.split(np.random.default_rng(seed).permutation(len(rows)), [FITTED_ROWS])
        result = fastatlas.fit(rows[fitted], chart_dim, seed=seed, progress=False)
        found = {}
        if result.topology.betti[:2] == (1, chart_dim):
            for method, uniform in (("default", False), ("`uniform=True`", True)):
                found[method] = fastatlas.circular_coordinates(
                    result.layer, result.topology, rows[new], uniform=uniform
                ).numpy()
        if chart_dim == 1:
            x, y = PCA(2).fit(rows[fitted]).transform(rows).T
            around = np.arctan2(y, x)[:, None]
            found["PCA"] = around[new]
            found["PCA, spread evenly"] = (
                2 * np.pi * np.sort(around[fitted, 0]).searchsorted(around[new]) / len(fitted)
            )
        for method, angles in found.items():
            errors[method].append(np.array([angle_errors(angles, truth) for truth in truths[new].T]))
    for method, runs in errors.items():
        if runs:
            medians, tails = np.quantile(runs, (0.5, 0.99), axis=2).max(2)  # the worse angle of each fit
            spread = f"{np.median(medians):.1f} ({medians.min():.1f} to {medians.max():.1f})"
            yield [name, method, f"{len(runs)} of {len(SEEDS)}", spread, f"{np.median(tails):.1f}"]


def _orientations() -> Iterator[list[str]]:
    for name, truth in ORIENTABLE.items():
        line, shape = [name], SHAPES[name]
        for noise in NOISES:
            clouds = (cloud(shape, seed, noise=noise) for seed in SEEDS[:3])
            fits = (fastatlas.fit(rows, shape.chart_dim, progress=False) for rows in clouds)
            answers = [fastatlas.orientable(result.layer, result.topology) for result in fits]
            line.append(" / ".join(str(answers.count(answer)) for answer in (truth, None, not truth)))
        yield line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The topology is not reliable")
    rng = np.random.default_rng(SEEDS[0])
    turns = rng.uniform(0, 2 * np.pi, (2 * FITTED_ROWS, 2))
    torus = rng.normal(np.hstack([np.cos(turns), np.sin(turns)]), 0.014)
    lines = list(_angles("flat torus, 2% noise", torus, turns, 2))
    if options.data is not None:
        rows, heading = (np.load(options.data / f"head_direction{end}.npy") for end in ("", "_angle"))
        lines += _angles("head-direction cells", rows, heading[:, None], 1)
    record("angles", ["Data", "Angle", "Fits with the right loops", "Median error", "99th percentile"], lines)
    record("orientation", ["Surface", *(f"Noise {noise:.0%}" for noise in NOISES)], list(_orientations()))


if __name__ == "__main__":
    main()

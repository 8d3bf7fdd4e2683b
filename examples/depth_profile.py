"""Follow one manifold through every block of a model: Betti numbers and unexplained variance by depth.

    python -m examples.depth_profile [depth_profile.png]

The manifold is the circle of a photograph's rotations, so the true Betti numbers are (1, 1, 0) in any block
that tells all the angles apart. It needs `transformers`, and downloads facebook/dinov2-small.
"""

import sys
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

import fastatlas
from examples import dinov2_setup


def quadrants(tokens: Tensor) -> Tensor:
    """The mean patch token in each quarter of the image: [batch, tokens, width] to [batch, 4 * width].

    This moves smoothly in every block. In the first few the class token jumps from one angle to the next by
    a large part of the loop's width, and `fit` says that it is unsure.
    """
    half = dinov2_setup.GRID // 2
    return tokens[:, 1:].unflatten(1, (2, half, 2, half)).mean((2, 4)).flatten(1)


@torch.no_grad()
def features_by_block() -> Tensor:
    """[blocks, angles, 4 * width], from one forward pass. `fastatlas.collect` would take one a block."""
    model = dinov2_setup.load_model()
    outputs = (model(batch, output_hidden_states=True) for batch in dinov2_setup.batches())
    pooled = [torch.stack([quadrants(h) for h in out.hidden_states[1:]]) for out in outputs]
    return torch.cat(pooled, dim=1)


def draw(results: Sequence[fastatlas.FitResult]) -> Figure:
    figure = Figure(figsize=(7.6, 5.4), dpi=110, layout="constrained")
    figure.suptitle("The circle of rotations through DINOv2's blocks", fontsize=13)
    shape, error = figure.subplots(2, sharex=True)
    depths = np.arange(1, len(results) + 1)
    betti = np.array([result.topology.betti for result in results])
    for k, (name, colour) in enumerate((("pieces", "#6db1e3"), ("loops", "#e8590c"), ("voids", "#14532d"))):
        bars = shape.bar(depths + 0.27 * (k - 1), betti[:, k], 0.25, color=colour, label=f"$b_{k}$ {name}")
        shape.bar_label(bars, fontsize=8, color="grey")
    doubtful = [depth for depth, result in zip(depths, results, strict=True) if not result.topology.reliable]
    for depth in doubtful:
        label = "not reliable" if depth == doubtful[0] else None
        shape.axvspan(depth - 0.5, depth + 0.5, color="#e4e8ec", linewidth=0, zorder=0, label=label)
    shape.set(ylabel="Betti number", yticks=range(betti.max() + 1), ylim=(0, 1.5 * betti.max()))
    shape.legend(frameon=False, ncols=4, loc="upper left")
    error.plot(depths, [result.unexplained_variance for result in results], "o-", color="#22303c")
    error.set(xlabel="block", ylabel="unexplained variance", xticks=depths, ylim=0)
    error.grid(axis="y", color="#e4e8ec")
    for axes in (shape, error):
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def main(path: str = "depth_profile.png") -> None:
    results = []
    print("block  Betti numbers  reliable  charts  unexplained variance")
    for depth, features in enumerate(features_by_block(), 1):
        result = fastatlas.fit(features, chart_dim=1, progress=False)
        results.append(result)
        print(
            f"{depth:5}  {result.topology.betti!s:13}  {result.topology.reliable!s:8}  "
            f"{result.layer.n_charts:6}  {result.unexplained_variance:.4f}"
        )
    draw(results).savefig(path)


if __name__ == "__main__":
    main(*sys.argv[1:])

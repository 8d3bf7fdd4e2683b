"""Whether `ShapeLoss` reshapes an autoencoder's latent space. GUDHI judges that, on rows it never saw.

python -m benchmarks.topology.shaping
"""

import copy
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gudhi
import numpy as np
import torch
from torch import Tensor, nn

import fastatlas
from benchmarks import docs, machine

SEEDS = (100, 101, 102)  # the loss and this recipe were tuned on 0 to 3
DIM, LATENT_DIM, WIDTH = 10, 2, 64
BATCH_ROWS, FRESH_ROWS = 256, 2000
FIRST_STEPS, SHAPING_STEPS, RATE, WEIGHT = 150, 400, 3e-3, 0.1
RADIUS = 0.2  # of the balls around the latent points whose union is judged, in rms radii


def _directions(n_rows: int, turns: float = 1.0) -> Tensor:
    angles = 2 * torch.pi * turns * torch.rand(n_rows)
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def disc(n_rows: int) -> Tensor:
    return _directions(n_rows) * torch.rand(n_rows, 1).sqrt()


def three_blobs(n_rows: int) -> Tensor:
    centres = torch.tensor([[1, 0], [-0.5, 0.87], [-0.5, -0.87]])
    return 0.3 * disc(n_rows) + centres[torch.randint(3, (n_rows,))]


def ring(n_rows: int, turns: float = 1.0) -> Tensor:
    return _directions(n_rows, turns) * (0.85 + 0.3 * torch.rand(n_rows, 1))


def letter_c(n_rows: int) -> Tensor:
    return ring(n_rows, turns=0.75)


class Task(NamedTuple):
    points: Callable[[int], Tensor]  # draws so many points of the plane
    betti: tuple[int, int]  # the shape that is wanted


TASKS = {
    "Join three blobs": Task(three_blobs, (1, 0)),
    "Fill a ring": Task(ring, (1, 0)),
    "Close a C": Task(letter_c, (1, 1)),
    "Open a hole in a disc": Task(disc, (1, 1)),
}


class Verdict(NamedTuple):
    betti: tuple[int, int]  # of the union of the balls
    gap: float  # the radius at which the balls become one piece
    loop: float  # the longest range of radii over which their union keeps a loop
    unexplained_variance: float


def whitened(z: Tensor) -> Tensor:
    """`z` [N, d], equally wide in all directions and of rms radius 1. Flattening it then hides nothing."""
    z = z - z.mean(0)
    root = torch.linalg.cholesky(z.shape[1] * z.T.cov())
    return torch.linalg.solve_triangular(root, z.T, upper=False).T  # type: ignore[no-any-return]


def shape_of(z: Tensor) -> tuple[tuple[int, int], float, float]:
    """The `betti`, `gap` and `loop` of a `Verdict`, from the alpha complex. `ShapeLoss` does not use that."""
    tree = gudhi.AlphaComplex(points=whitened(z.double()).numpy()).create_simplex_tree()
    tree.compute_persistence()
    pieces, loops = (np.sqrt(tree.persistence_intervals_in_dimension(k).reshape(-1, 2)) for k in (0, 1))
    b0, b1 = (int(((bars[:, 0] <= RADIUS) & (bars[:, 1] > RADIUS)).sum()) for bars in (pieces, loops))
    return (b0, b1), float(np.sort(pieces[:, 1])[-2]), float(np.diff(loops).max(initial=0))


class Autoencoder(nn.Module):
    """Two plain MLPs, and the rows that they learn: a task's points, bent into `DIM` dimensions."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task
        self.bend = 0.7 * torch.randn(2, DIM)
        self.encoder, self.decoder = (
            nn.Sequential(
                nn.Linear(n_in, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, n_out)
            )
            for n_in, n_out in ((DIM, LATENT_DIM), (LATENT_DIM, DIM))
        )

    def on_fresh_rows(self, n_rows: int) -> tuple[Tensor, Tensor]:
        """The latent points of new rows, and the share of those rows' variance that is left unexplained."""
        x = torch.tanh(self.task.points(n_rows) @ self.bend)
        z = self.encoder(x)
        return z, (self.decoder(z) - x).square().mean(0).sum() / x.var(0).sum()

    def fit(self, steps: int, weight: float = 0.0) -> None:
        """Train with `weight` times the `ShapeLoss`. The rate falls to 0 over the last third."""
        shape_loss = fastatlas.ShapeLoss(self.task.betti)
        optimizer = torch.optim.Adam(self.parameters(), fused=True)
        for step in range(steps):
            z, loss = self.on_fresh_rows(BATCH_ROWS)
            if weight:
                loss = loss + weight * shape_loss(z)
            optimizer.param_groups[0]["lr"] = RATE * min(1, 3 * (1 - step / steps))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    @torch.no_grad()
    def judged(self) -> Verdict:
        z, error = self.on_fresh_rows(FRESH_ROWS)
        return Verdict(*shape_of(z), float(error))


def pretrained(task: Task, seed: int) -> Autoencoder:
    """An autoencoder whose latent space has the shape of its data."""
    torch.manual_seed(seed)
    model = Autoencoder(task)
    model.fit(FIRST_STEPS)
    return model


def measure(task: Task, seed: int) -> dict[str, Verdict]:
    plain = pretrained(task, seed)
    shaped = copy.deepcopy(plain)
    shaped.fit(SHAPING_STEPS, WEIGHT)
    plain.fit(SHAPING_STEPS)
    return {"plain": plain.judged(), "shaped": shaped.judged()}


def markdown(results: dict[str, list[dict[str, Verdict]]]) -> str:
    def span(values: Sequence[float], form: str) -> str:
        return " to ".join(dict.fromkeys(format(end, form) for end in (min(values), max(values))))

    rows = []
    for name, runs in results.items():
        for kind, loss in (("plain", "none"), ("shaped", f"`ShapeLoss({TASKS[name].betti})`")):
            bettis, gaps, loops, errors = zip(*(run[kind] for run in runs), strict=True)
            shapes = " ".join(f"({b0}, {b1})" for b0, b1 in bettis)
            rows.append([name, loss, shapes, span(gaps, ".2f"), span(loops, ".2f"), span(errors, ".2%")])
    return docs.table(
        ["Task", "Loss on shape", "(b0, b1) by seed", "Gap", "Loop", "Unexplained variance"], rows
    )


def main() -> None:
    torch.set_num_threads(1)  # the result then repeats on any number of cores
    results = {name: [measure(task, seed) for seed in SEEDS] for name, task in TASKS.items()}
    record: dict[str, Any] = {"machine": machine.describe(), "fields": Verdict._fields, "results": results}
    (machine.RESULTS / "shaping.json").write_text(json.dumps(record) + "\n")
    where = "Measured on {hardware}, torch {torch}, commit {commit}.".format(**record["machine"])
    docs.replace_section("shaping", f"{markdown(results)}\n\n{where}")
    print(markdown(results))


if __name__ == "__main__":
    main()

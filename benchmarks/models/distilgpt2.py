"""Atlases of distilgpt2's residual stream over m and k: quality, time to fit, and time of a step.

python -m benchmarks.models.distilgpt2 [M[:K] ...]
"""

import argparse
import json
import statistics
import time
from typing import Any

from torch import Tensor

import fastatlas
from benchmarks import docs, machine
from examples.distilgpt2_setup import Experiment, bfloat16, pca, unexplained_variance

CHART_DIM, STEP_ROWS = 16, 2048
ATLASES = ["64", "64:8", "256:4", "256:8", "1024:8"]


def step_seconds(layer: fastatlas.AtlasAutoencoder, x: Tensor) -> float:
    """The gate, the charts and the loss, forward and backward."""
    seconds = []
    for _ in range(8):
        start = time.perf_counter()
        fastatlas.atlas_loss(x, layer(x, return_details=True)).total.backward()
        seconds.append(time.perf_counter() - start)
        layer.zero_grad()
    return statistics.median(seconds[1:])


def measure(experiment: Experiment, n_charts: int, top_k: int | None = None) -> dict[str, Any]:
    train, held_out = experiment.train, experiment.held_out
    start = time.perf_counter()
    result = fastatlas.fit(train, CHART_DIM, n_charts=n_charts, top_k=top_k, progress=False)
    fit_seconds = time.perf_counter() - start
    loss = experiment.loss(result.layer)
    return {
        "n_charts": n_charts,
        "top_k": top_k,
        "backend": result.backend,
        "fit_seconds": fit_seconds,
        "step_seconds": step_seconds(result.layer, train[:STEP_ROWS]),
        "unexplained_variance": unexplained_variance(result.layer, held_out),
        "unexplained_variance_bfloat16": unexplained_variance(bfloat16(result.layer), held_out),
        "spliced_loss": loss,
        "recovered": experiment.recovered(loss),
        "dead_share": result.dead_share,
        "betti": list(result.topology.betti),
        "reliable": result.topology.reliable,
    }


def markdown(result: dict[str, Any]) -> str:
    table = docs.table(
        ["m", "k", "Unexplained variance", "In bfloat16", "Loss recovered", "Dead charts", "Fit", "Step"],
        (
            [
                atlas["n_charts"],
                atlas["top_k"] or "dense",
                f"{atlas['unexplained_variance']:.3f}",
                f"{atlas['unexplained_variance_bfloat16']:.3f}",
                f"{atlas['recovered']:.1%}",
                f"{atlas['dead_share']:.0%}",
                f"{atlas['fit_seconds']:.0f} s",
                f"{atlas['step_seconds'] * 1e3:.0f} ms",
            ]
            for atlas in result["atlases"]
        ),
    )
    where = result["machine"]
    return (
        f"{table}\n\nPCA with {CHART_DIM} components leaves {result['pca_unexplained_variance']:.3f}. "
        f"The clean loss is {result['clean_loss']:.2f}, the mean-ablated one {result['ablated_loss']:.2f}. "
        f"A step is the gate, the charts and the loss on {STEP_ROWS:,} rows, forward and backward. "
        f"Measured on {where['hardware']}, {where['threads']} threads, torch {where['torch']}, "
        f"Python {where['python']}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("atlases", nargs="*", default=ATLASES, help="n_charts, or n_charts:top_k")
    sizes = [[int(part) for part in atlas.split(":")] for atlas in parser.parse_args().atlases]
    experiment = Experiment()
    result: dict[str, Any] = {
        "machine": machine.describe(),
        "clean_loss": experiment.clean_loss,
        "ablated_loss": experiment.ablated_loss,
        "pca_unexplained_variance": unexplained_variance(
            pca(experiment.train, CHART_DIM), experiment.held_out
        ),
        "atlases": [],
    }
    machine.RESULTS.mkdir(exist_ok=True)
    for size in sizes:  # recorded one by one, so that an interrupted run keeps what it has
        result["atlases"].append(measure(experiment, *size))
        print(result["atlases"][-1], flush=True)
        (machine.RESULTS / "distilgpt2.json").write_text(json.dumps(result, indent=1) + "\n")
        docs.replace_section("distilgpt2", markdown(result))


if __name__ == "__main__":
    main()

"""Curved charts beside flat ones: on a torus that is bent into 64 dimensions, and on distilgpt2.

python -m benchmarks.models.curved_charts
"""

import json
import statistics
from typing import Any

import torch
from torch import Tensor

import fastatlas
from benchmarks import docs, machine

DIM, N_CHARTS = 64, 16
N_TRAINING, N_HELD_OUT = 256_000, 4_000  # `train` makes one pass, which is then 1,000 steps
NOISE = 0.01  # as a share of the rows' spread
SEEDS = (101, 102, 103)  # no constant was tuned on these
DISTILGPT2_SEQUENCES, DISTILGPT2_STEPS = 128, 300

FLAT, CURVED = "Flat, d = 2", "Curved, d = 2, h = 32"
LAYERS: dict[str, dict[str, Any]] = {
    FLAT: {"chart_dim": 2},
    CURVED: {"chart_dim": 2, "hidden_dim": 32},
    "Flat, d = 8": {"chart_dim": 8},
    "Flat, d = 18: about as many weights as the curved": {"chart_dim": 18},
}


def bent_torus(n_rows: int, seed: int) -> Tensor:
    """Each column is a sine wave across a torus in R^3. The seed draws the waves and the rows."""
    generator = torch.Generator().manual_seed(seed)
    around, across = 2 * torch.pi * torch.rand(2, n_rows, generator=generator)
    radius = 2 + across.cos()
    points = torch.stack([radius * around.cos(), radius * around.sin(), across.sin()], 1)
    frequencies = 0.8 / points.std(0).mean() * torch.randn(3, DIM, generator=generator)
    phases = 2 * torch.pi * torch.rand(DIM, generator=generator)
    rows = torch.sin(points @ frequencies + phases)
    return rows + NOISE * rows.std(0).mean() * torch.randn(n_rows, DIM, generator=generator)


def held_out_errors(
    training: Tensor, held_out: Tensor, seed: int, steps: int | None = None, **options: Any
) -> dict[str, float]:
    """The share of the variance that is left after `train`: by the mix, and by a row's main chart alone.

    `options` are the layer's arguments.
    """
    layer = fastatlas.AtlasAutoencoder(training.shape[1], N_CHARTS, **options)
    fastatlas.train(layer, training, steps=steps, seed=seed, progress=False)

    def unexplained(x_hat: Tensor) -> float:
        return float((x_hat - held_out).square().sum() / (held_out - held_out.mean(0)).square().sum())

    with torch.no_grad():
        main = layer.route(held_out).main
        alone = layer.decode(layer.encode(held_out, main), main)
        return {"mix": unexplained(layer(held_out)), "main chart": unexplained(alone)}


def on_torus(seed: int) -> dict[str, dict[str, float]]:
    training, held_out = bent_torus(N_TRAINING + N_HELD_OUT, seed).split(N_TRAINING)
    return {name: held_out_errors(training, held_out, seed, **options) for name, options in LAYERS.items()}


def on_distilgpt2() -> dict[str, dict[str, float]]:
    from examples.distilgpt2_setup import Experiment, load_documents  # only this part needs transformers

    held_out_tokens, training_tokens = load_documents(N_HELD_OUT)
    experiment = Experiment((training_tokens[:DISTILGPT2_SEQUENCES], held_out_tokens))
    return {
        name: held_out_errors(experiment.train, experiment.held_out, SEEDS[0], DISTILGPT2_STEPS, **options)
        for name, options in LAYERS.items()
    }


def markdown(result: dict[str, Any]) -> str:
    def row(name: str) -> list[str]:
        mix, alone = (
            statistics.mean(run[name][part] for run in result["torus"]) for part in ("mix", "main chart")
        )
        return [name, f"{mix:.5f}", f"{alone:.5f}", f"{result['distilgpt2'][name]['mix']:.3f}"]

    header = [f"{N_CHARTS} charts", "Torus", "Torus, by a row's main chart alone", "distilgpt2"]
    ratios = [run[FLAT]["mix"] / run[CURVED]["mix"] for run in result["torus"]]
    return (
        f"{docs.table(header, map(row, LAYERS))}\n\n"
        f"On the torus with d = 2, flat charts leave {min(ratios):.0f} to {max(ratios):.0f} times the error "
        f"of curved ones. Its figures are means over {len(ratios)} seeds, and distilgpt2's are from one. "
        f"Measured on {result['machine']['hardware']} with torch {result['machine']['torch']}."
    )


def main() -> None:
    result = {
        "machine": machine.describe(),
        "torus": [on_torus(seed) for seed in SEEDS],
        "distilgpt2": on_distilgpt2(),
    }
    (machine.RESULTS / "curved-charts.json").write_text(json.dumps(result) + "\n")
    docs.replace_section("curved-charts", markdown(result))
    print(markdown(result))


if __name__ == "__main__":
    main()

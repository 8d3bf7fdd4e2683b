"""Fit an atlas to distilgpt2's residual stream, compare it with PCA, and splice it into the model.

python -m examples.distilgpt2        (needs `transformers`, and downloads the model)
"""

import argparse

import fastatlas
from examples.distilgpt2_setup import MODEL, MODULE, Experiment, bfloat16, pca, unexplained_variance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n-charts", type=int, default=64)
    parser.add_argument("--chart-dim", type=int, default=16)
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()

    print(f"Collecting the output of {MODULE} in {MODEL}", flush=True)
    experiment = Experiment()
    train, held_out = experiment.train, experiment.held_out
    result = fastatlas.fit(
        train, options.chart_dim, n_charts=options.n_charts, top_k=options.top_k, steps=options.steps
    )
    print(f"Fitted {len(train):,} rows on the {result.backend} backend")

    print(f"Unexplained variance of {len(held_out):,} held-out rows")
    for name, reconstruct in (
        (f"PCA, {options.chart_dim} components", pca(train, options.chart_dim)),
        ("atlas", result.layer),
        ("atlas in bfloat16", bfloat16(result.layer)),
    ):
        print(f"  {name:<22}{unexplained_variance(reconstruct, held_out):.3f}")

    spliced = experiment.loss(result.layer)
    print(
        f"Next-token loss: {spliced:.2f} spliced, {experiment.clean_loss:.2f} clean, "
        f"{experiment.ablated_loss:.2f} mean-ablated: {experiment.recovered(spliced):.1%} recovered"
    )
    print(
        f"Betti numbers: {result.topology.betti}, {'reliable' if result.topology.reliable else 'unreliable'}"
    )
    for warning in result.topology.warnings:
        print(f"  {warning}")


if __name__ == "__main__":
    main()

"""The fidelity of an atlas with features on distilgpt2, beside a TopK sparse autoencoder.

python -m benchmarks.models.features
"""

import functools
import json
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

import fastatlas
from benchmarks import docs, machine
from benchmarks.models import sparse_autoencoder as peers
from examples.distilgpt2_setup import Experiment, load_documents, unexplained_variance

STEPS, SEED = 800, 0
PEER_RATES = (4e-3, 8e-3, 16e-3)
TEST_TOKENS, TUNING_TOKENS = 6000, 4000  # at least: a set takes whole documents


def judged(experiment: Experiment, reconstruct: Callable[[Tensor], Tensor]) -> dict[str, float]:
    return {
        "unexplained_variance": unexplained_variance(reconstruct, experiment.held_out),
        "recovered": experiment.recovered(experiment.loss(reconstruct)),
    }


def size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def measure() -> dict[str, Any]:
    test, tuning, training = load_documents(TEST_TOKENS, TUNING_TOKENS)
    experiment = Experiment((training, test))
    rows, tuning_rows = experiment.train, experiment.activations(tuning)
    layer = peers.atlas()
    fastatlas.train(layer, rows, steps=STEPS, batch_size=peers.BATCH_ROWS, seed=SEED, progress=False)
    trained = {rate: peers.trained(rows, STEPS, rate, SEED) for rate in PEER_RATES}
    tuned = {rate: unexplained_variance(peer, tuning_rows) for rate, peer in trained.items()}
    best = min(tuned, key=tuned.__getitem__)
    return {
        "machine": machine.describe(),
        "rows": {"training": len(rows), "tuning": len(tuning_rows), "test": len(experiment.held_out)},
        "peer_rates": list(tuned.items()),
        "peer_rate": best,
        "parameters": {"atlas": size(layer), "peer": size(trained[best])},
        "atlas": judged(experiment, layer.eval()),
        "charts": judged(experiment, functools.partial(layer, features=False)),
        "peer": judged(experiment, trained[best]),
    }


def markdown(result: dict[str, Any]) -> str:
    layer, rows, sizes, where = peers.atlas(), result["rows"], result["parameters"], result["machine"]
    names = {
        "atlas": f"The top {layer.top_k} of {layer.n_charts} charts with d = {layer.chart_dim}, and the top "
        f"{layer.feature_k} of {layer.n_features:,} features",
        "charts": "Its charts alone",
        "peer": f"TopK sparse autoencoder, rate {result['peer_rate']:g}",
    }
    table = docs.table(
        ["Model", "Unexplained variance", "Loss recovered"],
        (
            [name, f"{result[key]['unexplained_variance']:.3f}", f"{result[key]['recovered']:.1%}"]
            for key, name in names.items()
        ),
    )
    ratio = result["atlas"]["unexplained_variance"] / result["peer"]["unexplained_variance"]
    rates = ", ".join(f"{variance:.3f} at {rate:g}" for rate, variance in result["peer_rates"])
    return (
        f"{table}\n\nThe atlas leaves {ratio:.2f} times the peer's variance, with "
        f"{sizes['atlas'] / sizes['peer']:.2f} times its parameters. One seed, {rows['training']:,} rows to "
        f"train on and {rows['test']:,} to test. On {rows['tuning']:,} others the peer left {rates}. "
        f"Measured on {where['hardware']}, torch {where['torch']}, Python {where['python']}."
    )


def main() -> None:
    result = measure()
    (machine.RESULTS / "features.json").write_text(json.dumps(result, indent=1) + "\n")
    docs.replace_section(machine.ROOT / "docs" / "features.md", "fidelity", markdown(result))
    print(markdown(result))


if __name__ == "__main__":
    main()

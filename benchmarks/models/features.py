"""An atlas with features on distilgpt2, beside a TopK sparse autoencoder: fidelity, and the time to train.

python -m benchmarks.models.features [--activations FOLDER]
"""

import argparse
import functools
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fastatlas
from benchmarks import docs, machine
from benchmarks.models import sparse_autoencoder as peers
from examples.distilgpt2_setup import BATCH_SIZE, MODULE, Experiment, load_documents, unexplained_variance

STEPS, SEEDS = 400, (0, 1, 2)
PEER_RATES = (2e-3, 4e-3, 8e-3)
TEST_TOKENS, TUNING_TOKENS = 6000, 4000  # at least: a set takes whole documents


def activations(experiment: Experiment, tokens: Tensor, folder: Path) -> Tensor:
    """Rows [N, 768] in memory. The model runs only if `folder` does not hold them yet."""
    cache = fastatlas.cache_activations(
        experiment.model, MODULE, tokens.split(BATCH_SIZE), folder, mask=fastatlas.after_first_token
    )
    return torch.cat(list(cache))


def trained_atlas(rows: Tensor, seed: int) -> nn.Module:
    layer = peers.atlas()
    fastatlas.train(layer, rows, steps=STEPS, batch_size=peers.BATCH_ROWS, seed=seed, progress=False)
    return layer


def timed(make: Callable[[], nn.Module]) -> tuple[nn.Module, float]:
    start = time.perf_counter()
    return make(), time.perf_counter() - start


def size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def seconds_of_each_form(rows: Tensor) -> dict[str, float]:
    """One whole run of the peer in each of its forms."""
    seconds = {}
    for name, form in peers.forms().items():
        _, seconds[name] = timed(functools.partial(peers.trained, rows, form, STEPS, PEER_RATES[1], SEEDS[0]))
        print(f"{name}: {seconds[name]:.1f} s", flush=True)
    return seconds


def measure(folder: Path) -> dict[str, Any]:
    test, tuning, training = load_documents(TEST_TOKENS, TUNING_TOKENS)
    experiment = Experiment((training, test))
    rows = experiment.train = activations(experiment, training, folder / "training")
    tuning_rows = activations(experiment, tuning, folder / "tuning")
    test_rows = activations(experiment, test, folder / "test")

    forms = seconds_of_each_form(rows)
    fastest = min(forms, key=forms.__getitem__)
    trained_peer = functools.partial(peers.trained, rows, peers.forms()[fastest], STEPS)
    tuned = {rate: unexplained_variance(trained_peer(rate, SEEDS[0]), tuning_rows) for rate in PEER_RATES}
    best_rate = min(tuned, key=tuned.__getitem__)

    seconds: dict[str, list[float]] = {"atlas": [], "peer": []}
    variances: dict[str, list[float]] = {"atlas": [], "charts": [], "peer": []}
    for seed in SEEDS:  # the two take turns, so that a busy minute falls on both
        layer, layer_seconds = timed(functools.partial(trained_atlas, rows, seed))
        peer, peer_seconds = timed(functools.partial(trained_peer, best_rate, seed))
        seconds["atlas"].append(layer_seconds)
        seconds["peer"].append(peer_seconds)
        models: dict[str, Callable[[Tensor], Tensor]] = {
            "atlas": layer,
            "charts": functools.partial(layer, features=False),
            "peer": peer,
        }
        for name, model in models.items():
            variances[name].append(unexplained_variance(model, test_rows))
    return {
        "machine": machine.describe(),
        "steps": STEPS,
        "rows": {"training": len(rows), "tuning": len(tuning_rows), "test": len(test_rows)},
        "peer_forms": forms,
        "peer_rates": list(tuned.items()),
        "peer_rate": best_rate,
        "parameters": {"atlas": size(layer), "peer": size(peer)},
        "seconds": seconds,
        "unexplained_variance": variances,
        "recovered": {name: experiment.recovered(experiment.loss(model)) for name, model in models.items()},
    }


def markdown(result: dict[str, Any]) -> str:
    layer, sizes, rows, where = peers.atlas(), result["parameters"], result["rows"], result["machine"]
    names = {
        "atlas": f"The top {layer.top_k} of {layer.n_charts} charts with d = {layer.chart_dim}, and the top "
        f"{layer.feature_k} of {layer.n_features:,} features",
        "charts": "Its charts alone",
        "peer": f"TopK sparse autoencoder in its fastest form, rate {result['peer_rate']:g}",
    }
    seconds, variance = (
        {key: statistics.median(runs) for key, runs in result[figure].items()}
        for figure in ("seconds", "unexplained_variance")
    )
    times = {key: f"{each:.1f} s" for key, each in seconds.items()}
    models = docs.table(
        ["Model", "Unexplained variance", "Loss recovered", "Time to train"],
        (
            [name, f"{variance[key]:.3f}", f"{result['recovered'][key]:.1%}", times.get(key, "")]
            for key, name in names.items()
        ),
    )
    forms = docs.table(
        ["The peer's form", "Time to train, in one run", "Time over ours"],
        (
            [name, f"{each:.1f} s", f"{each / seconds['atlas']:.2f}x"]
            for name, each in result["peer_forms"].items()
        ),
    )
    rates = ", ".join(f"{left:.3f} at {rate:g}" for rate, left in result["peer_rates"])
    return (
        f"{models}\n\nThe whole `train` call is {seconds['peer'] / seconds['atlas']:.2f} times as fast as "
        f"the peer's fastest loop. The atlas leaves {variance['atlas'] / variance['peer']:.2f} times the "
        f"peer's variance, with {sizes['atlas'] / sizes['peer']:.2f} times its parameters.\n\n{forms}\n\n"
        f"In the first table, variances and times are medians of {len(result['seconds']['atlas'])} seeds, "
        f"and the loss is the last seed's. There are {rows['training']:,} rows to train on and "
        f"{rows['test']:,} to test. On {rows['tuning']:,} others the peer left {rates}. Measured on "
        f"{where['hardware']} ({where['isa']}, {where['threads']} threads), torch {where['torch']}, "
        f"Python {where['python']}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--activations", type=Path, help="a folder that keeps them for the next run")
    with tempfile.TemporaryDirectory() as temporary:
        result = measure(parser.parse_args().activations or Path(temporary))
    (machine.RESULTS / "features.json").write_text(json.dumps(result, indent=1) + "\n")
    docs.replace_section("fidelity", markdown(result))
    print(markdown(result))


if __name__ == "__main__":
    main()

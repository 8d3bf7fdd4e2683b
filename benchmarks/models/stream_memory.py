"""Peak memory of caching and training, at two lengths of a model's stream that differ tenfold.

python -m benchmarks.models.stream_memory
"""

import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import nn

import fastatlas
from benchmarks import docs, machine
from benchmarks.memory import peak_bytes

DIM, VOCABULARY, BATCH = 256, 5000, (16, 128)
ROWS = (131_072, 1_310_720)  # both well past the shuffle buffer
LAYER = {"n_charts": 64, "chart_dim": 4, "top_k": 2, "n_features": 512, "feature_k": 8}
CALLS = ("`train` on `collect` of a generator", "`cache_activations`", "`train` on that cache")


def measure(call: str, n_rows: int, folder: Path) -> int:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, DIM), nn.Linear(DIM, DIM), nn.GELU())
    layer = fastatlas.AtlasAutoencoder(DIM, **LAYER)
    batches = (torch.randint(VOCABULARY, BATCH) for _ in range(n_rows // (BATCH[0] * BATCH[1])))
    train, cache_activations = fastatlas.train, fastatlas.cache_activations  # which imports them

    def run() -> None:
        if call == CALLS[1]:
            assert cache_activations(model, "2", batches, folder / "cache").n_rows == n_rows
            return
        is_live = call == CALLS[0]
        data = (
            fastatlas.collect(model, "2", batches) if is_live else fastatlas.ActivationCache(folder / "cache")
        )
        assert train(layer, data, checkpoint_dir=folder / f"run-{is_live}", progress=False).rows == n_rows

    return peak_bytes(run, "cpu")


def main() -> None:
    found: dict[str, list[int]] = {call: [] for call in CALLS}
    # A process for each call, so that none finds memory that another has freed.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for n_rows in ROWS:
            with tempfile.TemporaryDirectory() as folder:
                for call in CALLS:
                    found[call].append(pool.submit(measure, call, n_rows, Path(folder)).result())
    where = machine.describe()
    result = {"machine": where, "dim": DIM, "layer": LAYER, "rows": ROWS, "peak_bytes": found}
    (machine.RESULTS / "stream-memory.json").write_text(json.dumps(result, indent=1) + "\n")
    peaks = {call: [peak / 2**20 for peak in runs] for call, runs in found.items()}
    table = docs.table(
        ["Call", *(f"{n:,} rows ({4 * DIM * n / 2**20:,.0f} MiB)" for n in ROWS), "Ratio"],
        [
            [call, f"{few:.0f} MiB", f"{many:.0f} MiB", f"{many / few:.2f}"]
            for call, (few, many) in peaks.items()
        ],
    )
    text = f"{table}\n\nMeasured on {where['hardware']}, threads: {where['threads']}, torch {where['torch']}."
    print(text)
    docs.replace_section("stream-memory", text)


if __name__ == "__main__":
    main()

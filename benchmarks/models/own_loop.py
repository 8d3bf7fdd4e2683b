"""A layer in a user's own training loop: do its charts stay alive, and does its topology last?

python -m benchmarks.models.own_loop
"""

import json
import statistics
from typing import Any

import torch
from torch import nn

import fastatlas
from benchmarks import docs, machine

SEEDS = range(200, 210)  # nothing was tuned on these
N_CHARTS, N_TRAIN = 512, 8000


def classifier(seed: int, revive_every: int | None) -> dict[str, float]:
    """Train a small network, with a routed layer inside, to name the 4 x 2 sectors of a flat torus."""
    torch.manual_seed(seed)
    angles = 2 * torch.pi * torch.rand(2 * N_TRAIN, 2)
    x = torch.cat([angles.cos(), angles.sin()], 1) @ torch.randn(4, 16)
    labels = (angles[:, 0] * 2 / torch.pi).long() * 2 + (angles[:, 1] / torch.pi).long()
    body = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 32), nn.LayerNorm(32))
    layer, head = fastatlas.AtlasAutoencoder(32, N_CHARTS, 4, top_k=4, track_overlap=True), nn.Linear(32, 8)
    model = nn.Sequential(body, layer, head)
    layer.initialize(body(x[:N_TRAIN]))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0.1)
    for step, batch in enumerate(torch.randint(N_TRAIN, (400, 128))):
        if revive_every and step and step % revive_every == 0:
            layer.revive(body(x[:N_TRAIN]), optimizer=optimizer)
        hidden = body(x[batch])
        output = layer(hidden, return_details=True)
        loss = nn.functional.cross_entropy(head(output.x_hat), labels[batch])
        optimizer.zero_grad()
        (loss + 0.01 * fastatlas.atlas_loss(hidden, output).total).backward()
        optimizer.step()
    assert layer.overlap is not None
    layer.overlap.reset()
    with torch.no_grad():
        accuracy = (model(x[N_TRAIN:]).argmax(1) == labels[N_TRAIN:]).float().mean()
    shares = layer.overlap.compute().diagonal()
    return {"live": int((shares >= 0.05 * shares.mean()).sum()), "accuracy": float(accuracy)}


def torus_readings(seed: int) -> list[tuple[int, int, int]]:
    """The README's loop on 4,000 rows of a torus: its Betti numbers at every 200 of 2,000 steps."""
    torch.manual_seed(seed)
    around, across = 2 * torch.pi * torch.rand(2, 4000)
    radius = 2 + across.cos()
    x = torch.stack([radius * around.cos(), radius * around.sin(), across.sin()], 1)
    x += 0.025 * torch.randn_like(x)
    layer = fastatlas.AtlasAutoencoder(3, 128, 2, track_overlap=True)
    layer.initialize(x)
    assert layer.overlap is not None
    optimizer, readings = torch.optim.Adam(layer.parameters(), lr=1e-3), []
    for batches in torch.randint(len(x), (10, 200, 256)):
        for batch in x[batches]:
            optimizer.zero_grad()
            fastatlas.atlas_loss(batch, layer(batch, return_details=True)).total.backward()
            optimizer.step()
        readings.append(fastatlas.read_topology(layer.overlap.compute()).betti)
    return readings


def markdown(result: dict[str, Any]) -> str:
    def row(name: str, runs: list[dict[str, float]]) -> list[str]:
        live, accuracy = ([run[key] for run in runs] for key in ("live", "accuracy"))
        error = statistics.stdev(accuracy) / len(accuracy) ** 0.5
        return [name, f"{min(live)} to {max(live)}", f"{statistics.mean(accuracy):.1%} ± {error:.1%}"]

    header = ["`revive`", f"Live charts of {N_CHARTS}", "Accuracy, with its standard error"]
    readings = [tuple(betti) for run in result["torus"] for betti in run]
    return (
        f"{docs.table(header, (row(*item) for item in result['classifier'].items()))}\n\n"
        f"The torus reads (1, 2, 1) at {readings.count((1, 2, 1))} of {len(readings)} readings. "
        f"Each figure covers {len(SEEDS)} seeds, on {result['machine']['hardware']} with torch "
        f"{result['machine']['torch']}."
    )


def main() -> None:
    schedules = {"never": None, "every 100 steps": 100}
    result = {
        "machine": machine.describe(),
        "classifier": {
            name: [classifier(seed, every) for seed in SEEDS] for name, every in schedules.items()
        },
        "torus": [torus_readings(seed) for seed in SEEDS],
    }
    (machine.RESULTS / "own-loop.json").write_text(json.dumps(result) + "\n")
    docs.replace_section("own-loop", markdown(result))
    print(markdown(result))


if __name__ == "__main__":
    main()

"""A small transformer with an atlas between its blocks, trained with the fused and the reference backend.

python -m benchmarks.models.transformer [--device cuda]
"""

import argparse
import json
import statistics
import time
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import fastatlas
from benchmarks import docs, machine, memory

STEPS = 200


class Size(NamedTuple):
    dim: int = 128
    n_charts: int = 32
    chart_dim: int = 8
    top_k: int | None = None
    batch: int = 16
    length: int = 64


class Transformer(nn.Module):
    """Predicts the next byte. Everything that the second block knows has passed through the atlas."""

    def __init__(self, size: Size, backend: str) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, size.dim), nn.Embedding(size.length, size.dim)
        self.first, self.second = (
            nn.TransformerEncoderLayer(size.dim, 4, 4 * size.dim, 0.0, "gelu", batch_first=True)
            for _ in range(2)
        )
        self.atlas = fastatlas.AtlasAutoencoder(
            size.dim, size.n_charts, size.chart_dim, top_k=size.top_k, track_overlap=True, backend=backend
        )
        self.head = nn.Linear(size.dim, 256)
        self.causal = nn.Buffer(nn.Transformer.generate_square_subsequent_mask(size.length))

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.first(self.tokens(text) + self.positions.weight, self.causal, is_causal=True)
        logits: Tensor = self.head(self.second(self.atlas(hidden), self.causal, is_causal=True))
        return logits


class Training:
    """The same start and the same batches for any backend."""

    def __init__(self, size: Size, backend: str, device: str = "cpu") -> None:
        text = torch.tensor(list("\n".join(topics.values()).encode()[:200_000]))
        self.size, self.device, self.windows = size, device, text.unfold(0, size.length + 1, 1)
        self.generator = torch.Generator().manual_seed(0)
        torch.manual_seed(0)
        self.model = Transformer(size, backend).to(device)
        sample = fastatlas.collect(self.model, "first", [self._batch()[:, :-1] for _ in range(4)])
        self.model.atlas.initialize(torch.cat(list(sample)))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-3)

    def _batch(self) -> Tensor:
        starts = torch.randint(len(self.windows), (self.size.batch,), generator=self.generator)
        return self.windows[starts].to(self.device)

    def step(self) -> float:
        """One update. Returns the cross-entropy plus the atlas's loss per dimension."""
        text = self._batch()
        with fastatlas.record_losses(self.model) as record:
            logits = self.model(text[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())
        loss = loss + record.total / self.size.dim
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()  # which also waits for a GPU


def measure(size: Size, steps: int, device: str) -> dict[str, dict[str, Any]]:
    fused = "triton" if device.startswith("cuda") else "cpu"
    runs = {backend: Training(size, backend, device) for backend in (fused, "reference")}
    losses: dict[str, list[float]] = {backend: [] for backend in runs}
    seconds: dict[str, list[float]] = {backend: [] for backend in runs}
    for _ in range(steps):
        for backend, run in runs.items():  # in turn, so that both meet the same load on the machine
            start = time.perf_counter()
            losses[backend].append(run.step())
            seconds[backend].append(time.perf_counter() - start)
    return {
        backend: {
            "step_seconds": statistics.median(seconds[backend]),
            "peak_bytes": memory.peak_bytes(run.step, device),
            "losses": losses[backend],
        }
        for backend, run in runs.items()
    }


def markdown(runs: dict[str, dict[str, Any]], where: dict[str, str | int]) -> str:
    ours, theirs = (run["losses"] for run in runs.values())
    shown = [1, len(ours) // 4, len(ours) // 2, len(ours)]
    table = docs.table(
        ["Backend", "Step", "Peak memory", *(f"Loss at step {step}" for step in shown)],
        (
            [
                f"`{backend}`",
                f"{run['step_seconds'] * 1e3:.0f} ms",
                f"{run['peak_bytes'] / 2**20:.0f} MiB",
                *(f"{run['losses'][step - 1]:.4f}" for step in shown),
            ]
            for backend, run in runs.items()
        ),
    )
    gap = max(abs(a - b) / b for a, b in zip(ours, theirs, strict=True))
    return (
        f"{table}\n\nThe two curves differ by at most {gap:.1e} of the loss at any step. "
        f"Measured on {where['hardware']}, {where['threads']} threads, torch {where['torch']}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    runs, where = measure(Size(), STEPS, device), machine.describe(device)
    result = {"machine": where, "size": Size()._asdict(), "runs": runs}
    machine.RESULTS.mkdir(exist_ok=True)
    path = machine.RESULTS / f"transformer-{torch.device(device).type}.json"
    path.write_text(json.dumps(result, indent=1) + "\n")
    print(text := markdown(runs, where))
    if device == "cpu":
        docs.replace_section("transformer", text)


if __name__ == "__main__":
    main()

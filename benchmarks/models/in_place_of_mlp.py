"""An atlas in place of a small transformer's MLPs, beside an MLP with as many parameters.

python -m benchmarks.models.in_place_of_mlp
"""

import json
import math
import statistics
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

import fastatlas
from benchmarks import docs, machine

DIM, N_HEADS, N_BLOCKS, N_TOKENS = 64, 4, 2, 128
N_CHARTS, CHART_DIM = 16, 16
MLP_WIDTH = 272  # which gives the MLP 35,152 parameters, and the atlas has 35,088
STEPS, WARMUP_STEPS, BATCH, LENGTH = 1000, 50, 16, 32
FIRST_RATE = 0.01
TUNING_SEED, REPORTED_SEEDS = 0, (1, 2, 3)


class AtlasMLP(nn.Module):
    """The recipe in docs/recipes/choose-a-layer.md."""

    def __init__(self, dim: int, n_charts: int, chart_dim: int) -> None:
        super().__init__()
        self.atlas = fastatlas.AtlasAutoencoder(dim, n_charts, chart_dim, decoder_activation="identity")
        self.atlas.gate.temperature.fill_(dim**0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.atlas.n_charts * self.atlas(x)


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(DIM, MLP_WIDTH), nn.GELU(), nn.Linear(MLP_WIDTH, DIM))


CONTENDERS: dict[str, Callable[[], nn.Module]] = {
    "A GELU MLP": mlp,
    "`AtlasMLP`": lambda: AtlasMLP(DIM, N_CHARTS, CHART_DIM),
    "A default `AtlasAutoencoder`": lambda: fastatlas.AtlasAutoencoder(DIM, N_CHARTS, CHART_DIM),
}


class Block(nn.Module):
    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(DIM), nn.LayerNorm(DIM)
        self.qkv, self.projection = nn.Linear(DIM, 3 * DIM), nn.Linear(DIM, DIM)
        self.mlp = mlp

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, N_HEADS, -1))
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4)  # each [batch, heads, length, width]
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    def __init__(self, make_mlp: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(N_TOKENS, DIM), nn.Embedding(LENGTH, DIM)
        self.blocks = nn.Sequential(*(Block(make_mlp()) for _ in range(N_BLOCKS)))
        self.head = nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, N_TOKENS))

    def forward(self, text: Tensor) -> Tensor:
        """The cross-entropy of each next character in `text` [batch, LENGTH + 1]."""
        logits = self.head(self.blocks(self.tokens(text[:, :-1]) + self.positions.weight))
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def load_text() -> tuple[Tensor, Tensor]:
    """Windows of Python's help pages: to train on, and from every tenth page to validate on."""
    pages = list(dict.fromkeys(topics.values()))

    def windows(chosen: list[str], stride: int) -> Tensor:
        characters = " ".join(" ".join(chosen).split()).encode("ascii", "ignore")
        return torch.tensor(list(characters)).unfold(0, LENGTH + 1, stride)

    training = [page for index, page in enumerate(pages) if index % 10]
    return windows(training, 1), windows(pages[::10], LENGTH)


def trained(make_mlp: Callable[[], nn.Module], rate: float, seed: int) -> Transformer:
    """By AdamW, with a warm-up and a cosine decay. A seed gives every contender the same batches."""
    training, _ = load_text()
    generator = torch.Generator().manual_seed(seed)
    torch.manual_seed(seed)
    model = Transformer(make_mlp)
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    for step in range(STEPS):
        warmup = min((step + 1) / WARMUP_STEPS, 1)
        optimizer.param_groups[0]["lr"] = rate * warmup * (1 + math.cos(math.pi * step / STEPS)) / 2
        batch = training[torch.randint(len(training), (BATCH,), generator=generator)]
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


def run(name: str, rate: float, seed: int) -> dict[str, Any]:
    """The validation loss, and for each atlas the exponential of its gate's mean entropy."""
    model = trained(CONTENDERS[name], rate, seed)
    charts_per_row = []

    def count_charts(layer: fastatlas.AtlasAutoencoder, inputs: tuple[Tensor]) -> None:
        entropy = torch.special.entr(layer.route(*inputs).alpha).sum(-1)
        charts_per_row.append(float(entropy.mean().exp()))

    for module in model.modules():
        if isinstance(module, fastatlas.AtlasAutoencoder):
            module.register_forward_pre_hook(count_charts)
    _, validation = load_text()
    result = {"rate": rate, "seed": seed, "loss": float(model(validation)), "charts_per_row": charts_per_row}
    print(name, result, flush=True)
    return result


def measure(name: str) -> dict[str, list[dict[str, Any]]]:
    """On one seed, find a rate that beats its half and its double. Then report that rate on other seeds."""
    tuning: dict[float, dict[str, Any]] = {}
    best_rate = FIRST_RATE
    while untried := [rate for rate in (best_rate / 2, best_rate, best_rate * 2) if rate not in tuning]:
        tuning |= {rate: run(name, rate, TUNING_SEED) for rate in untried}
        best_rate = min(tuning, key=lambda rate: tuning[rate]["loss"])
    reported = [run(name, best_rate, seed) for seed in REPORTED_SEEDS]
    return {"tuning": list(tuning.values()), "reported": reported}


def markdown(result: dict[str, Any]) -> str:
    def row(name: str, runs: list[dict[str, Any]]) -> list[object]:
        losses = [run["loss"] for run in runs]
        counts = [count for run in runs for count in run["charts_per_row"]]
        return [
            name,
            runs[0]["rate"],
            f"{statistics.mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})",
            f"{statistics.mean(counts):.1f}" if counts else "",
        ]

    header = ["In the MLP's place", "Best rate", "Validation loss: mean (range)", "Charts for each row"]
    table = docs.table(header, (row(name, runs["reported"]) for name, runs in result["runs"].items()))
    return f"{table}\n\nMeasured on {result['machine']['hardware']} with torch {result['machine']['torch']}."


def main() -> None:
    result = {"machine": machine.describe(), "runs": {name: measure(name) for name in CONTENDERS}}
    (machine.RESULTS / "in-place-of-mlp.json").write_text(json.dumps(result) + "\n")
    docs.replace_section("in-place-of-mlp", markdown(result))
    print(markdown(result))


if __name__ == "__main__":
    main()

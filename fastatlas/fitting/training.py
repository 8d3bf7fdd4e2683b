"""Gradient descent on a placed atlas, watched on held-out rows and kept from changing the topology."""

import math
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy

import torch
from torch import Tensor
from torch.optim.adam import adam

from fastatlas.fitting.dataset import BATCH_ROWS
from fastatlas.fitting.result import Checkpoint
from fastatlas.geometry import row_blocks
from fastatlas.layer import AtlasAutoencoder, atlas_loss
from fastatlas.topology.reading import Betti

_RATE = 2e-3
_ROWS_AT_FULL_RATE = 4  # for each chart in a batch
# Enough to keep each decoder the inverse of its encoder. More stops the charts from correcting each other.
_CHART_WEIGHT = 0.1
_CHECKPOINTS = 5
_EPOCHS = 12
_STEP_RANGE = (300, 1000)
_LEAST_STEPS = 150  # however much they cost
_TRAINING_FLOP = 1.9e12  # some twenty seconds of two CPU cores


def default_steps(n_rows: int, layer: AtlasAutoencoder) -> int:
    """A fixed number of epochs, cut short by a count of operations, never by a clock, so that fits repeat."""
    per_step = 14 * BATCH_ROWS * layer.dim * layer.chart_dim * (layer.top_k or layer.n_charts)
    per_step += 400 * sum(parameter.numel() for parameter in layer.parameters())  # Adam waits on memory
    wanted = min(max(_EPOCHS * n_rows // BATCH_ROWS, _STEP_RANGE[0]), _STEP_RANGE[1])
    return max(min(wanted, int(_TRAINING_FLOP / per_step)), _LEAST_STEPS)


class _Adam:
    """torch's fused update. `torch.optim.Adam` imports the compiler, which outlasts a small fit."""

    def __init__(self, parameters: Iterable[Tensor], rate: float) -> None:
        self.parameters, self.rate = list(parameters), rate
        self._means = [torch.zeros_like(parameter) for parameter in self.parameters]
        self._squares = [torch.zeros_like(parameter) for parameter in self.parameters]
        self._counts = [parameter.new_zeros(()) for parameter in self.parameters]

    @torch.no_grad()
    def step(self, share_of_rate: float) -> None:
        grads = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if grads:
            rate = self.rate * share_of_rate
            adam(
                self.parameters, grads, self._means, self._squares, [], self._counts, fused=True, lr=rate,
                amsgrad=False, beta1=0.9, beta2=0.99, weight_decay=0.0, eps=1e-10, maximize=False,
            )  # fmt: skip


@torch.no_grad()
def mean_losses(layer: AtlasAutoencoder, rows: Tensor) -> tuple[float, float, float]:
    """Reconstruction, chart error and entropy."""
    totals = torch.zeros(3, dtype=torch.float64, device="cpu")
    for block in row_blocks(rows, max(layer.dim, layer.n_charts)):
        loss = atlas_loss(block, layer(block, return_details=True))
        totals += torch.stack([loss.reconstruction, loss.chart, loss.entropy]).cpu().double() * len(block)
    reconstruction, chart, entropy = (totals / len(rows)).tolist()
    return reconstruction, chart, entropy


def train(
    layer: AtlasAutoencoder,
    batches: Iterator[Tensor],
    steps: int,
    held_out: Tensor,
    read_betti: Callable[[], Betti],
    wanted: Betti | None,
    on_step: Callable[[], object],
) -> tuple[tuple[Checkpoint, ...], int]:
    """Train, and leave `layer` at the checkpoint with the least held-out error, whose index is returned.

    If the layer starts with the `wanted` Betti numbers and a checkpoint finds others, the layer goes back to
    the best checkpoint and carries on with its gate frozen. W depends on the gate alone.
    """
    # With more charts each sees fewer rows of a batch, and its steps are noisier.
    rate = _RATE * min(BATCH_ROWS / (_ROWS_AT_FULL_RATE * layer.n_charts), 1)
    optimizers = (
        _Adam(layer.parameters(recurse=False), rate),
        _Adam(layer.gate.parameters(), rate),
    )
    history = [Checkpoint(0, *mean_losses(layer, held_out), read_betti())]
    guarded, frozen = history[0].betti == wanted, False
    kept, best = 0, deepcopy(layer.state_dict())
    stops = {math.ceil(steps * (count + 1) / _CHECKPOINTS) for count in range(_CHECKPOINTS)}
    for step in range(1, steps + 1):
        batch = next(batches)
        loss = atlas_loss(batch, layer(batch, return_details=True), chart_weight=_CHART_WEIGHT)
        # In the frame's units, so that Adam's epsilon means the same for all data.
        (loss.total / layer.scale.square()).backward()
        warm_up = min(20 * step / steps, 1)
        for optimizer in optimizers:
            optimizer.step(warm_up * (1 + math.cos(math.pi * (step - 1) / steps)) / 2)
        layer.zero_grad()
        on_step()
        if step not in stops:
            continue
        losses = mean_losses(layer, held_out)
        history.append(Checkpoint(step, *losses, history[0].betti if frozen else read_betti()))
        if guarded and history[-1].betti != wanted:
            layer.load_state_dict(best)
            layer.gate.requires_grad_(False)
            frozen = True
        elif history[-1].reconstruction < history[kept].reconstruction:
            kept, best = len(history) - 1, deepcopy(layer.state_dict())
    layer.load_state_dict(best)
    layer.gate.requires_grad_(True)
    return tuple(history), kept

"""How `fit` trains: for how long, and which of the states along the way it keeps."""

import math
from collections.abc import Sequence
from copy import deepcopy

import numpy as np

from fastatlas.fitting.dataset import Dataset
from fastatlas.fitting.gate_choice import clarity
from fastatlas.fitting.gate_reading import layer_overlaps
from fastatlas.fitting.result import Checkpoint
from fastatlas.fitting.survey import Survey
from fastatlas.layer import AtlasAutoencoder
from fastatlas.topology.plateaus import FLOOR
from fastatlas.topology.reading import Filtration, Topology
from fastatlas.training import mean_losses, train_with_pauses

_BATCH_ROWS = 256
_REFERENCE_ELEMENTS = 1 << 23  # in a batch's [rows, charts, D] tensors, which only the kernels do without
_LEAST_BATCH_ROWS = 16
_CHECKPOINTS = 5
_EPOCHS = 12
_STEP_RANGE = (300, 1000)
_LEAST_STEPS = 150  # however much they cost
_TRAINING_FLOP = 1.9e12  # some twenty seconds of two CPU cores


def default_steps(n_rows: int, layer: AtlasAutoencoder) -> int:
    """A fixed number of epochs, cut short by a count of operations, never by a clock, so that fits repeat."""
    per_step = 14 * _BATCH_ROWS * layer.dim * layer.chart_dim * (layer.top_k or layer.n_charts)
    per_step += 400 * sum(parameter.numel() for parameter in layer.parameters())  # Adam waits on memory
    wanted = min(max(_EPOCHS * n_rows // _BATCH_ROWS, _STEP_RANGE[0]), _STEP_RANGE[1])
    return max(min(wanted, int(_TRAINING_FLOP / per_step)), _LEAST_STEPS)


def _batch_rows(layer: AtlasAutoencoder, backend: str) -> int:
    if backend != "reference":
        return _BATCH_ROWS
    affordable = _REFERENCE_ELEMENTS // ((layer.top_k or layer.n_charts) * layer.dim)
    return max(min(affordable, _BATCH_ROWS), _LEAST_BATCH_ROWS)


def train_charts(
    layer: AtlasAutoencoder,
    dataset: Dataset,
    steps: int,
    backend: str,
    surveys: Sequence[Survey],
    progress: bool,
    rng: np.random.Generator,
) -> tuple[tuple[Checkpoint, ...], int]:
    """Train, and leave `layer` at the checkpoint with the least held-out error, whose index is returned.

    If a checkpoint shows the answer of `surveys` less clearly than the first, the layer goes back to the best
    one and carries on with its gate frozen. W depends on the gate alone.
    """

    def read() -> Topology:
        return Filtration(layer_overlaps(layer, [dataset.overlap_rows]).compute(), FLOOR).read(insist=True)

    first, validation = read(), dataset.validation.to(dataset.layer_device)
    history = [Checkpoint(0, *mean_losses(layer, validation), first.betti)]
    kept, best = 0, deepcopy(layer.state_dict())
    frozen = any(survey.is_sheet for survey in surveys)  # no reading would show a shortcut across a sheet

    def keep_or_rewind(step: int) -> None:
        nonlocal kept, best, frozen
        reading = first if frozen else read()
        history.append(Checkpoint(step, *mean_losses(layer, validation), reading.betti))
        if clarity(reading, surveys) < clarity(first, surveys):
            layer.load_state_dict(best)
            layer.gate.requires_grad_(False)
            frozen = True
        elif history[-1].reconstruction < history[kept].reconstruction:
            kept, best = len(history) - 1, deepcopy(layer.state_dict())

    if steps:
        layer.gate.requires_grad_(not frozen)
        batch_rows = _batch_rows(layer, backend)
        train_with_pauses(
            layer,
            dataset.batches(batch_rows, rng),
            steps=steps,
            batch_size=batch_rows,
            seed=int(rng.integers(2**31)),
            progress=progress,
            pause_every=math.ceil(steps / _CHECKPOINTS),
            on_pause=keep_or_rewind,
        )
        layer.load_state_dict(best)
        layer.gate.requires_grad_(True)
    return tuple(history), kept

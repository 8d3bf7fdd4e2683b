"""Moving the charts and features that a sample leaves unused to where its error is largest."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastatlas._modes import evaluating
from fastatlas._precision import without_autocast, without_tf32
from fastatlas.geometry import gated_charts, row_blocks, squared_distances
from fastatlas.layer import gates
from fastatlas.layer.dictionary import ENCODER_GAIN
from fastatlas.layer.initialization import chart_state

_DEAD_SHARE = 0.05  # of an even one, as `read_topology` counts it
# What torch's optimizers divide a step by. From zero, late in a run, it would make a chart's first steps
# many times too long, and throw it off the data again.
_GRADIENT_SIZES = ("exp_avg_sq", "max_exp_avg_sq", "exp_inf", "square_avg", "sum")


def revive(layer: Any, sample: Tensor, optimizer: torch.optim.Optimizer | None, seed: int) -> int:
    """`layer` is an `AtlasAutoencoder`, and `sample` [N, D] has been checked."""
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer or None, got {type(optimizer).__name__}")
    generator = torch.Generator().manual_seed(seed)
    with without_autocast(sample.device), without_tf32(), evaluating(layer):
        count = 0
        if isinstance(layer.gate, gates.DistanceGate | gates.LinearGate):
            count += _revive_charts(layer, sample, optimizer, generator)
        if layer.dictionary is not None:
            count += _revive_features(layer, sample, optimizer, generator)
    return count


def _blocks(layer: Any, sample: Tensor) -> tuple[Tensor, ...]:
    return row_blocks(sample.to(layer.enc_weight.dtype), max(layer.dim, layer.top_k or layer.n_charts))


def _worst_rows(errors: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Up to `count` distinct rows, drawn in proportion to their `errors` [N], which keeps them apart."""
    if not errors.isfinite().all():
        raise ValueError("the layer must give finite rows to be revived, got NaN or infinity")
    waits = torch.empty(len(errors), device="cpu").exponential_(generator=generator)
    return (errors / waits.to(errors)).topk(min(count, int(errors.count_nonzero()))).indices


def _replace(
    module: nn.Module, dead: Tensor, state: Mapping[str, Tensor], optimizer: torch.optim.Optimizer | None
) -> None:
    """Give the `dead` rows of each named tensor new values, no momentum, and the others' mean step size."""
    for name, values in state.items():
        tensor = getattr(module, name)
        tensor[dead] = values.to(tensor.dtype)
        history = {} if optimizer is None else optimizer.state.get(tensor, {})
        for key, past in {"grad": tensor.grad, **history}.items():
            if isinstance(past, Tensor) and past.shape == tensor.shape:
                past[dead] = 0
                if key in _GRADIENT_SIZES:
                    past[dead] = past.sum(0) / max(len(past) - len(dead), 1)


def _revive_charts(
    layer: Any, sample: Tensor, optimizer: torch.optim.Optimizer | None, generator: torch.Generator
) -> int:
    mass, errors, mains = sample.new_zeros(layer.n_charts), [], []
    for block in _blocks(layer, sample):
        _, output = layer._mix(block, None, True)
        alpha, charts = output.alpha, output.charts
        if charts is not None:
            mass.index_put_((charts.flatten(),), alpha.flatten(), accumulate=True)
        else:
            mass += alpha.sum(0)
        errors.append(output.chart_error)
        mains.append(alpha.argmax(1) if charts is None else charts[:, 0])
    dead = (mass < _DEAD_SHARE * mass.mean()).nonzero()[:, 0]
    seeds = _worst_rows(torch.cat(errors), len(dead), generator)
    if not len(dead := dead[: len(seeds)]):
        return 0

    # On the row itself, a centre in many dimensions would win that row alone.
    rows, share = (sample - layer.centre) / layer.scale, max(len(sample) // layer.n_charts, 2)
    near = [block.topk(share, largest=False).indices for block in squared_distances(rows[seeds], rows)]
    centres = nn.functional.embedding_bag(torch.cat(near), rows, mode="mean")
    _replace(layer.gate, dead, layer.gate.sprouts(centres, torch.cat(mains)[seeds]), optimizer)

    def alpha_of(block: Tensor) -> Tensor:
        return layer.gate(block).softmax(-1)[:, dead]  # type: ignore[no-any-return]

    lift = (layer.centre - layer.shift) / layer.scale
    _replace(
        layer, dead, chart_state(gated_charts(rows, alpha_of, len(dead), layer.chart_dim), lift), optimizer
    )
    if layer.overlap is not None:
        layer.overlap.forget(dead)
    return len(dead)


def _revive_features(
    layer: Any, sample: Tensor, optimizer: torch.optim.Optimizer | None, generator: torch.Generator
) -> int:
    dictionary, misses = layer.dictionary, []
    unused = torch.ones_like(dictionary.enc_bias, dtype=torch.bool)
    for block in _blocks(layer, sample):
        x_hat, values, indices = dictionary(
            block, layer._mix(block, None)[0], None, layer.scale, layer.backend
        )
        unused[indices[values > 0]] = False
        misses.append(block.to(sample.dtype) - x_hat)
    missed, dead = torch.cat(misses), unused.nonzero()[:, 0]
    seeds = _worst_rows(missed.square().sum(1), len(dead), generator)
    directions = nn.functional.normalize(missed[seeds], eps=torch.finfo(missed.dtype).tiny)
    state = {
        "enc_weight": ENCODER_GAIN * directions,
        "enc_bias": directions.new_zeros(()),
        "dec_weight": directions,
    }
    _replace(dictionary, dead[: len(seeds)], state, optimizer)
    return len(seeds)

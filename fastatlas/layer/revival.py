"""Finding the charts and features that are dead, and moving them to where the layer's error is largest.

Dead means unused in training for long enough, and also unused by a sample of the layer's current input.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastatlas._torch import evaluating, to_float64, without_autocast, without_tf32
from fastatlas.geometry import gated_charts, row_blocks, squared_distances
from fastatlas.layer import curved, gates, optimizers
from fastatlas.layer.dictionary import ENCODER_GAIN
from fastatlas.layer.huge_rows import find_extent
from fastatlas.layer.initialization import chart_state
from fastatlas.layer.usage import Usage

_DEAD_SHARE = 0.05  # of an even share, as `read_topology` counts it
# A sample must give each chart or feature this many rows on average. Then it misses one in 3,000 by chance.
_LEAST_SAMPLE_USES = 8
# How many training rows must pass without a use. More spares rarer charts and features; less revives sooner.
_IDLE_ROWS_PER_CHART = 16
_IDLE_ROWS_PER_FEATURE_USE = 256  # times the rows between two uses of an average feature
_LEAST_IDLE_ROWS_IF_RARE = 50_000  # for features, and for charts that were trained before the counts began
# The wait also grows to half of the run so far, up to this. Otherwise a rare one would sooner or later have a
# gap that is long enough.
_LONGEST_GROWN_WAIT = 1_000_000


def check_sample_size(layer: Any, sample: Tensor) -> None:
    """Refuse a sample that would miss live charts or features by chance."""
    least = _LEAST_SAMPLE_USES * max(layer.n_charts if _can_move_charts(layer) else 1, _rows_per_use(layer))
    if len(sample) < least:
        raise ValueError(
            f"sample must have at least {least} rows to tell what is dead, got {len(sample)}. "
            "Join several batches of the layer's current input."
        )


def revive_on_sample(
    layer: Any,
    sample: Tensor,
    optimizer: torch.optim.Optimizer | None,
    seed: int,
    group: "dist.ProcessGroup | None",
) -> int:
    """`AtlasAutoencoder.revive`, once its arguments are checked. All ranks in `group` call it alike."""
    idle_charts, n_trained = _idle_rows(layer._chart_usage, group, sample.device)
    # A layer that has seen hardly more rows than the sample has learnt little, so nothing is waited for.
    was_loaded = layer._chart_usage.was_loaded
    is_new = n_trained <= 2 * len(sample) and not was_loaded
    charts = idle_charts >= (0 if is_new else _wait_for_charts(idle_charts, n_trained, was_loaded))
    features = None
    if layer.dictionary is not None:
        idle_features, n_trained = _idle_rows(layer._feature_usage, group, sample.device)
        features = idle_features >= (n_trained if is_new else _wait_for_features(layer, n_trained))
    # Scattered huge rows have the largest errors, so they would attract all that moves.
    is_scattered = find_extent(sample, layer.chart_dim).loss_weights(sample) == 0
    return _revive(layer, sample[~is_scattered], charts, features, optimizer, seed)


@torch.no_grad()
def revive_in_training(
    layer: Any,
    sample: Tensor,
    optimizer: torch.optim.Optimizer,
    seed: int,
    n_rows: int | None = None,
    group: "dist.ProcessGroup | None" = None,
    is_pretrained: bool = False,
) -> int:
    """Revival for `train`. Training alone shows what is dead, so `sample` [N, D] may be small.

    `n_rows` is the size of the data set, if known: what two passes over it have not used is dead. All ranks
    in `group` call this with the same sample. `is_pretrained` says that the run began from given weights.
    Returns how many charts and features moved.
    """
    sample = layer._as_sample(sample)
    two_passes = torch.inf if n_rows is None else 2 * n_rows
    idle_charts, n_trained = _idle_rows(layer._chart_usage, group, sample.device)
    charts = idle_charts >= min(_wait_for_charts(idle_charts, n_trained, is_pretrained), two_passes)
    features = None
    if layer.dictionary is not None:
        idle_features, n_trained = _idle_rows(layer._feature_usage, group, sample.device)
        features = idle_features >= min(_wait_for_features(layer, n_trained), two_passes)
    return _revive(layer, sample, charts, features, optimizer, seed)


def _can_move_charts(layer: Any) -> bool:
    return isinstance(layer.gate, gates.DistanceGate | gates.LinearGate)


def _rows_per_use(layer: Any) -> int:
    """How many rows lie between two uses of an average feature."""
    return 0 if layer.dictionary is None else -(-layer.n_features // layer.feature_k)


def _wait_for_charts(idle_rows: Tensor, n_trained: int, is_pretrained: bool) -> int:
    """How many rows must pass without a use. `idle_rows` [m] says how many have passed for each chart."""
    wait = max(_IDLE_ROWS_PER_CHART * len(idle_rows), min(n_trained // 2, _LONGEST_GROWN_WAIT))
    # A pretrained layer may have charts for rare rows. But if most charts are idle, its input has moved.
    has_input_moved = 2 * int((idle_rows >= wait).sum()) >= len(idle_rows)
    return max(wait, _LEAST_IDLE_ROWS_IF_RARE) if is_pretrained and not has_input_moved else wait


def _wait_for_features(layer: Any, n_trained: int) -> int:
    least = max(_LEAST_IDLE_ROWS_IF_RARE, _IDLE_ROWS_PER_FEATURE_USE * _rows_per_use(layer))
    return max(least, min(n_trained // 2, _LONGEST_GROWN_WAIT))


def _idle_rows(usage: Usage, group: "dist.ProcessGroup | None", device: torch.device) -> tuple[Tensor, int]:
    """For each chart or feature, the rows since any rank used it; and the rows of all ranks together."""
    counts = usage.counts.to(device)
    if group is None:
        return counts[:-1], int(counts[-1])
    by_rank = [torch.empty_like(counts) for _ in range(dist.get_world_size(group))]
    dist.all_gather(by_rank, counts, group=group)
    stacked = to_float64(torch.stack(by_rank))
    idle, n_rows = stacked[:, :-1], stacked[:, -1:]
    # Ranks step together, so a share of one rank's rows is the same share of everyone's.
    idle_share = (idle / n_rows).nan_to_num(1.0).amin(0)
    return (idle_share * n_rows.sum()).round().long().to(device), int(n_rows.sum())


def _revive(
    layer: Any,
    sample: Tensor,
    idle_charts: Tensor,
    idle_features: Tensor | None,
    optimizer: torch.optim.Optimizer | None,
    seed: int,
) -> int:
    """Move those of `idle_charts` [m] and `idle_features` [F], both bool, that `sample` does not use."""
    generator = torch.Generator().manual_seed(seed)
    count = 0
    with without_autocast(sample.device), without_tf32(), evaluating(layer):
        if _can_move_charts(layer) and idle_charts.any():
            count += _revive_charts(layer, sample, idle_charts, optimizer, generator)
        if idle_features is not None and idle_features.any():
            count += _revive_features(layer, sample, idle_features, optimizer, generator)
    return count


def _blocks(layer: Any, sample: Tensor) -> tuple[Tensor, ...]:
    return row_blocks(sample.to(layer.enc_weight.dtype), max(layer.dim, layer.top_k or layer.n_charts))


def _worst_rows(errors: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Up to `count` distinct rows, drawn in proportion to their `errors` [N], which keeps them apart."""
    if not errors.isfinite().all():
        raise ValueError("the layer must give finite rows to be revived, got NaN or infinity")
    noise = torch.empty(len(errors), device="cpu").exponential_(generator=generator)
    return (errors / noise.to(errors)).topk(min(count, int(errors.count_nonzero()))).indices


def _replace(
    module: nn.Module, dead: Tensor, values: Mapping[str, Tensor], optimizer: torch.optim.Optimizer | None
) -> None:
    """Write `values` to the `dead` rows of the tensors that they name. Reset those rows in the optimizer."""
    tensors = [getattr(module, name) for name in values]
    for tensor, value in zip(tensors, values.values(), strict=True):
        tensor[dead] = value.to(tensor.dtype)
    optimizers.restart_rows(tensors, dead, optimizer)


def _revive_charts(
    layer: Any,
    sample: Tensor,
    idle: Tensor,
    optimizer: torch.optim.Optimizer | None,
    generator: torch.Generator,
) -> int:
    mass, errors, mains = sample.new_zeros(layer.n_charts), [], []
    for block in _blocks(layer, sample):
        _, output = layer._mix(block, None, in_detail=True)
        alpha, charts = output.alpha, output.charts
        if charts is not None:
            mass.index_put_((charts.flatten(),), alpha.flatten(), accumulate=True)
        else:
            mass += alpha.sum(0)
        errors.append(output.chart_error)
        mains.append(alpha.argmax(1) if charts is None else charts[:, 0])
    main = torch.cat(mains)
    unused = (mass < _DEAD_SHARE * mass.mean()).index_fill_(0, main, False)
    dead = (idle & unused).nonzero()[:, 0]
    seeds = _worst_rows(torch.cat(errors), len(dead), generator)
    dead = dead[: len(seeds)]
    if not len(dead):
        return 0

    # A new centre is the mean of the rows near its seed. In many dimensions, a centre on the seed itself
    # would win that row alone.
    rows = (sample - layer.centre) / layer.scale
    n_near = max(len(sample) // layer.n_charts, 2)
    near = [block.topk(n_near, largest=False).indices for block in squared_distances(rows[seeds], rows)]
    centres = nn.functional.embedding_bag(torch.cat(near), rows, mode="mean")
    if layer.overlap is not None:
        layer.overlap._clear_if_stale()  # while the weights can still show it
        layer.overlap.forget(dead)
    _replace(layer.gate, dead, layer.gate.parameters_for_revived_charts(centres, main[seeds]), optimizer)

    def alpha_of(block: Tensor) -> Tensor:
        return layer.gate(block).softmax(-1)[:, dead]  # type: ignore[no-any-return]

    local_charts = gated_charts(rows, alpha_of, len(dead), layer.chart_dim)
    centre_in_frame = (layer.centre - layer.shift) / layer.scale
    state = chart_state(local_charts, centre_in_frame)
    if layer.hidden_dim is not None:
        state = curved.starting_flat(state, layer.hidden_dim, generator)
    _replace(layer, dead, state, optimizer)
    layer._chart_usage.restart(dead)
    layer._note_new_frame()
    return len(dead)


def _revive_features(
    layer: Any,
    sample: Tensor,
    idle: Tensor,
    optimizer: torch.optim.Optimizer | None,
    generator: torch.Generator,
) -> int:
    dictionary, unused, residuals = layer.dictionary, idle.clone(), []
    for block in _blocks(layer, sample):
        mixed, _ = layer._mix(block, None)
        x_hat, values, indices = dictionary(block, mixed, None, layer.scale, layer.backend)
        unused[indices[values > 0]] = False
        residuals.append(block.to(sample.dtype) - x_hat)
    residual, dead = torch.cat(residuals), unused.nonzero()[:, 0]
    seeds = _worst_rows(residual.square().sum(1), len(dead), generator)
    dead = dead[: len(seeds)]
    if not len(dead):
        return 0

    directions = nn.functional.normalize(residual[seeds], eps=torch.finfo(residual.dtype).tiny)
    state = {
        "enc_weight": ENCODER_GAIN * directions,
        "enc_bias": directions.new_zeros(()),
        "dec_weight": directions,
    }
    _replace(dictionary, dead, state, optimizer)
    layer._feature_usage.restart(dead)
    return len(dead)

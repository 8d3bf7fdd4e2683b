"""`describe`: one pass over a cache, to learn what each chart and each feature stands for."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from fastatlas.analysis.description.results import Description
from fastatlas.analysis.description.summaries import (
    N_NEIGHBOURS,
    ChartSummary,
    FeatureSummary,
    Neighbours,
    TokenSummary,
    as_records,
)
from fastatlas.analysis.description.tallies import Records
from fastatlas.analysis.description.texts import Texts
from fastatlas.analysis.description.token_labels import Tokenizer, TokenLabels
from fastatlas.analysis.rows import check_layer, inspecting
from fastatlas.geometry import row_blocks
from fastatlas.layer import AtlasAutoencoder, OverlapTracker
from fastatlas.models.cache import ActivationCache, Shard

_LEAST_OVERLAP = 1e-3  # relative: the top of read_topology's default window


def describe(
    layer: AtlasAutoencoder,
    cache: ActivationCache,
    *,
    tokenizer: Tokenizer | None = None,
    model_name: str | None = None,
) -> Description:
    """Say what each of the layer's charts and features stands for, from one pass over `cache`.

    Its memory does not depend on the cache's length. It holds one shard, a fixed number of counts and
    examples, some more for each chart and feature, and a count for each distinct token. For m charts, it also
    holds one overlap matrix of 8 m^2 bytes.

    Args:
        layer: a trained layer. It is not changed.
        cache: from `cache_activations`, of the module that the layer was trained on.
        tokenizer: anything with `decode(ids) -> str`. Without one, tokens are shown as their ids.
        model_name: the title of the page. By default, the name that a Hugging Face `tokenizer` was loaded by.

    Returns:
        A `Description`, with an entry for each chart and each feature. Its `save_html` writes the page.

    Example:
        >>> model, batches = torch.nn.Embedding(100, 8), [torch.randint(100, (6, 5))]
        >>> cache = fastatlas.cache_activations(model, "", batches, "activations")
        >>> layer = fastatlas.AtlasAutoencoder(8, n_charts=4, chart_dim=2)
        >>> description = fastatlas.describe(layer, cache, model_name="toy")
        >>> len(description.charts), sum(chart.n_rows for chart in description.charts)
        (4, 30)
    """
    _check_arguments(layer, cache, model_name)
    labels = TokenLabels(tokenizer)
    charts = ChartSummary(layer.n_charts, layer.chart_dim)
    tokens = TokenSummary(layer.n_charts)
    features = (
        FeatureSummary(layer.n_features, layer.feature_k) if layer.n_features and layer.feature_k else None
    )
    tracker = OverlapTracker(layer.n_charts, backend=layer.backend, device=layer.scale.device)

    with inspecting(layer):
        for block in _blocks(layer, cache):
            rows = block.rows.to(layer.scale.device)
            alpha, chosen = layer._overlap_weights(rows)
            tracker.update(alpha, charts=chosen)
            main = alpha.argmax(1) if chosen is None else chosen[:, 0]

            rows = rows.to(layer.enc_weight)
            coordinates = layer.encode(rows, main)
            errors = (layer.decode(coordinates, main).float() - rows.float()).norm(dim=1)
            _check_finite("the layer's output", errors.cpu()[:, None], block)
            main_charts, records = _as_array(main), _records(block, slice(None), errors)
            charts.add(main_charts, records, _as_array(coordinates))
            tokens.add(main_charts, records)

            if features is not None:
                values, indices = (part.cpu() for part in layer.features(rows))
                row, slot = (values > 0).nonzero().T
                records = _records(block, row, values[row, slot])
                features.add(_as_array(indices[row, slot]), records, main_charts[row.numpy()])

    pairs = tokens.pairs()
    quoted = charts.quoted_rows() + [pair.examples for pair in pairs]
    texts = Texts(cache, labels, quoted + (features.quoted_rows() if features else []))
    return Description(
        module_name=cache.module_name,
        n_rows=cache.n_rows,
        charts=charts.entries(
            texts,
            tokens=tokens.commonest_in_charts(),
            features=features.commonest_in_charts() if features else {},
            neighbours=_neighbours(tracker),
        ),
        features=features.entries(texts, cache.n_rows) if features else (),
        tokens=tokens.entries(texts, pairs),
        model_name=_name_of(tokenizer) if model_name is None else model_name,
        has_tokenizer=tokenizer is not None,
    )


def _check_arguments(layer: AtlasAutoencoder, cache: ActivationCache, model_name: object) -> None:
    check_layer(layer)
    if not isinstance(cache, ActivationCache):
        raise TypeError(
            f"cache must be an ActivationCache, from cache_activations, got {type(cache).__name__}"
        )
    if cache.dim != layer.dim:
        raise ValueError(f"cache must hold rows of the layer's width, {layer.dim}, got {cache.dim}")
    if cache.n_rows == 0:
        raise ValueError("cache must hold at least one row, got none")
    if model_name is not None and not isinstance(model_name, str):
        raise TypeError(f"model_name must be a string or None, got {type(model_name).__name__}")


def _check_finite(name: str, values: Tensor, block: Shard) -> None:
    bad = ~values.isfinite().all(1)
    if bad.any():
        sequence, position = int(block.sequences[bad][0]), int(block.positions[bad][0])
        raise ValueError(
            f"{name} must be finite, got NaN or infinity at position {position} of sequence {sequence}"
        )


def _name_of(tokenizer: Tokenizer | None) -> str | None:
    """The name that it was loaded by. Of a folder we take only the last part, since pages get shared."""
    name = getattr(tokenizer, "name_or_path", None)
    if not name or not isinstance(name, str):
        return None
    path = Path(name)
    return path.resolve().name if path.is_absolute() or path.is_dir() else name


def _blocks(layer: AtlasAutoencoder, cache: ActivationCache) -> Iterator[Shard]:
    """The cache, a few rows at a time."""
    # Larger than most blocks, since each one walks through all the charts' weights.
    width = max(layer.dim, layer.n_charts, layer.n_features or 0) // 8 + 1
    for shard in cache.shards():
        for parts in zip(*(row_blocks(part, width) for part in shard), strict=True):
            block = Shard(*parts)
            _check_finite("cache", block.rows, block)
            yield block


def _records(block: Shard, rows: Tensor | slice, values: Tensor) -> Records:
    """The block's `rows`, each with its value, as the summaries take them."""
    return as_records(
        token=_as_array(block.token_ids[rows]),
        sequence=_as_array(block.sequences[rows]),
        position=_as_array(block.positions[rows]),
        value=_as_array(values),
    )


def _as_array(values: Tensor) -> NDArray[Any]:
    return (values.float() if values.is_floating_point() else values.long()).cpu().numpy()


def _neighbours(tracker: OverlapTracker) -> list[Neighbours]:
    """The strongest relative overlaps of each chart, as `read_topology` defines them."""
    total = tracker.total
    mass = total.diagonal().clamp(min=torch.finfo(total.dtype).tiny)
    found: list[Neighbours] = []
    for charts in row_blocks(torch.arange(len(mass), device=mass.device), len(mass)):
        # A chart with less than a row's weight lies wholly inside whichever chart gave it that.
        relative = total[charts] / torch.minimum(mass[charts, None], mass) * (mass >= 0.5)
        strongest, others = relative.scatter(1, charts[:, None], 0).topk(min(N_NEIGHBOURS, len(mass)))
        for weights, numbers in zip(strongest.tolist(), others.tolist(), strict=True):
            found.append([pair for pair in zip(numbers, weights, strict=True) if pair[1] > _LEAST_OVERLAP])
    return found

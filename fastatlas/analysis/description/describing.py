"""`describe`: one pass over a cache, to learn what each chart and each feature stands for."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastatlas.analysis.description.results import Description, Entry, Example
from fastatlas.analysis.description.tallies import Best, Commonest
from fastatlas.analysis.description.texts import Texts
from fastatlas.analysis.description.token_labels import Tokenizer
from fastatlas.analysis.rows import check_layer, inspecting
from fastatlas.geometry import row_blocks
from fastatlas.layer import AtlasAutoencoder, OverlapTracker
from fastatlas.models.cache import ActivationCache
from fastatlas.topology.persistence import Integers

_TOKENS, _EXAMPLES, _NEIGHBOURS = 16, 6, 8  # that an entry lists
_CHART_SAMPLE, _FEATURE_SAMPLE = 128, 24
_CANDIDATES = 2 * _EXAMPLES  # repeated text gives the same example again
_COUNTERS = 100
_LEAST_OVERLAP = 1e-3  # relative: the top of read_topology's default window

Neighbours = Sequence[tuple[int, float]]


class _Sightings(NamedTuple):
    """Rows, each with the chart or feature that has it."""

    owners: Integers
    token_ids: Integers
    sequences: Integers
    positions: Integers
    values: NDArray[np.float32]  # what ranks the examples
    coordinates: NDArray[np.float32]  # [n, d]


def _records(**columns: NDArray[np.generic]) -> NDArray[np.void]:
    kinds = [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]
    return np.asarray(np.rec.fromarrays(list(columns.values()), dtype=kinds)).view(kinds)


class _Census:
    """All that is kept about the charts, or about the features."""

    def __init__(self, n_owners: int, n_sampled: int, *, lowest_is_best: bool) -> None:
        self.counts = np.zeros(n_owners, dtype=np.int64)
        self._tokens = Commonest(n_owners, _COUNTERS)
        self._best, self._sample = Best(n_owners, _CANDIDATES), Best(n_owners, n_sampled)
        self._sign = -1.0 if lowest_is_best else 1.0
        self._rng = np.random.default_rng(0)

    def add(self, seen: _Sightings) -> None:
        self.counts += np.bincount(seen.owners, minlength=len(self.counts))
        known = seen.token_ids >= 0
        self._tokens.add(seen.owners[known], seen.token_ids[known])
        places = _records(sequence=seen.sequences, position=seen.positions, value=seen.values)
        self._best.add(seen.owners, self._sign * seen.values.astype(np.float64), places)
        points = _records(token=seen.token_ids, coordinates=seen.coordinates)
        self._sample.add(seen.owners, self._rng.random(len(points)), points)

    def entries(self, neighbours: Sequence[Neighbours], texts: Texts, n_rows: int) -> Iterator[Entry]:
        best = [records.tolist() for records in self._best.by_owner()]
        contexts = texts.contexts(record[:2] for records in best for record in records)
        found = zip(
            self.counts.tolist(), self._tokens.top(_TOKENS), best, self._sample.by_owner(), strict=True
        )
        for index, (count, tokens, records, sample) in enumerate(found):
            examples: dict[object, Example] = {}
            for sequence, position, value in records:
                text = contexts[sequence, position]
                examples.setdefault(
                    text if any(text) else (sequence, position), Example(*text, sequence, position, value)
                )
            yield Entry(
                index=index,
                n_rows=count,
                share=count / n_rows,
                tokens=tuple((texts.token(token_id), times) for token_id, times in tokens),
                examples=tuple(examples.values())[:_EXAMPLES],
                neighbours=tuple(neighbours[index]),
                coordinates=sample["coordinates"].copy(),
                labels=tuple(map(texts.token, sample["token"].tolist())),
            )


def describe(
    layer: AtlasAutoencoder, cache: ActivationCache, *, tokenizer: Tokenizer | None = None
) -> Description:
    """Say what each of the layer's charts and features stands for, from one pass over `cache`.

    Its memory does not grow with the cache. It holds one overlap matrix, of 8 m^2 bytes.

    Args:
        layer: a trained layer. It is not changed.
        cache: from `cache_activations`, of the module that the layer was trained on.
        tokenizer: anything with `decode(ids) -> str`. Without one, tokens are shown as their ids.

    Returns:
        A `Description`, with an entry for each chart and each feature.

    Example:
        >>> cache = cache_activations(torch.nn.Embedding(100, 8), "", [torch.randint(100, (6, 5))], "cache")
        >>> len(describe(AtlasAutoencoder(8, n_charts=4, chart_dim=2), cache).charts)
        4
    """
    check_layer(layer)
    if not isinstance(cache, ActivationCache):
        raise TypeError(
            f"cache must be an ActivationCache, from cache_activations, got {type(cache).__name__}"
        )
    if cache.dim != layer.dim:
        raise ValueError(f"cache must hold rows of the layer's width, {layer.dim}, got {cache.dim}")
    if cache.n_rows == 0:
        raise ValueError("cache must hold at least one row, got none")
    texts, n_features = Texts(cache, tokenizer), layer.n_features or 0
    charts = _Census(layer.n_charts, _CHART_SAMPLE, lowest_is_best=True)
    features, homes = (
        _Census(n_features, _FEATURE_SAMPLE, lowest_is_best=False),
        Commonest(n_features, _COUNTERS),
    )
    tracker = OverlapTracker(layer.n_charts, backend=layer.backend, device=layer.scale.device)
    with inspecting(layer):
        for rows, *origins in _blocks(layer, cache):
            alpha, chosen = layer._overlap_weights(rows)
            tracker.update(alpha, charts=chosen)
            main = alpha.argmax(1) if chosen is None else chosen[:, 0]
            rows = rows.to(layer.enc_weight)
            codes = layer.encode(rows, main)
            errors = (layer.decode(codes, main).float() - rows.float()).norm(dim=1)
            charts.add(_Sightings(*map(_as_array, (main, *origins, errors, codes))))
            if n_features:
                values, indices = (part.cpu() for part in layer.features(rows))
                row, slot = (values > 0).nonzero().T
                owners, values = indices[row, slot], values[row, slot]
                places = (origin[row] for origin in origins)
                features.add(_Sightings(*map(_as_array, (owners, *places, values, values[:, None]))))
                homes.add(_as_array(owners), _as_array(main.cpu()[row]))
    shares = [
        [(chart, times / count) for chart, times in commonest]
        for commonest, count in zip(homes.top(_NEIGHBOURS), features.counts.tolist(), strict=True)
    ]
    return Description(
        cache.module_name,
        cache.n_rows,
        tuple(charts.entries(_neighbours(tracker), texts, cache.n_rows)),
        tuple(features.entries(shares, texts, cache.n_rows)) if n_features else (),
    )


def _as_array(values: Tensor) -> NDArray[Any]:
    return (values.float() if values.is_floating_point() else values.long()).cpu().numpy()


def _blocks(layer: AtlasAutoencoder, cache: ActivationCache) -> Iterator[tuple[Tensor, ...]]:
    """Rows on the layer's device, with their token ids, sequences and positions."""
    for shard in cache.shards():
        origins = shard.token_ids, shard.sequences, shard.positions
        # Larger than most blocks, since each one walks through all the charts' weights.
        width = max(layer.dim, layer.n_charts, layer.n_features or 0) // 8 + 1
        for rows, *where in zip(*(row_blocks(part, width) for part in (shard.rows, *origins)), strict=True):
            if (bad := ~rows.isfinite().all(1)).any():
                _, sequence, position = (int(part[bad][0]) for part in where)
                raise ValueError(
                    f"cache must be finite, got NaN or infinity at position {position} of sequence {sequence}"
                )
            yield rows.to(layer.scale.device), *where


def _neighbours(tracker: OverlapTracker) -> list[Neighbours]:
    """The strongest relative overlaps of each chart, as `read_topology` defines them."""
    total = tracker.total
    mass = total.diagonal().clamp(min=torch.finfo(total.dtype).tiny)
    found: list[Neighbours] = []
    for charts in row_blocks(torch.arange(len(mass), device=mass.device), len(mass)):
        # A chart with less than a row's weight lies wholly inside whichever chart gave it that.
        relative = total[charts] / torch.minimum(mass[charts, None], mass) * (mass >= 0.5)
        strongest, others = relative.scatter(1, charts[:, None], 0).topk(min(_NEIGHBOURS, len(mass)))
        for weights, numbers in zip(strongest.tolist(), others.tolist(), strict=True):
            found.append([pair for pair in zip(numbers, weights, strict=True) if pair[1] > _LEAST_OVERLAP])
    return found

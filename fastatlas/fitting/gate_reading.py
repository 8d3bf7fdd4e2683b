"""The overlaps that a gate gives on some rows: a layer's gate, or that of a cover with no layer around it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fastatlas.geometry import Cover, row_blocks
from fastatlas.layer import AtlasAutoencoder, OverlapTracker
from fastatlas.layer.gates import n_tracked_charts
from fastatlas.ops._gate import run_gate
from fastatlas.topology.plateaus import FLOOR
from fastatlas.topology.reading import Filtration
from fastatlas_kernels.interface import Gate


def gate_filtration(rows: Tensor, cover: Cover, backend: str, top_k: int | None) -> Filtration:
    """The nerves that a layer with this `cover` and this `top_k` would give on `rows` [N, D]."""
    n_charts = len(cover.centres)
    offsets = None if cover.offsets is None else cover.offsets.float()
    gate = Gate(cover.centres.float(), offsets, rows.new_tensor(cover.temperature))
    tracker = OverlapTracker(n_charts, backend=backend, device=rows.device)
    for block in row_blocks(rows, n_charts):
        alpha, charts = run_gate(block, gate, n_tracked_charts(n_charts, top_k), backend)[:2]
        tracker.update(alpha, charts=charts)
    return Filtration(tracker.compute(), FLOOR)


@torch.no_grad()
def layer_overlaps(layer: AtlasAutoencoder, batches: Iterable[Tensor]) -> OverlapTracker:
    """A new tracker that holds the `layer`'s W over all the `batches` [n, D]."""
    tracker = OverlapTracker(layer.n_charts, backend=layer.backend, device=layer.scale.device)
    for batch in batches:
        for block in row_blocks(batch, layer.n_charts):
            alpha, charts = layer._overlap_weights(block.to(layer.scale.device))
            tracker.update(alpha, charts=charts)
    return tracker

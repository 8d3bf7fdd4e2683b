"""Placing a new layer on the first rows of its data: its charts, and then its features."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fastatlas._torch import evaluating, without_autocast
from fastatlas.geometry import row_blocks
from fastatlas.layer import AtlasAutoencoder
from fastatlas.layer.dictionary import ENCODER_GAIN, Dictionary
from fastatlas.layer.huge_rows import Extent

# Wide rows are thinned out, as long as all of these amounts remain. More rows would place the charts a little
# better, which the first steps make up for in less time.
_AMPLE_VALUES = 1 << 23
_AMPLE_ROWS_PER_CHART = 64
_AMPLE_ROWS_PER_AXIS = 16

# How much of its random direction a feature keeps, so that equal rows give different features.
# More would undo the head start.
_RANDOM_SHARE = 0.2
_GAIN_ROWS = 512  # the encoder's gain is one number, so more rows would hardly change it


def place(layer: AtlasAutoencoder, rows: Tensor, extent: Extent | None, seed: int) -> None:
    """Give `layer` new weights that suit the shuffled `rows` [N, D], which have this `extent`."""
    if len(rows) < layer.n_charts:
        raise ValueError(
            f"data must have at least n_charts = {layer.n_charts} rows in its first buffer to "
            f"initialise the layer, got {len(rows)}"
        )
    if extent is None or not len(extent.cluster_centres):  # a far cluster may need each of its few rows
        rows = _thinned(layer, rows)
    layer.initialize(rows, seed=seed)
    if layer.dictionary is not None:
        _aim_features(layer, layer.dictionary, rows if extent is None else extent.ordinary_rows(rows), seed)


def _thinned(layer: AtlasAutoencoder, rows: Tensor) -> Tensor:
    rows_per_chart = max(_AMPLE_ROWS_PER_CHART, _AMPLE_ROWS_PER_AXIS * layer.chart_dim)
    ample = max(_AMPLE_VALUES // layer.dim, rows_per_chart * layer.n_charts)
    return rows[:: max(len(rows) // ample, 1)]


@torch.no_grad()
def _aim_features(layer: AtlasAutoencoder, dictionary: Dictionary, rows: Tensor, seed: int) -> None:
    """Turn each random feature towards what the charts leave of one of `rows`. It then learns much sooner.

    If there are more features than rows, the others stay random.
    """
    encoder, decoder = dictionary.enc_weight, dictionary.dec_weight
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(rows), generator=generator, device="cpu").to(rows.device)

    with without_autocast(rows.device), evaluating(layer):
        start = 0
        for chosen in row_blocks(order[: len(decoder)], max(layer.dim, layer.n_charts)):
            block, directions = rows[chosen], decoder[start : start + len(chosen)]
            residual = (block - layer._mix(block, None)[0]) / layer.scale
            directions.mul_(_RANDOM_SHARE).add_(normalize(residual))
            start += len(chosen)
        dictionary.normalize()
        encoder.copy_(decoder)

        # A row's features are alike, so together they would overshoot. Least squares gives the right gain.
        block = rows[order[-_GAIN_ROWS:]]
        mixed, _ = layer._mix(block, None)
        x_hat, _, _ = dictionary(block, mixed, None, layer.scale, layer.backend)
        wanted, added = (block - mixed) / layer.scale, (x_hat - mixed) / layer.scale
        gain = (wanted * added).sum() / added.square().sum()
        encoder.mul_(gain if gain > 0 else ENCODER_GAIN)  # it is NaN if the charts leave nothing

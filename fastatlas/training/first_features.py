"""Starting a new layer's features at what its charts leave of the data. They then learn much sooner."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fastatlas._torch import evaluating, without_autocast
from fastatlas.geometry import row_blocks
from fastatlas.layer import AtlasAutoencoder
from fastatlas.layer.dictionary import ENCODER_GAIN

# How much of its random direction a feature keeps, so that equal rows give different features.
# More would undo the head start.
_RANDOM_SHARE = 0.2
_GAIN_ROWS = 512  # the encoder's gain is one number, so more rows would hardly change it


@torch.no_grad()
def aim_features(layer: AtlasAutoencoder, rows: Tensor, seed: int) -> None:
    """Turn each feature of a layer that was just initialised towards the residual of one of `rows` [N, D].

    If there are more features than rows, the others stay random.
    """
    dictionary = layer.dictionary
    assert dictionary is not None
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

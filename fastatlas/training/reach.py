"""Letting an initialised layer reach new rows. Its ReLU decoders give no value below its frame's `shift`."""

import torch
from torch import Tensor

from fastatlas.layer import AtlasAutoencoder

# The share of the rows' variance that may lie out of reach. Less would move the frame for a tail of noise.
_MOST_OUT_OF_REACH = 1e-5


@torch.no_grad()
def bring_within_reach(layer: AtlasAutoencoder, rows: Tensor) -> None:
    """Lower the layer's `shift` if `rows` [N, D] lie below it.

    The charts move along, so the layer's output changes only where the ReLU had cut it off.
    """
    if layer.decoder_activation != "relu" or not layer.initialized or len(rows) < 2:
        return
    variances = rows.var(0)
    out_of_reach = (layer.shift - rows).clamp_(min=0).square_().mean(0).sum()
    if out_of_reach <= _MOST_OUT_OF_REACH * variances.sum():
        return
    if not layer.dec_bias.requires_grad:  # the user keeps the charts' output as it is
        return

    # As `initialize` does, leave room for one standard deviation more.
    least = rows.amin(0)
    drop = torch.where(least < layer.shift, layer.shift - least + variances.sqrt(), 0)
    layer.shift.sub_(drop)
    layer.row_origin.add_(drop / layer.scale)
    layer.dec_bias.add_(drop / layer.scale)
    layer._note_new_frame()

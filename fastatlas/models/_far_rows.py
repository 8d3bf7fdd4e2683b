"""Telling the rows that lie far beyond anything that a layer has learnt.

A language model's first token is one: it is 40 to 300 times as large as the others, and the rest of the model
depends on it. A layer that never saw such a row would replace it with an ordinary one.
"""

import torch
from torch import Tensor

from fastatlas._torch import exact_linear
from fastatlas.layer import AtlasAutoencoder

# In units of the layer's `scale`, which is the rms distance of its data from their centre.
# A language model's ordinary tokens stay under 3. Much less would pass those through too.
_REACH = 8
# A row that is far from the centre can be near only a chart that is far from it too, so we check the
# outermost charts alone. More would cost time on every row.
_OUTERMOST_CHARTS = 32


@torch.no_grad()
def within_reach(layer: AtlasAutoencoder, x: Tensor) -> Tensor:
    """[...] flags: whether each row of x [..., D] is near the layer's centre or one of its charts.

    A layer that has not been initialised has no record of where its data lie, so it reaches every row.
    Nothing here waits for the device.
    """
    rows = (x.to(layer.centre.dtype) - layer.centre) / layer.scale
    centre_in_frame = (layer.centre - layer.shift) / layer.scale
    origins = layer.row_origin  # where each chart was placed, in the frame
    if len(origins) > _OUTERMOST_CHARTS:
        # The squared distances from the centre, less a constant. This form makes no copy of the origins.
        distances = origins.norm(dim=1).square() - 2 * exact_linear(centre_in_frame, origins)
        origins = origins[distances.topk(_OUTERMOST_CHARTS).indices]
    origins = origins - centre_in_frame

    from_centre = rows.square().sum(-1)
    from_charts = from_centre[..., None] + exact_linear(rows, -2 * origins, origins.square().sum(1))
    is_far = (from_centre > _REACH**2) & ~(from_charts <= _REACH**2).any(-1)
    return ~(is_far & has_frame(layer))


def has_frame(layer: AtlasAutoencoder) -> Tensor:
    """Whether `initialize` has measured the layer's data. It is a tensor, so nothing waits for the device."""
    return (layer.scale != 1) | layer.shift.any()

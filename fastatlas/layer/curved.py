"""Curved charts: a hidden layer between each chart's coordinates and its decoder.

With c = the coordinates minus their origin, chart i's decoder reads [c, relu(A_i c + a_i)]. That is d + h
wide, for h hidden units. A is the layer's `hidden_weight` [m, h, d], and a is its `hidden_bias` [m, h].
"""

import torch
from torch import Tensor, nn

from fastatlas._grouped import affine_by_chart
from fastatlas._torch import autocast_dtype

# How far from a chart's origin its hidden units start to bend, as a share of `code_origin`, which is four
# standard deviations of its rows. More reaches the chart's rim; less bends its middle more finely.
_BEND_REACH = 0.4
# The length of a hidden unit's first weights. Adam moves all weights at one rate, so larger hidden values let
# a chart bend sooner, and make each step on the decoder coarser.
_HIDDEN_GAIN = 3.0


def with_hidden_units(centred: Tensor, charts: Tensor | None, weight: Tensor, bias: Tensor) -> Tensor:
    """What the decoders read, [..., d + h], of coordinates [..., d] that are `centred` on their origins.

    `charts` [...] says which chart each is in. With None, `centred` is [..., m, d] and has every chart.
    """
    centred = centred.to(autocast_dtype(weight))
    if charts is None:
        by_chart = centred.flatten(0, -3) if centred.ndim > 2 else centred[None]
        hidden = torch.baddbmm(bias[:, None], by_chart.transpose(0, 1), weight.mT)  # [m, N, h]
        hidden = hidden.transpose(0, 1).reshape(*centred.shape[:-1], bias.shape[1])
    else:
        hidden = affine_by_chart(centred, charts, weight, bias, None)
    return torch.cat([centred, hidden.relu()], -1)


def starting_flat(state: dict[str, Tensor], hidden_dim: int, generator: torch.Generator) -> dict[str, Tensor]:
    """The tensors of n flat charts, by their names, with hidden units that the decoders do not use yet.

    Each unit bends along a random direction, at a random place among its chart's rows. A CPU `generator`
    gives the same units on every device.
    """
    extents, dec_weight = state["code_origin"], state["dec_weight"]
    n_charts, chart_dim = extents.shape
    directions = torch.randn(n_charts, hidden_dim, chart_dim, generator=generator, device="cpu")
    directions = nn.functional.normalize(directions, dim=2).to(extents) * _HIDDEN_GAIN
    places = 2 * torch.rand(n_charts, hidden_dim, generator=generator, device="cpu").to(extents) - 1
    reach = _BEND_REACH * (directions * extents[:, None]).norm(dim=2)
    return {
        **state,
        "hidden_weight": directions,
        "hidden_bias": places * reach,
        "dec_weight": nn.functional.pad(dec_weight, (0, hidden_dim)),
    }

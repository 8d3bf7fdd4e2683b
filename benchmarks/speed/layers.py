"""The layer that a case times."""

import torch
from torch import Tensor

from benchmarks.speed.cases import Case
from fastatlas import AtlasAutoencoder
from fastatlas.checking import contenders


def random_layer(case: Case, device: str) -> tuple[AtlasAutoencoder, Tensor]:
    """The case's layer, in training mode for a step, and its rows."""
    layer, x = contenders.random_layer(
        *case.shape,
        hidden_dim=case.hidden_dim,
        decoder_activation=case.activation,
        top_k=case.top_k,
        n_features=case.n_features,
        feature_k=case.feature_k,
        device=device,
        dtype=getattr(torch, case.dtype),
    )
    return layer.train(case.step), x

"""The optimizer of `train`."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Iterator

import torch

from fastatlas.layer import AtlasAutoencoder

_FEATURE_RATE = 4  # as a multiple of the charts' rate


class Adam(torch.optim.Adam):
    """torch's fused Adam, with a higher rate for the features."""

    # torch wraps these two in code that imports its compiler, which takes longer than a small fit.
    add_param_group = inspect.unwrap(torch.optim.Adam.add_param_group)
    step = torch.no_grad()(inspect.unwrap(torch.optim.Adam.step))

    def __init__(self, layer: AtlasAutoencoder) -> None:
        features = [] if layer.dictionary is None else list(layer.dictionary.parameters())
        charts = [weight for weight in layer.parameters() if id(weight) not in map(id, features)]
        groups = [{"params": charts, "gain": 1}]
        if features:
            groups.append({"params": features, "gain": _FEATURE_RATE})
        super().__init__(groups, betas=(0.9, 0.99), eps=1e-10, fused=True)

    def set_rate(self, rate: float) -> None:
        for group in self.param_groups:
            group["lr"] = rate * group["gain"]

    @contextlib.contextmanager
    def state_hidden(self) -> Iterator[None]:
        """Keep a callback from changing the moments, as it would by calling `layer.revive`."""
        state, self.state = self.state, defaultdict(dict)
        try:
            yield
        finally:
            self.state = state

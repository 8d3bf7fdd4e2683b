"""A user's layer and rows: checking them, and copying them so that the originals stay as they are."""

import contextlib
import copy

import torch
from torch import Tensor

from fastatlas import _checks
from fastatlas.layer import AtlasAutoencoder, OverlapTracker


def checked_rows(layer: AtlasAutoencoder, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Check the three arguments. Returns copies of x as [N, D], and of the mask as booleans [N]."""
    if not isinstance(layer, AtlasAutoencoder):
        raise TypeError(f"layer must be an AtlasAutoencoder, got {type(layer).__name__}")
    layer._check_input("x", x, layer.dim)
    _checks.row_mask(mask, "x", x)
    return x.detach().clone().reshape(-1, layer.dim), None if mask is None else mask.flatten() != 0


def require_finite_rows(x: Tensor, mask: Tensor | None) -> None:
    """No kernel can be judged on no rows, or on rows whose right result is NaN."""
    counted = x if mask is None else x[mask]
    if not len(counted):
        raise ValueError(f"x must have a row that counts, got none among its {len(x)} rows")
    if not counted.isfinite().all():
        raise ValueError("x must be finite in the rows that count, got NaN or infinity. Mask those rows.")


def copy_of(layer: AtlasAutoencoder, backend: str) -> AtlasAutoencoder:
    """A copy in eval mode that runs on `backend`. If `layer` has a tracker, the copy has an empty one."""
    tracker = None
    if layer.overlap is not None:
        tracker = OverlapTracker(layer.n_charts, backend=backend, device=layer.scale.device)
    copied = copy.deepcopy(layer, {} if tracker is None else {id(layer.overlap): tracker})
    copied.backend = backend
    return copied.eval()


def keeping_random_state(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Undoes the block's use of torch's random generators. A custom gate may draw from them."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    if not hasattr(torch.get_device_module(device), "get_rng_state"):  # it has no generator of its own
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)

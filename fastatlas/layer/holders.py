"""Finding the optimizers and DDP wrappers that hold a layer's weights. Torch keeps no link back to them."""

import gc
from typing import TypeVar

Kind = TypeVar("Kind")


def live_instances(kind: type[Kind]) -> list[Kind]:
    """Every object of this class in the process. It takes tens of milliseconds, so it suits no hot path."""
    # `isinstance` would read `__class__`, which proxies compute, or raise on.
    return [candidate for candidate in gc.get_objects() if issubclass(type(candidate), kind)]

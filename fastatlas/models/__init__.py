"""Using an atlas with someone else's model."""

from fastatlas.models._attach import attach
from fastatlas.models._collect import collect
from fastatlas.models._losses import LossRecord, record_losses
from fastatlas.models.masks.tokens import after_first_token

__all__ = [
    "LossRecord",
    "after_first_token",
    "attach",
    "collect",
    "record_losses",
]

"""Using an atlas with someone else's model, and checking it there."""

from fastatlas.models._attach import attach
from fastatlas.models._collect import collect
from fastatlas.models._losses import LossRecord, record_losses
from fastatlas.models._parity import ParityReport, check_parity
from fastatlas.models.masks.tokens import after_first_token

__all__ = [
    "LossRecord",
    "ParityReport",
    "after_first_token",
    "attach",
    "check_parity",
    "collect",
    "record_losses",
]

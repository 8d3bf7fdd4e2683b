"""Using an atlas with someone else's model."""

from fastatlas.models._attach import attach
from fastatlas.models._collect import collect
from fastatlas.models._losses import LossRecord, record_losses
from fastatlas.models.inserted import InsertedAtlas, insert, load_inserted, remove_inserted, save_inserted
from fastatlas.models.masks.tokens import after_first_token

__all__ = [
    "InsertedAtlas",
    "LossRecord",
    "after_first_token",
    "attach",
    "collect",
    "insert",
    "load_inserted",
    "record_losses",
    "remove_inserted",
    "save_inserted",
]

"""The one training loop, and the streams that feed it."""

from fastatlas.training.api import train
from fastatlas.training.loop import TrainResult
from fastatlas.training.metrics import Log, mean_losses
from fastatlas.training.pauses import train_with_pauses
from fastatlas.training.reservoir import Reservoir
from fastatlas.training.stream import Data, Stream

__all__ = ["Data", "Log", "Reservoir", "Stream", "TrainResult", "mean_losses", "train", "train_with_pauses"]

"""`train`, and the data that feeds it.

A call goes through these files in turn:

    api, arguments, settings               check the arguments, and fill in the defaults
    sources, shuffling, stream_shuffling   cut the data into shuffled chunks of rows
    drift, loaders                         notice a stream that comes in order
    plan                                   gives each step its rows and its learning rate
    placing, reach                         fit a new layer, or a given one, to the first rows
    loop, step, metrics                    take the steps, revive what is dead, and log
    saving, resuming, checkpoints          with a `checkpoint_dir`, resume the run and save it
"""

from fastatlas.training.api import train
from fastatlas.training.loop import TrainResult
from fastatlas.training.metrics import Log, mean_losses
from fastatlas.training.pauses import train_with_pauses
from fastatlas.training.reservoir import Reservoir
from fastatlas.training.stream import Data, Stream

__all__ = ["Data", "Log", "Reservoir", "Stream", "TrainResult", "mean_losses", "train", "train_with_pauses"]

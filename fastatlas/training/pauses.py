"""Training that its caller may steer, as `fit` does."""

from collections.abc import Callable

from fastatlas.layer import AtlasAutoencoder
from fastatlas.training.api import default_settings
from fastatlas.training.loop import Reporting, Run
from fastatlas.training.metrics import Log
from fastatlas.training.plan import Plan
from fastatlas.training.ranks import Ranks
from fastatlas.training.settings import Settings
from fastatlas.training.sources import open_data
from fastatlas.training.stream import Data

_BATCHES_IN_BUFFER = 8  # they come shuffled, so more would only cost memory


def train_with_pauses(
    layer: AtlasAutoencoder,
    batches: Data,
    *,
    steps: int,
    batch_size: int,
    seed: int,
    progress: bool,
    pause_every: int,
    on_pause: Callable[[int], None],
) -> None:
    """Train an initialised `layer` in this process, on a stream that is already shuffled and cleaned.

    `on_pause(step)` is called every `pause_every` steps and after the last, with the layer in eval mode.
    Unlike `train`'s `on_log`, it may change the layer's weights or freeze them, and the change stays.
    """

    def on_log(log: Log) -> None:
        if log["step"] > 0:
            on_pause(int(log["step"]))

    given = {
        "steps": steps,
        "batch_size": batch_size,
        "seed": seed,
        "buffer_rows": _BATCHES_IN_BUFFER * batch_size,
        "sample_rows": 0,
    }
    settings = Settings(**default_settings(layer, given) | given)
    alone = Ranks(layer.enc_weight.device, is_distributed=False)
    plan = Plan(open_data(batches, settings.serving(layer, rank=0), alone), batch_size, steps, alone)
    reporting = Reporting(progress, pause_every, on_log)
    Run(layer, plan, settings, reporting, initializes=False, weighs_huge_rows=False).train(plan.rounds())

"""Training that its caller may steer, as `fit` does."""

from collections.abc import Callable

from fastatlas.layer import AtlasAutoencoder
from fastatlas.training.api import train
from fastatlas.training.stream import Data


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
    train(
        layer,
        batches,
        steps=steps,
        batch_size=batch_size,
        buffer_rows=8 * batch_size,
        sample_rows=0,
        on_log=lambda log: log["step"] and on_pause(int(log["step"])),
        log_every=pause_every,
        seed=seed,
        progress=progress,
        distributed=False,
    )

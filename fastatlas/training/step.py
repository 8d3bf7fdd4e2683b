"""One training step: the loss, its gradients and the update. None of it waits for the device."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastatlas._torch import autocast_dtype, evaluating
from fastatlas.layer import AtlasAutoencoder, AtlasOutput, atlas_loss
from fastatlas.layer.gates import BUILT_IN
from fastatlas.training.optimizer import Adam
from fastatlas.training.ranks import Ranks
from fastatlas.training.settings import Settings


class Stepper:
    """Takes steps on a layer. All ranks must make the same calls, and `reset` first."""

    def __init__(self, layer: AtlasAutoencoder, settings: Settings, ranks: Ranks) -> None:
        self.layer = layer
        self.settings = settings
        self.ranks = ranks
        self.optimizer = Adam(layer)
        self.model: nn.Module = layer

    def reset(self, scaler_state: dict[str, Any] | None = None) -> None:
        """Clear the optimizer and the gradients, and make a new loss scaler or restore a saved one."""
        self.optimizer.state.clear()
        self.layer.zero_grad()
        self.scaler = _loss_scaler(self.layer, self.settings.batch_size)
        if scaler_state:
            self.scaler.load_state_dict(scaler_state)
        if self.ranks.size > 1 and self.model is self.layer:
            self._distribute()

    def _distribute(self) -> None:
        """Average the gradients over the ranks from now on."""
        wrap: Any = nn.parallel.DistributedDataParallel
        is_renamed = "forward_sync_buffers" in inspect.signature(wrap).parameters
        option = "forward_sync_buffers" if is_renamed else "broadcast_buffers"
        self.model = wrap(self.layer, **{option: False})
        # DDP lays out its buckets anew after the first backward pass, which changes the order of its sums.
        # A dummy pass gets that over with, so a resumed run adds in the same order as an unbroken one.
        with evaluating(self.layer):
            self._backward(self.layer.centre[None].to(self.layer.enc_weight), None, 0.0, step=0)
        self.layer.zero_grad()

    def take(self, step: int, batch: Tensor, row_weights: Tensor | None, n_rows: int, rate: float) -> None:
        """Train on this rank's `batch` [n, D], which is part of `n_rows` rows over all ranks."""
        layer = self.layer
        rank_weight = len(batch) * self.ranks.size / n_rows  # DDP takes the plain mean over the ranks
        self._backward(batch, row_weights, rank_weight, step)
        self.optimizer.set_rate(rate)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if layer.dictionary is not None and layer.dictionary.dec_weight.requires_grad:
            layer.normalize_features()
        layer.zero_grad()

    def _backward(self, batch: Tensor, row_weights: Tensor | None, rank_weight: float, step: int) -> None:
        with torch.enable_grad(), self._seeded(step):
            if row_weights is None:
                output = self.model(batch, return_details=True)
            else:
                output = self.model(batch, row_weights > 0, return_details=True)
                batch, output = _weighted(batch, output, row_weights)
            loss = atlas_loss(
                batch,
                output,
                chart_weight=self.settings.chart_weight,
                entropy_weight=self.settings.entropy_weight,
            )
            # In the frame's units, so that Adam's epsilon means the same for all data.
            relative_loss = loss.total * (rank_weight / self.layer.scale.square())
            self.scaler.scale(relative_loss).backward()
        torch.clear_autocast_cache()  # it holds casts of the weights that are about to change

    @contextlib.contextmanager
    def _seeded(self, step: int) -> Iterator[None]:
        """A custom gate may draw random numbers, as for dropout. They then depend on the step alone."""
        if isinstance(self.layer.gate, tuple(BUILT_IN.values())):
            yield
            return
        device = self.layer.enc_weight.device
        seed = hash((self.settings.seed, self.ranks.rank, step))
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(seed)
            yield


def _weighted(batch: Tensor, output: AtlasOutput, row_weights: Tensor) -> tuple[Tensor, AtlasOutput]:
    """Arguments for which `atlas_loss` multiplies each row's terms by its weight."""
    factors = row_weights.sqrt()[:, None]
    weighted = output._replace(
        x_hat=output.x_hat * factors,
        chart_error=output.chart_error * row_weights,
        entropy=output.entropy * row_weights,
    )
    return batch * factors, weighted


def _loss_scaler(layer: AtlasAutoencoder, batch_size: int) -> torch.amp.GradScaler:
    """Under float16 autocast, this keeps small gradients from rounding to zero. Otherwise it does nothing."""
    weight = layer.enc_weight
    if autocast_dtype(weight) != torch.float16:
        return torch.amp.GradScaler(weight.device.type, enabled=False)
    # A row's gradient is of size 1 / batch_size in the frame's units, and 1 / scale of that in the data's.
    # This first factor puts the two equally far from 1, so few steps are lost in finding a good one.
    first_factor = batch_size * float(layer.scale) ** 0.5
    return torch.amp.GradScaler(weight.device.type, init_scale=first_factor)

"""Turns a layer into calls to time: its own, and each plain PyTorch peer's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastatlas._torch import autocast_dtype, without_autocast
from fastatlas.checking import selection
from fastatlas.checking.plain_layer import PlainLayer
from fastatlas.checking.selection import Problem
from fastatlas.checking.timing import OURS
from fastatlas.layer import AtlasAutoencoder, AtlasOutput, atlas_loss

Run = Callable[[], Sequence[Tensor]]


@torch.no_grad()
def random_layer(
    n_rows: int, dim: int, n_charts: int, chart_dim: int, **options: Any
) -> tuple[AtlasAutoencoder, Tensor]:
    """A layer with a frame and origins, as `initialize` leaves one, and rows that use its charts evenly.

    `options` are the layer's.
    """
    layer = AtlasAutoencoder(dim, n_charts, chart_dim, **options)
    centres = layer.get_parameter("gate.centres")
    centres.copy_(nn.functional.normalize(centres))
    layer.get_buffer("gate.temperature").fill_(dim**-0.5)
    layer.scale.fill_(dim**0.5)
    layer.centre.uniform_()
    layer.shift.copy_(layer.centre - 1)
    layer.row_origin.uniform_(0, dim**-0.5)
    layer.code_origin.uniform_()
    x = torch.randn(n_rows, dim, device=centres.device) + layer.centre
    return layer, x.to(centres.dtype)


class LayerContenders:
    """The calls that compute a layer's forward pass in eval mode, or its training step.

    A forward call returns x_hat. A step returns the gradients of `atlas_loss`, for x and every parameter.

    Args:
        layer: a layer of the caller's own, since its mode and its `requires_grad` are set here.
        x: the rows, [N, D].
        mask: [N], true for the rows that count.
        step: whether the calls are training steps.
    """

    def __init__(self, layer: AtlasAutoencoder, x: Tensor, mask: Tensor | None, step: bool) -> None:
        self.layer = layer.train(step).requires_grad_(step)
        self.x, self.mask = x.detach().requires_grad_(step), mask
        self.problem = Problem(
            n_rows=len(x),
            dim=layer.dim,
            n_charts=layer.n_charts,
            chart_dim=layer.chart_dim,
            hidden_dim=layer.hidden_dim,
            top_k=layer.top_k,
            relu=layer.decoder_activation == "relu",
            step=step,
            dtype=autocast_dtype(x),
            device=x.device,
        )
        self.peers = selection.peers_for(self.problem)
        self._plain_layers: dict[torch.dtype, PlainLayer] = {}  # the peers of one dtype share their weights

    def build(self, name: str) -> Run:
        """`name` is "fastatlas" or one of `peers`. The call does not wait for the device.

        Raises:
            PeerSkipped: if the peer is not worth running here.
        """
        if name == OURS:
            return self._ours()
        with without_autocast(self.x.device):
            selection.check_worth_running(self.peers[name], self.problem)
            return self._peer(self.peers[name])

    def _ours(self) -> Run:
        layer, x, mask = self.layer, self.x, self.mask
        if not self.problem.step:
            return lambda: [layer(x, mask)]
        inputs = [x, *layer.parameters()]

        def step() -> Sequence[Tensor]:
            # As a plain `AtlasOutput`, that of a layer which was never initialised is accepted too.
            loss = atlas_loss(x, AtlasOutput(*layer(x, mask, return_details=True))).total
            with without_autocast(x.device):
                return torch.autograd.grad(loss, inputs, materialize_grads=True)

        return step

    def _gate_dtype(self, charts_dtype: torch.dtype) -> torch.dtype:
        """The dtype for a peer's gate.

        With a top k, the gate's matmul can be most of the work. So it may stay in 16 bits when the charts
        run in float32.
        """
        layer = self.layer
        has_top_k = layer.top_k is not None or layer.n_features is not None
        problem = self.problem if has_top_k else self.problem._replace(dtype=charts_dtype)
        return selection.quicker_matmul_dtype(problem, max(layer.n_charts, layer.n_features or 0))

    def _plain_layer(self, dtype: torch.dtype) -> PlainLayer:
        if dtype not in self._plain_layers:
            gate_dtype = self._gate_dtype(dtype)
            self._plain_layers[dtype] = PlainLayer(self.layer, self.problem.step, dtype, gate_dtype)
        return self._plain_layers[dtype]

    def _peer(self, peer: selection.Peer) -> Run:
        x, mask, problem = self.x, self.mask, self.problem
        dtype = peer.dtype_for(problem)
        plain = self._plain_layer(dtype)
        forward = selection.compiled(PlainLayer.forward) if peer.compiled else PlainLayer.forward

        # The casts stay outside the compiled graph, which a dense layer then shares with its float32 form.
        def run() -> Sequence[Tensor]:
            result = forward(plain, peer.mix, x if x.dtype == dtype else x.to(dtype), mask)
            if problem.step:
                return torch.autograd.grad(result, [x, *plain.parameters], materialize_grads=True)
            return [result.to(problem.dtype) if peer.in_float32 else result]

        # A peer's weights are cast beforehand, so autocast has nothing left to do for it.
        if torch.is_autocast_enabled(x.device.type):
            return torch.autocast(x.device.type, enabled=False)(run)  # type: ignore[no-any-return]
        return run

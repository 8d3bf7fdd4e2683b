"""A whole layer in plain PyTorch, around any peer of the mix."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastatlas.checking.peers import MixCall, MixPeer, PlainWeights
from fastatlas.layer import AtlasAutoencoder, gates

# A top k's backward pass touches only the chosen weights once there are this many for each chosen one. With
# fewer, two dense matmuls are quicker. A GPU's matmuls are cheaper beside its memory than a CPU's are.
_LEAST_SPARSITY_ON_A_CPU, _LEAST_SPARSITY = 32, 512


class _TopOfLinear(torch.autograd.Function):
    """The k largest of `x @ weight.T + bias`, with a backward pass that skips all the others."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values, indices = functional.linear(x, weight, bias).topk(k, sorted=False)
        ctx.save_for_backward(x, weight, indices)
        ctx.mark_non_differentiable(indices)
        return values, indices

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight, indices = ctx.saved_tensors
        grad_x = functional.embedding_bag(indices, weight, per_sample_weights=grad, mode="sum")

        in_order, order = indices.flatten().sort()
        starts = torch.searchsorted(in_order, torch.arange(len(weight), device=x.device))
        rows, shares = order // indices.shape[1], grad.flatten()[order]
        grad_weight = functional.embedding_bag(rows, x, starts, per_sample_weights=shares, mode="sum")
        return grad_x, grad_weight, grad.new_zeros(len(weight)).index_add_(0, in_order, shares), None


def _top_of_linear(x: Tensor, weight: Tensor, bias: Tensor, k: int) -> tuple[Tensor, Tensor]:
    x = x.to(weight.dtype)
    least_sparsity = _LEAST_SPARSITY_ON_A_CPU if x.is_cpu else _LEAST_SPARSITY
    if weight.requires_grad and len(weight) >= least_sparsity * k:
        values, indices = _TopOfLinear.apply(x, weight, bias, k)
    else:
        values, indices = functional.linear(x, weight, bias).topk(k, sorted=False)
    return values, indices


def _times(weight: Tensor, vectors: Tensor) -> Tensor:
    """Each chart's weight [m, out, in] times its vector [m, in], in the vectors' dtype."""
    return (weight.to(vectors.dtype) @ vectors[..., None])[..., 0]


def _folded_charts(layer: AtlasAutoencoder, rows_are_shifted: bool) -> list[Tensor]:
    """The tensors of `PlainWeights` that take rows in the data's units, and give x_hat - shift."""
    scale, code_origin = layer.scale, layer.code_origin
    row_origin = layer.row_origin * scale + (0 if rows_are_shifted else layer.shift)
    enc_bias = scale * layer.enc_bias.to(scale.dtype) - _times(layer.enc_weight, row_origin)
    dec_bias = scale * (layer.dec_bias - _times(layer.dec_weight[:, :, : layer.chart_dim], code_origin))
    tensors = [layer.enc_weight, enc_bias, layer.dec_weight, dec_bias]
    if layer.hidden_dim is not None:
        hidden_bias = scale * (layer.hidden_bias - _times(layer.hidden_weight, code_origin))
        tensors += [layer.hidden_weight, hidden_bias]
    return tensors


class PlainLayer:
    """What `layer` computes, with every advantage that plain PyTorch can be given beforehand.

    Its weights are already cast, and the frame and the origins are folded into them. It feeds no tracker,
    and skips the entropy, which `atlas_loss` gives no weight by default.

    Args:
        layer: the layer to imitate.
        step: whether `forward` returns the loss, in place of x_hat.
        dtype: that of the charts, and of the rows that it takes.
        gate_dtype: that of the gate's matmul, and of the features' encoder.
    """

    @torch.no_grad()
    def __init__(
        self, layer: AtlasAutoencoder, step: bool, dtype: torch.dtype, gate_dtype: torch.dtype
    ) -> None:
        self.step, self.n_charts, self.top_k = step, layer.n_charts, layer.top_k
        self.relu, self.feature_k = layer.decoder_activation == "relu", layer.feature_k
        self.shift, self.centre, self.scale = layer.shift.to(dtype), layer.centre, layer.scale
        self.parameters: list[Tensor] = []
        self.weights = PlainWeights(*(self._parameter(t, dtype) for t in _folded_charts(layer, step)))

        self.custom_gate = None
        if isinstance(layer.gate, gates.DistanceGate | gates.LinearGate):
            weight, bias = layer.gate.affine()
            self.gate_weight = self._parameter(weight / layer.scale, gate_dtype)
            self.gate_bias = self._parameter(bias - weight @ layer.centre / layer.scale, gate_dtype)
        else:
            self.custom_gate = copy.deepcopy(layer.gate).requires_grad_(step)
            self.parameters += self.custom_gate.parameters()

        if (features := layer.dictionary) is not None:
            self.feature_weight = self._parameter(features.enc_weight / layer.scale, gate_dtype)
            self.feature_bias = self._parameter(features.enc_bias, gate_dtype)
            # CUDA has no bfloat16 gradient for the weights of an `embedding_bag`'s samples.
            wide = step and dtype == torch.bfloat16 and not layer.scale.is_cpu
            self.feature_decoder = self._parameter(
                features.dec_weight * layer.scale, torch.float32 if wide else dtype
            )

    def _parameter(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        self.parameters.append(tensor.detach().to(dtype).requires_grad_(self.step))
        return self.parameters[-1]

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """alpha, and the charts of a routed layer."""
        charts = None
        if self.custom_gate is not None:
            logits = gates.module_logits(self.custom_gate, (x - self.centre) / self.scale, self.n_charts)
            if self.top_k is not None:
                logits, charts = logits.topk(self.top_k, sorted=False)
        elif self.top_k is not None:
            logits, charts = _top_of_linear(x, self.gate_weight, self.gate_bias, self.top_k)
        else:
            logits = functional.linear(x.to(self.gate_weight.dtype), self.gate_weight, self.gate_bias)
        return logits.softmax(1, dtype=torch.float32), charts

    def _add_features(self, x: Tensor, mixed: Tensor) -> Tensor:
        if self.feature_k is None:
            return mixed
        values, indices = _top_of_linear(x - mixed, self.feature_weight, self.feature_bias, self.feature_k)
        values = values.relu().to(self.feature_decoder.dtype)
        return mixed + functional.embedding_bag(
            indices, self.feature_decoder, per_sample_weights=values, mode="sum"
        )

    def forward(self, mix: MixPeer, x: Tensor, mask: Tensor | None) -> Tensor:
        """x_hat [N, D] or, in a step, the loss."""
        if not self.step:
            alpha, charts = self._route(x)
            mixed, _ = mix(MixCall(x, alpha, charts, self.weights, self.relu, False))
            x_hat = self._add_features(x, mixed.add_(self.shift))
            return x_hat if mask is None else torch.where(mask[:, None], x_hat, x)

        if mask is not None:  # a masked row may hold NaN
            x = torch.where(mask[:, None], x, self.shift)
        alpha, charts = self._route(x)
        rows = x - self.shift
        mixed, error = mix(MixCall(rows, alpha, charts, self.weights, self.relu, True))
        assert error is not None
        mixed = self._add_features(rows, mixed)
        if mask is None:
            return functional.mse_loss(mixed.float(), rows.float(), reduction="sum") / len(x) + error.mean()
        losses = (mixed.float() - rows).square().sum(1) + error
        return (losses * mask).sum() / mask.sum()

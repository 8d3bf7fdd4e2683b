"""Gates, and how their logits become the weights alpha. All of it runs in at least float32."""

from typing import Any

import torch
from torch import Tensor, nn

from fastatlas._precision import at_least_float32
from fastatlas.layer.state import FullPrecisionBuffers


class DistanceGate(FullPrecisionBuffers):
    """logit_i = -|x - c_i|^2 / T, less the term |x|^2 / T that all charts share and the softmax ignores."""

    temperature: Tensor

    def __init__(
        self, dim: int, n_charts: int, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.empty(n_charts, dim, device=device, dtype=dtype))
        self.register_full_precision("temperature", (), self.centres)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.centres, std=self.centres.shape[1] ** -0.5)
        self.temperature.fill_(1)

    def place(self, centres: Tensor, temperature: float) -> None:
        self.centres.copy_(centres)
        self.temperature.fill_(temperature)

    def affine(self) -> tuple[Tensor, Tensor]:
        return _distances_as_affine(at_least_float32(self.centres), self.temperature)

    def forward(self, rows: Tensor) -> Tensor:
        return nn.functional.linear(at_least_float32(rows), *self.affine())


class LinearGate(nn.Linear):
    def place(self, centres: Tensor, temperature: float) -> None:
        weight, bias = _distances_as_affine(centres, temperature)
        self.weight.copy_(weight)
        self.bias.copy_(bias)

    def affine(self) -> tuple[Tensor, Tensor]:
        return at_least_float32(self.weight), at_least_float32(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(at_least_float32(input), *self.affine())


def _distances_as_affine(centres: Tensor, temperature: Tensor | float) -> tuple[Tensor, Tensor]:
    return centres * (2 / temperature), -centres.square().sum(-1) / temperature


class _TopAffine(torch.autograd.Function):
    """The k largest of `rows @ weight.T + bias`, whose backward touches only the chosen entries."""

    @staticmethod
    def forward(rows: Tensor, weight: Tensor, bias: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
        logits, charts = nn.functional.linear(rows, weight, bias).topk(top_k)
        return logits, charts

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs[:2], output[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
        rows, weight, charts = ctx.saved_tensors
        bags = nn.functional.embedding_bag
        grad_rows = None
        if ctx.needs_input_grad[0]:
            grad_rows = bags(charts, weight, mode="sum", per_sample_weights=grad)
        by_chart, order = charts.flatten().sort(stable=True)
        starts = torch.searchsorted(by_chart, torch.arange(weight.shape[0], device=charts.device))
        members, shares = order // charts.shape[1], grad.flatten()[order]
        grad_weight = bags(members, rows, starts, mode="sum", per_sample_weights=shares)
        grad_bias = bags(members, torch.ones_like(rows[:, :1]), starts, mode="sum", per_sample_weights=shares)
        return grad_rows, grad_weight, grad_bias[:, 0], None


def _custom_logits(gate: nn.Module, rows: Tensor) -> Tensor:
    tensors = (*gate.named_parameters(), *gate.named_buffers())
    widened = {name: t.float() for name, t in tensors if t.dtype in (torch.float16, torch.bfloat16)}
    logits: Tensor = torch.func.functional_call(gate, widened, rows) if widened else gate(rows)
    return at_least_float32(logits)


def gate_logits(
    gate: nn.Module, rows: Tensor, n_charts: int, top_k: int | None
) -> tuple[Tensor, Tensor | None]:
    """All logits [..., m] and None; or the `top_k` largest and their charts, both [..., k]."""
    if not isinstance(gate, DistanceGate | LinearGate):
        logits = _custom_logits(gate, rows)
        if logits.shape != (*rows.shape[:-1], n_charts):
            raise ValueError(
                f"gate must return logits of shape [..., m] = {[*rows.shape[:-1], n_charts]}, "
                f"got {list(logits.shape)}"
            )
        return (logits, None) if top_k is None else logits.topk(top_k)
    if top_k is None:
        return gate(rows), None
    logits, charts = _TopAffine.apply(rows.reshape(-1, rows.shape[-1]), *gate.affine(), top_k)
    return logits.view(*rows.shape[:-1], top_k), charts.view(*rows.shape[:-1], top_k)

"""Gates, and the logits that they give the softmax. All of it runs in at least float32."""

from typing import Any

import torch
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas._modes import transforming
from fastatlas._precision import at_least_float32
from fastatlas.layer.state import FullPrecisionBuffers

# A chart this far below a row's best logit has a weight under 2e-22, which becomes exactly 0. Left alone,
# such weights and their gradients turn subnormal, and a CPU multiplies those many times more slowly.
_NEGLIGIBLE_LOGIT = -50.0
# Its exponential is 0, but unlike -inf it keeps the entropy's 0 * log 0 and its gradient at 0.
_RULED_OUT_LOGIT = -1e4


class _AffineGate(FullPrecisionBuffers):
    """A built-in gate. Its logits are affine in the row, so routing can skip most of their backward pass."""

    def affine(self) -> tuple[Tensor, Tensor]:
        """The weight [m, D] and the bias [m]."""
        raise NotImplementedError

    def forward(self, rows: Tensor, top_k: int | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """All logits [..., m]; or the `top_k` largest and their charts, both [..., k]."""
        rows = at_least_float32(rows)
        if top_k is None:
            return nn.functional.linear(rows, *self.affine())
        logits, charts = _TopAffine.apply(rows.reshape(-1, rows.shape[-1]), *self.affine(), top_k)  # type: ignore[no-untyped-call]
        return logits.view(*rows.shape[:-1], top_k), charts.view(*rows.shape[:-1], top_k)


class DistanceGate(_AffineGate):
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
        bound = (3 / self.centres.shape[1]) ** 0.5  # centres of rms radius 1, like the rows
        nn.init.uniform_(self.centres, -bound, bound)
        self.temperature.fill_(1)

    def place(self, centres: Tensor, temperature: float) -> None:
        self.centres.copy_(centres)
        self.temperature.fill_(temperature)

    def affine(self) -> tuple[Tensor, Tensor]:
        return _distances_as_affine(at_least_float32(self.centres), self.temperature)


class LinearGate(_AffineGate):
    def __init__(
        self, dim: int, n_charts: int, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(n_charts, dim, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(n_charts, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_affine(self.weight, self.bias)

    def place(self, centres: Tensor, temperature: float) -> None:
        weight, bias = _distances_as_affine(centres, temperature)
        self.weight.copy_(weight)
        self.bias.copy_(bias)

    def affine(self) -> tuple[Tensor, Tensor]:
        return at_least_float32(self.weight), at_least_float32(self.bias)


BUILT_IN = {"distance": DistanceGate, "linear": LinearGate}


def reset_affine(weight: Tensor, bias: Tensor) -> None:
    """Draw from the distribution that `nn.Linear` starts with."""
    bound = weight.shape[-1] ** -0.5
    nn.init.uniform_(weight, -bound, bound)
    nn.init.uniform_(bias, -bound, bound)


def _distances_as_affine(centres: Tensor, temperature: Tensor | float) -> tuple[Tensor, Tensor]:
    weight = centres * (2 / temperature)
    return weight, (weight * centres).sum(-1) * -0.5


class _TopAffine(torch.autograd.Function):
    """The k largest of `rows @ weight.T + bias`, whose backward touches only the chosen entries."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
        logits, charts = nn.functional.linear(rows, weight, bias).topk(top_k)
        ctx.save_for_backward(rows, weight, charts)
        return logits, charts

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
        rows, weight, charts = ctx.saved_tensors
        bags = nn.functional.embedding_bag
        grad_rows = None
        if ctx.needs_input_grad[0]:
            grad_rows = bags(charts, weight, mode="sum", per_sample_weights=grad)
        by_chart, order = charts.flatten().sort(stable=True)
        starts = torch.searchsorted(by_chart, torch.arange(weight.shape[0], device=charts.device))
        members, shares = order // charts.shape[1], grad.reshape(-1)[order]
        grad_weight = bags(members, rows, starts, mode="sum", per_sample_weights=shares)
        grad_bias = bags(members, torch.ones_like(rows[:, :1]), starts, mode="sum", per_sample_weights=shares)
        return grad_rows, grad_weight, grad_bias[:, 0], None


def _custom_logits(gate: nn.Module, rows: Tensor, n_charts: int) -> Tensor:
    tensors = (*gate.named_parameters(), *gate.named_buffers())
    narrow = {name: t for name, t in tensors if t.dtype in (torch.float16, torch.bfloat16)}
    if narrow:
        widened = {name: tensor.float() for name, tensor in narrow.items()}
        logits = torch.func.functional_call(gate, widened, rows)
        for name, buffer in gate.named_buffers():
            if gate.training and name in narrow:  # keep what the call did to running statistics
                buffer.copy_(widened[name].detach())
    else:
        logits = gate(rows)
    _checks.floats("the gate's output", logits)
    _checks.shape("the gate's output", logits, (*rows.shape[:-1], n_charts), "[..., m]")
    return at_least_float32(logits)


def gate_logits(
    gate: nn.Module, rows: Tensor, n_charts: int, top_k: int | None, *, plain: bool = False
) -> tuple[Tensor, Tensor | None]:
    """All logits [..., m] and None; or the `top_k` largest and their charts, both [..., k].

    A row's largest logit is 0, and none is -inf. `plain` keeps to PyTorch's own derivatives.
    """
    charts = None
    if top_k is not None and isinstance(gate, _AffineGate) and not plain and not transforming():
        logits, charts = gate(rows, top_k)
    else:
        logits = gate(rows) if isinstance(gate, _AffineGate) else _custom_logits(gate, rows, n_charts)
        if top_k is not None:
            logits, charts = logits.topk(top_k)
    logits = logits - logits.detach().amax(-1, keepdim=True)
    return torch.threshold(logits, _NEGLIGIBLE_LOGIT, _RULED_OUT_LOGIT), charts

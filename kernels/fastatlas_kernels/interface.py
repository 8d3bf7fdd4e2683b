"""What `fastatlas.ops` asks of a backend. The `cpu` and `triton` packages each satisfy `Kernels`.

The caller has checked shapes, dtypes, devices and limits, and every tensor is contiguous (though not
always aligned). N may be 0. A launcher changes none of its inputs and writes all of its outputs.

    x, grad_x_hat  [N, D]     float32, float16 or bfloat16
    enc_weight     [m, d, D]  enc_bias [m, d]  dec_weight [m, D, d]  dec_bias [m, D]   in one of those
    alpha          [N, m] float32, or [N, k] when `charts` is given
    charts         [N, k] int64 for the routed form, None for the dense one; a row may repeat a chart
    grad_error     [N] float32, or None when the chart error is off

Without a `Frame`, the weights and x_hat have x's dtype.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

MAX_DIM = 16_384
MAX_CHARTS = 4_096
MAX_ROUTED_CHARTS = 32_768
MAX_CHART_DIM = 128
MAX_FEATURES = 2**20
MAX_FEATURE_WEIGHTS = 2**31 - 1  # F D, since the GPU's gate finds a row of weights by a 32-bit offset
# A chart this far below a row's best logit has a weight under 2e-22, which becomes exactly 0. Left alone,
# such weights and their gradients turn subnormal, and a CPU multiplies those many times more slowly.
NEGLIGIBLE_LOGIT = -50.0


class Weights(NamedTuple):
    """The parameters of all m charts, or their gradients."""

    enc_weight: Tensor
    enc_bias: Tensor
    dec_weight: Tensor
    dec_bias: Tensor


class Features(NamedTuple):
    """The parameters of F features, in one of x's three dtypes, or their gradients."""

    enc_weight: Tensor  # [F, D]
    enc_bias: Tensor  # [F]
    dec_weight: Tensor  # [F, D]


class Frame(NamedTuple):
    """Where a layer's charts work. Its float tensors are float32, and get no gradient.

    With r = (x - shift) / scale, chart i encodes r - row_origin[i] and decodes code - code_origin[i]. Then
    x_hat = scale * mixture + shift, and the chart error is in x's units. A masked row has zero alpha; it is
    copied to x_hat, and its gradient to x's.
    """

    mask: Tensor | None  # [N] bool, true for the rows that count
    shift: Tensor  # [D]
    scale: Tensor  # []
    row_origin: Tensor  # [m, D]
    code_origin: Tensor  # [m, d]
    dtype: torch.dtype  # of x_hat, and the least precision of the products


class Gate(NamedTuple):
    """Logits r . weight + bias or, with a temperature T, (2 r . weight - |weight|^2) / T + bias.

    r is (x - centre) / scale. The last four fields get no gradient, and their floats are float32.
    """

    weight: Tensor  # [m, D], in any of x's three dtypes
    bias: Tensor | None = None  # [m], in the weight's dtype
    temperature: Tensor | None = None  # []
    mask: Tensor | None = None  # [N] bool. A masked row gets zero alpha, entropy and gradient
    centre: Tensor | None = None  # [D], given together with the scale
    scale: Tensor | None = None  # []


class Saved(NamedTuple):
    """What forward leaves for backward, in layouts of the backend's choosing. Unused ones are empty."""

    codes: Tensor  # the encoders' outputs
    residual: Tensor  # sum_i alpha_i (y_i - x), through which the chart error reaches x
    plan: Tensor  # rows grouped by chart


class GateOutputs(NamedTuple):
    """Those that are not asked for are empty."""

    alpha: Tensor  # [N, m] or [N, k], float32
    charts: Tensor  # [N, k] int64: by falling logit, the lower index first in a tie; 0 to k - 1 if masked
    entropy: Tensor  # [N] float32
    rows: Tensor  # a copy of x for backward, which leaves the caller free to change x in place


def gate_outputs(
    x: Tensor, n_charts: int, top_k: int | None, with_entropy: bool, keep_x: bool
) -> GateOutputs:
    """Allocate what `gate_forward` returns."""
    n_rows = x.shape[0]
    return GateOutputs(
        x.new_empty((n_rows, top_k or n_charts), dtype=torch.float32),
        x.new_empty((n_rows, top_k or 0), dtype=torch.int64),
        x.new_empty(n_rows if with_entropy else 0, dtype=torch.float32),
        x.new_empty(x.shape if keep_x else 0),
    )


def gate_gradients(x: Tensor, weight: Tensor, need_grad_x: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Allocate what `gate_backward` returns."""
    return (
        x.new_empty(x.shape if need_grad_x else 0),
        weight.new_empty(weight.shape),
        weight.new_empty(weight.shape[0]),
    )


def feature_outputs(x: Tensor, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Allocate what `features_forward` returns."""
    pairs = x.shape[0], top_k
    return x.new_empty(x.shape), x.new_empty(pairs), x.new_empty(pairs, dtype=torch.int64)


def feature_gradients(x: Tensor, weights: Features, need_grad_x: bool) -> tuple[Tensor, Features]:
    """Allocate what `features_backward` returns."""
    return x.new_empty(x.shape if need_grad_x else 0), Features(*(w.new_empty(w.shape) for w in weights))


class Kernels(Protocol):
    def gate_forward(
        self, x: Tensor, gate: Gate, top_k: int | None, with_entropy: bool, keep_x: bool
    ) -> GateOutputs:
        """The softmax of all logits, or of the `top_k` largest. Among those, NaN ranks as infinity."""

    def gate_backward(
        self,
        grad_alpha: Tensor,
        grad_entropy: Tensor | None,
        x: Tensor,
        gate: Gate,
        alpha: Tensor,
        charts: Tensor | None,
        need_grad_x: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of x ([0] unless needed), the weight and the bias, in their dtypes."""

    def mix_outputs(
        self,
        x: Tensor,
        alpha: Tensor,
        charts: Tensor | None,
        weights: Weights,
        with_error: bool,
        save: bool,
        frame: Frame | None = None,
    ) -> tuple[Tensor, Tensor, Saved]:
        """Allocate what `mix_forward` returns. Also runs on fake tensors, so it never branches on N."""

    def mix_forward(
        self,
        x: Tensor,
        alpha: Tensor,
        charts: Tensor | None,
        weights: Weights,
        relu: bool,
        with_error: bool,
        save: bool,
        frame: Frame | None = None,
    ) -> tuple[Tensor, Tensor, Saved]:
        """Return x_hat, the float32 chart error ([0] when off) and, if `save`, a `Saved`."""

    def mix_backward(
        self,
        grad_x_hat: Tensor,
        grad_error: Tensor | None,
        x: Tensor,
        alpha: Tensor,
        charts: Tensor | None,
        weights: Weights,
        saved: Saved,
        relu: bool,
        need_grad_x: bool,
        frame: Frame | None = None,
    ) -> tuple[Tensor, Tensor, Weights]:
        """Return contiguous gradients of x ([0] unless needed), alpha and the weights, in their dtypes."""

    def features_forward(self, x: Tensor, weights: Features, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
        """For float32 x, return float32 y [N, D] and values [N, k], and indices in a routed gate's order."""

    def features_backward(
        self,
        grad_y: Tensor,
        grad_values: Tensor | None,
        x: Tensor,
        weights: Features,
        values: Tensor,
        indices: Tensor,
        need_grad_x: bool,
    ) -> tuple[Tensor, Features]:
        """Return the gradients of x ([0] unless needed) and the weights, in their dtypes."""

    def overlap_forward(self, alpha: Tensor) -> Tensor:
        """Return the float64 [m, m] sum over rows of min(alpha_i, alpha_j), exactly symmetric."""

    def overlap_backward(self, grad: Tensor, alpha: Tensor) -> Tensor:
        """Return alpha's gradient, given the float32 [m, m] gradient of that sum. Ties weigh 0.5."""

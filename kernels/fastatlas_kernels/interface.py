"""What `fastatlas.ops` asks of a backend. The `cpu` and `triton` packages each satisfy `Kernels`.

The caller has checked shapes, dtypes, devices and limits, and every tensor is contiguous (though not
always aligned). N may be 0. A launcher changes none of its inputs and writes all of its outputs.

    x, grad_x_hat  [N, D]     float32, float16 or bfloat16
    enc_weight     [m, d, D]  enc_bias [m, d]  dec_weight [m, D, d]  dec_bias [m, D]   in x's dtype
    alpha          [N, m] float32, or [N, k] when `charts` is given
    charts         [N, k] int64 for the routed form, None for the dense one; a row may repeat a chart
    grad_error     [N] float32, or None when the chart error is off
"""

from typing import NamedTuple, Protocol

from torch import Tensor

MAX_DIM = 16_384
MAX_CHARTS = 4_096
MAX_CHART_DIM = 128


class Weights(NamedTuple):
    """The parameters of all m charts, or their gradients."""

    enc_weight: Tensor
    enc_bias: Tensor
    dec_weight: Tensor
    dec_bias: Tensor


class Saved(NamedTuple):
    """What forward leaves for backward, in layouts of the backend's choosing. Unused ones are empty."""

    codes: Tensor  # the encoders' outputs
    residual: Tensor  # sum_i alpha_i (y_i - x), through which the chart error reaches x
    plan: Tensor  # rows grouped by chart


class Kernels(Protocol):
    def mix_outputs(
        self, x: Tensor, alpha: Tensor, charts: Tensor | None, weights: Weights, with_error: bool, save: bool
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
    ) -> tuple[Tensor, Tensor, Saved]:
        """Return x_hat in x's dtype, the float32 chart error ([0] when off) and, if `save`, a `Saved`."""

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
    ) -> tuple[Tensor, Tensor, Weights]:
        """Return contiguous gradients of x ([0] unless needed), alpha and the weights, in their dtypes."""

    def overlap_forward(self, alpha: Tensor) -> Tensor:
        """Return the float64 [m, m] sum over rows of min(alpha_i, alpha_j), exactly symmetric."""

    def overlap_backward(self, grad: Tensor, alpha: Tensor) -> Tensor:
        """Return alpha's gradient, given the float32 [m, m] gradient of that sum. Ties weigh 0.5."""

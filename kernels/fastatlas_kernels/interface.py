"""What `fastatlas.ops` asks of a backend. The `cpu` and `triton` packages each satisfy `Kernels`.

Each op's arguments are one named tuple, its *call*, which a backend takes whole. The call of a backward
pass holds the forward call in its first field.

Shapes use N for the number of rows, D for their width, m for the number of charts, d for the width of a
chart's codes, F for the number of features, and k for the number of charts or features that a row uses.

The caller has checked shapes, dtypes, devices and limits. Every tensor is contiguous, though not always
aligned, and N may be 0. A backend changes none of its inputs and writes all of its outputs. An output that
was not asked for is an empty tensor, since an operator cannot return None.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MAX_DIM = 16_384
MAX_CHARTS = 4_096
MAX_ROUTED_CHARTS = 32_768
MAX_CHART_DIM = 128
MAX_FEATURES = 2**20
MAX_FEATURE_WEIGHTS = 2**31 - 1  # F D, since the GPU's gate finds a row of weights by a 32-bit offset
# A chart this far below a row's best logit has a weight under 2e-22, which becomes exactly 0. Left alone,
# such weights and their gradients turn subnormal, and a CPU multiplies those many times more slowly.
NEGLIGIBLE_LOGIT = -50.0


# The parts of a layer


class Weights(NamedTuple):
    """The parameters of all m charts, or their gradients. All four have the same dtype."""

    enc_weight: Tensor  # [m, d, D]
    enc_bias: Tensor  # [m, d]
    dec_weight: Tensor  # [m, D, d]
    dec_bias: Tensor  # [m, D]


class Frame(NamedTuple):
    """The coordinates in which a layer's charts work. Its float tensors are float32, and get no gradient.

    With r = (x - shift) / scale, chart i encodes r - row_origin[i] and decodes code - code_origin[i]. Then
    x_hat = scale * mixture + shift, and the chart error is in x's units. A masked row has zero alpha. It is
    copied to x_hat, and x_hat's gradient is copied to x's.
    """

    mask: Tensor | None  # [N] bool, true for the rows that count
    shift: Tensor  # [D]
    scale: Tensor  # []
    row_origin: Tensor  # [m, D]
    code_origin: Tensor  # [m, d]
    dtype: torch.dtype  # of x_hat, and the least precision of the products


class Gate(NamedTuple):
    """A gate whose logits are affine in r = (x - centre) / scale.

    They are r . weight + bias or, with a temperature T, (2 r . weight - |weight|^2) / T + bias.
    The last four fields get no gradient, and their floats are float32.
    """

    weight: Tensor  # [m, D], in any of DTYPES
    bias: Tensor | None = None  # [m], in the weight's dtype
    temperature: Tensor | None = None  # []
    mask: Tensor | None = None  # [N] bool. A masked row gets zero alpha, entropy and gradient
    centre: Tensor | None = None  # [D], given together with the scale
    scale: Tensor | None = None  # []


# The gate


class GateCall(NamedTuple):
    """The softmax of all logits, or of the `top_k` largest. Among those, NaN ranks as infinity."""

    backend: str
    x: Tensor  # [N, D], in any of DTYPES
    # The fields of a `Gate`.
    weight: Tensor
    bias: Tensor | None = None
    temperature: Tensor | None = None
    mask: Tensor | None = None
    centre: Tensor | None = None
    scale: Tensor | None = None
    # What to compute.
    top_k: int | None = None
    n_tracked: int | None = None  # above top_k: also the softmax of this many logits, for a tracker
    with_entropy: bool = False


class GateOutputs(NamedTuple):
    alpha: Tensor  # [N, m] or [N, k], float32
    charts: Tensor  # [N, k] int64: by falling logit, the lower index first in a tie; 0 to k - 1 if masked
    entropy: Tensor  # [N] float32
    tracked_alpha: Tensor  # [N, n_tracked]: alpha as if top_k were n_tracked. It has no gradient
    tracked_charts: Tensor  # [N, n_tracked]


class GateBackwardCall(NamedTuple):
    forward: GateCall
    alpha: Tensor
    charts: Tensor | None  # None without top_k
    grad_alpha: Tensor
    grad_entropy: Tensor | None
    need_grad_x: bool


class GateGradients(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor  # computed even if the gate has no bias


def gate_outputs(call: GateCall) -> GateOutputs:
    """Allocate what `gate_forward` returns."""
    n_rows, n_charts, n_tracked = call.x.shape[0], call.weight.shape[0], call.n_tracked or 0
    alpha = call.x.new_empty(n_rows, call.top_k or n_charts, dtype=torch.float32)
    charts = call.x.new_empty(n_rows, call.top_k or 0, dtype=torch.int64)
    entropy = alpha.new_empty(n_rows if call.with_entropy else 0)
    return GateOutputs(
        alpha, charts, entropy, alpha.new_empty(n_rows, n_tracked), charts.new_empty(n_rows, n_tracked)
    )


def gate_gradients(call: GateBackwardCall) -> GateGradients:
    """Allocate what `gate_backward` returns."""
    x, weight = call.forward.x, call.forward.weight
    return GateGradients(
        x=x.new_empty(x.shape if call.need_grad_x else 0),
        weight=weight.new_empty(weight.shape),
        bias=weight.new_empty(weight.shape[0]),
    )


# The mix


class MixCall(NamedTuple):
    """Encode each row in its charts, decode those codes, and add up the results with weights alpha.

    A backend takes N from alpha, the other sizes from the decoders, and the result's dtype from `dtype`.
    So x and the encoders serve only to make the codes and the chart error.

    With `given_codes`, nothing is encoded. The encoders are then empty tensors, and the origins are None.
    x is empty too, unless the chart error or the mask needs it, and no backend is asked for its gradient.
    """

    backend: str
    x: Tensor  # [N, D], in any of DTYPES
    alpha: Tensor  # float32: [N, m], or [N, k] with `charts`
    charts: Tensor | None  # [N, k] int64 for the routed form, in which a row may repeat a chart
    # The fields of `Weights`.
    enc_weight: Tensor
    enc_bias: Tensor
    dec_weight: Tensor
    dec_bias: Tensor
    # What to compute.
    relu: bool  # whether the decoders end in a ReLU
    with_error: bool
    save: bool  # whether a backward pass may follow
    dtype: torch.dtype  # of x_hat. Without a frame, x and the weights have it too
    # The tensors of a `Frame`, or all None.
    mask: Tensor | None = None
    shift: Tensor | None = None
    scale: Tensor | None = None
    row_origin: Tensor | None = None
    code_origin: Tensor | None = None
    given_codes: Tensor | None = None  # [N, m or k, d] in `dtype`, of any sign, and anything in a masked row

    @property
    def weights(self) -> Weights:
        return Weights(self.enc_weight, self.enc_bias, self.dec_weight, self.dec_bias)


class MixOutputs(NamedTuple):
    x_hat: Tensor  # [N, D]
    error: Tensor  # [N] float32: the chart error
    # With `save`, what backward needs, in layouts of the backend's choosing.
    codes: Tensor  # the encoders' outputs, if they ran
    residual: Tensor  # sum_i alpha_i (y_i - x), through which the chart error reaches x
    plan: Tensor  # the rows, sorted by chart


class MixBackwardCall(NamedTuple):
    forward: MixCall
    codes: Tensor
    residual: Tensor
    plan: Tensor
    grad_x_hat: Tensor  # [N, D], in x_hat's dtype
    grad_error: Tensor | None  # [N] float32
    need_grad_x: bool


class MixGradients(NamedTuple):
    x: Tensor
    alpha: Tensor
    enc_weight: Tensor
    enc_bias: Tensor
    dec_weight: Tensor
    dec_bias: Tensor
    given_codes: Tensor | None = None


def mix_gradients(call: MixBackwardCall) -> MixGradients:
    """Allocate tensors like those that `mix_backward` returns."""
    forward, codes = call.forward, call.forward.given_codes
    return MixGradients(
        x=forward.x.new_empty(forward.x.shape if call.need_grad_x else 0),
        alpha=forward.alpha.new_empty(forward.alpha.shape),
        enc_weight=forward.enc_weight.new_empty(forward.enc_weight.shape),
        enc_bias=forward.enc_bias.new_empty(forward.enc_bias.shape),
        dec_weight=forward.dec_weight.new_empty(forward.dec_weight.shape),
        dec_bias=forward.dec_bias.new_empty(forward.dec_bias.shape),
        given_codes=None if codes is None else codes.new_empty(codes.shape),
    )


class LayerCall(NamedTuple):
    """The gate and then the mix, when only x_hat is wanted. Only the `cpu` backend has this kernel."""

    x: Tensor  # [..., D]
    gate: Gate  # with the frame's mask and scale
    top_k: int | None
    weights: Weights
    relu: bool
    frame: Frame


# Top-k features


class FeaturesCall(NamedTuple):
    """y = sum_j v_j Wd_j over each row's `top_k` largest v_j = relu(We_j . x + be_j)."""

    backend: str
    x: Tensor  # [N, D] float32
    enc_weight: Tensor  # [F, D], in any of DTYPES
    enc_bias: Tensor  # [F], in the same dtype
    dec_weight: Tensor  # [F, D], in the same dtype
    top_k: int


class FeaturesOutputs(NamedTuple):
    y: Tensor  # [N, D] float32
    values: Tensor  # [N, k] float32
    indices: Tensor  # [N, k] int64, ordered as a routed gate's charts are


class FeaturesBackwardCall(NamedTuple):
    forward: FeaturesCall
    values: Tensor
    indices: Tensor
    grad_y: Tensor
    grad_values: Tensor | None
    need_grad_x: bool


class FeaturesGradients(NamedTuple):
    x: Tensor
    enc_weight: Tensor
    enc_bias: Tensor
    dec_weight: Tensor


def features_outputs(call: FeaturesCall) -> FeaturesOutputs:
    """Allocate what `features_forward` returns."""
    x = call.x
    return FeaturesOutputs(
        y=x.new_empty(x.shape),
        values=x.new_empty((x.shape[0], call.top_k)),
        indices=x.new_empty((x.shape[0], call.top_k), dtype=torch.int64),
    )


def features_gradients(call: FeaturesBackwardCall) -> FeaturesGradients:
    """Allocate what `features_backward` returns."""
    forward = call.forward
    return FeaturesGradients(
        x=forward.x.new_empty(forward.x.shape if call.need_grad_x else 0),
        enc_weight=forward.enc_weight.new_empty(forward.enc_weight.shape),
        enc_bias=forward.enc_bias.new_empty(forward.enc_bias.shape),
        dec_weight=forward.dec_weight.new_empty(forward.dec_weight.shape),
    )


# The overlap


class OverlapCall(NamedTuple):
    """The float64 [m, m] sum over rows of min(alpha_i, alpha_j), which is exactly symmetric."""

    backend: str
    alpha: Tensor  # [N, m] float32


class OverlapBackwardCall(NamedTuple):
    """The gradient of alpha. In a tie, each side gets half."""

    forward: OverlapCall
    grad_total: Tensor  # [m, m] float32


class Kernels(Protocol):
    """A backend. Each gradient is contiguous, and has the shape and the dtype of its tensor."""

    def gate_forward(self, call: GateCall, /) -> GateOutputs: ...
    def gate_backward(self, call: GateBackwardCall, /) -> GateGradients: ...

    def mix_outputs(self, call: MixCall, /) -> MixOutputs:
        """Allocate what `mix_forward` returns. This also runs on fake tensors, so it never branches on N."""

    def mix_forward(self, call: MixCall, /) -> MixOutputs: ...
    def mix_backward(self, call: MixBackwardCall, /) -> MixGradients: ...

    def features_forward(self, call: FeaturesCall, /) -> FeaturesOutputs: ...
    def features_backward(self, call: FeaturesBackwardCall, /) -> FeaturesGradients: ...

    def overlap_forward(self, call: OverlapCall, /) -> Tensor: ...
    def overlap_backward(self, call: OverlapBackwardCall, /) -> Tensor: ...

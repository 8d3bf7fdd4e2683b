"""Gates, and the weights that they give the charts. All of it runs in at least float32."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas._torch import at_least_float32, exact_linear, without_autocast
from fastatlas.layer.full_precision import FullPrecisionBuffers
from fastatlas.layer.untouched import RandomlyInitialized
from fastatlas.ops import _gate, dispatch
from fastatlas_kernels.interface import Gate

# W must show every place where charts meet, and a row there lies in several at once. With 3 charts a row, a
# torus can read wrong. A row costs the tracker the square of this number.
_LEAST_TRACKED_CHARTS = 4


class Route(NamedTuple):
    """Where the gate sends rows, as `layer.route` returns it.

    Attributes:
        alpha: each row's weights on the m charts, `[..., m]`, or `[..., k]` in a layer with `top_k`. They
            add up to 1, but are zero for a masked row.
        charts: with `top_k`, the indices `[..., k]` of the charts that `alpha` weighs, with the largest
            weight first. Otherwise None.
        main: each row's main chart, `[...]`, which is the one with the largest weight. It is 0 for a masked
            row.

    Example:
        >>> layer = fastatlas.AtlasAutoencoder(dim=3, n_charts=8, chart_dim=1, top_k=2)
        >>> alpha, charts, main = layer.route(torch.randn(100, 3))
        >>> torch.equal(main, charts[:, 0])
        True
    """

    alpha: Tensor
    charts: Tensor | None
    main: Tensor


class _AffineGate(FullPrecisionBuffers, RandomlyInitialized):
    """A built-in gate. Its logits are affine in the row, so the fused kernels can compute them."""

    def _terms(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """A `Gate`'s weight, bias and temperature."""
        raise NotImplementedError

    def parameters_for_revived_charts(self, centres: Tensor, parents: Tensor) -> dict[str, Tensor]:
        """The gate's new values, by name, for n charts that move to `centres` [n, D].

        `parents` [n] are the charts that hold the rows there now.
        """
        raise NotImplementedError

    def affine(self) -> tuple[Tensor, Tensor]:
        """The weight [m, D] and the bias [m]."""
        return _gate.as_affine(Gate(*self._terms()))

    def forward(self, rows: Tensor) -> Tensor:
        """The logits [..., m] of `rows` [..., D], which are already in the frame."""
        weight, bias = self.affine()
        return exact_linear(at_least_float32(rows), weight, bias)


class DistanceGate(_AffineGate):
    """logit_i = -|x - c_i|^2 / T, without the term |x|^2 / T that all charts share and the softmax ignores.

    A gate that was placed with `offsets` [m] adds them to its logits. Only then are they part of its state.
    """

    temperature: Tensor
    offsets: Tensor | None

    def __init__(
        self, dim: int, n_charts: int, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.empty(n_charts, dim, device=device, dtype=dtype))
        self._register_full_precision("temperature", (), self.centres)
        self.register_buffer("offsets", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = (3 / self.centres.shape[1]) ** 0.5  # centres of rms radius 1, like the rows
        nn.init.uniform_(self.centres, -bound, bound)
        self.temperature.fill_(1)
        self.offsets = None
        self._mark_as_random()

    def place(self, centres: Tensor, temperature: float, offsets: Tensor | None = None) -> None:
        self.centres.copy_(centres)
        self.temperature.fill_(temperature)
        self.offsets = None if offsets is None else offsets.to(self.temperature, copy=True)

    def parameters_for_revived_charts(self, centres: Tensor, parents: Tensor) -> dict[str, Tensor]:
        if self.offsets is None:
            return {"centres": centres}
        return {"centres": centres, "offsets": self.offsets[parents]}

    def expect_offsets(self, present: bool) -> None:
        """Make room for the offsets of a state that is about to be loaded, or drop the gate's own."""
        if present != (self.offsets is not None):
            self.offsets = self.temperature.new_zeros(len(self.centres)) if present else None

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}centres" in state_dict or f"{prefix}offsets" in state_dict:
            self.expect_offsets(f"{prefix}offsets" in state_dict)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._buffers.setdefault("offsets", None)  # which 0.1.0 did not have

    def _terms(self) -> tuple[Tensor, Tensor | None, Tensor]:
        return self.centres, self.offsets, self.temperature


class LinearGate(_AffineGate):
    """logit_i = w_i . x + b_i."""

    def __init__(
        self, dim: int, n_charts: int, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(n_charts, dim, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(n_charts, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_affine(self.weight, self.bias)
        self._mark_as_random()

    def place(self, centres: Tensor, temperature: float, offsets: Tensor | None = None) -> None:
        offsets = None if offsets is None else offsets.to(centres)
        weight, bias = _gate.as_affine(Gate(centres, offsets, centres.new_tensor(temperature)))
        self.weight.copy_(weight)
        self.bias.copy_(bias)

    def parameters_for_revived_charts(self, centres: Tensor, parents: Tensor) -> dict[str, Tensor]:
        """Treat this gate as a distance gate whose centres have an rms radius of 1, and move those."""
        weight, bias = self.affine()
        norms = weight.square().sum(1)
        temperature = 2 * norms.mean().clamp(min=1).rsqrt()
        offsets = bias + norms * temperature / 4
        weight, bias = _gate.as_affine(Gate(centres, offsets[parents], temperature))
        return {"weight": weight, "bias": bias}

    def _terms(self) -> tuple[Tensor, Tensor, None]:
        return self.weight, self.bias, None


BUILT_IN = {"distance": DistanceGate, "linear": LinearGate}


def n_tracked_charts(n_charts: int, top_k: int | None) -> int | None:
    """How many of each row's charts W is made from, in a layer that mixes `top_k`. None is all of them."""
    return None if top_k is None else min(max(top_k, _LEAST_TRACKED_CHARTS), n_charts)


def reset_affine(weight: Tensor, bias: Tensor) -> None:
    """Draw from the distribution that `nn.Linear` starts with."""
    bound = weight.shape[-1] ** -0.5
    nn.init.uniform_(weight, -bound, bound)
    nn.init.uniform_(bias, -bound, bound)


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


def fused_terms(gate: nn.Module, mask: Tensor | None, centre: Tensor, scale: Tensor) -> Gate | None:
    """The gate as the kernels take it, or None if the module has to be called."""
    if not isinstance(gate, _AffineGate) or dispatch.must_call_gate(gate, (DistanceGate, LinearGate)):
        return None
    weight, bias, temperature = gate._terms()
    return Gate(weight, bias, temperature, mask, centre, scale)


def module_logits(gate: nn.Module, rows: Tensor, n_charts: int) -> Tensor:
    """The logits [..., m] from calling `gate` on `rows` [..., D], which are already in the frame."""
    with without_autocast(rows.device):
        if isinstance(gate, _AffineGate):
            return cast(Tensor, gate(rows))
        return _custom_logits(gate, rows, n_charts)


def dense_weights(gate: nn.Module, rows: Tensor, n_charts: int) -> Tensor:
    """alpha [..., m] for `rows` that are already in the frame, in plain PyTorch and so on any device."""
    return _gate.from_logits(module_logits(gate, rows, n_charts), mask=None, top_k=None).alpha

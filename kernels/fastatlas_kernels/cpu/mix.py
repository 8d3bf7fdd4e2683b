"""Launchers of the mix, which choose among four kernels. All but the one on AMX compute in float32."""

import torch

from fastatlas_kernels.cpu import extension
from fastatlas_kernels.cpu.arguments import (
    DENSE,
    GROUPED,
    IDENTITY_ON_AMX,
    SMALL_DIM,
    TYPES,
    FramedRows,
    MixBackward,
    MixForward,
    MixInputs,
)
from fastatlas_kernels.interface import (
    MixBackwardCall,
    MixCall,
    MixGradients,
    MixOutputs,
    Weights,
    mix_gradients,
)

_TILE_ROWS = 64  # kTile in product.h
_MAX_SMALL_DIM = 4  # kSmallDim in small_dim.h
_FEW_ROWS = 12  # up to here, a row at a time beats a tile that is mostly empty
_LEAST_AMX_SIDE = 32  # of D and m d: kSide in amx.h, to which both are padded


def _fits_registers(dim: int, chart_dim: int, routed: bool) -> bool:
    """Whether a chart can go from x to its output in registers, so that its codes are never stored."""
    return not routed and dim <= _MAX_SMALL_DIM and chart_dim <= _MAX_SMALL_DIM


def suits_amx(dec_weight: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether AMX takes identity decoders of this size, when only an x_hat of this dtype is wanted."""
    n_charts, dim, chart_dim = dec_weight.shape
    return (
        dtype == torch.bfloat16 and min(dim, n_charts * chart_dim) >= _LEAST_AMX_SIDE and extension.has_amx()
    )


def choose_kernel(
    n_rows: int, dim: int, chart_dim: int, routed: bool, *, codes_given: bool = False, on_amx: bool = False
) -> int:
    """This backend's one choice among its kernels for the mix. `on_amx` says that `suits_amx` holds."""
    if _fits_registers(dim, chart_dim, routed) and not codes_given:
        return SMALL_DIM
    if routed or n_rows <= _FEW_ROWS:  # a chart has too few rows to fill a tile
        return GROUPED
    return IDENTITY_ON_AMX if on_amx else DENSE


def _mix_inputs(call: MixCall) -> MixInputs:
    """What forward and backward both take."""
    n_rows, n_weights = call.alpha.shape
    n_charts, dim, chart_dim = call.dec_weight.shape
    routed, codes_given = call.charts is not None, call.given_codes is not None
    is_two_matmuls = not (call.relu or call.with_error or call.save or codes_given)
    on_amx = is_two_matmuls and suits_amx(call.dec_weight, call.dtype)
    return MixInputs(
        rows=FramedRows(n_rows, dim, TYPES[call.x.dtype], call.x, call.mask, call.shift, call.scale),
        kernel=choose_kernel(n_rows, dim, chart_dim, routed, codes_given=codes_given, on_amx=on_amx),
        n_charts=n_charts,
        chart_dim=chart_dim,
        n_weights=n_weights,
        relu=call.relu,
        weight_type=TYPES[call.dec_weight.dtype],
        out_type=TYPES[call.dtype],
        alpha=call.alpha,
        charts=call.charts,
        weights=call.weights,
        row_origin=call.row_origin,
        code_origin=call.code_origin,
        given_codes=call.given_codes,
    )


def _saves_codes(call: MixCall) -> bool:
    _, dim, chart_dim = call.dec_weight.shape
    routed = call.charts is not None
    return call.save and call.given_codes is None and not _fits_registers(dim, chart_dim, routed)


def _saves_residual(call: MixCall) -> bool:
    """The small-D kernel computes it again."""
    return call.with_error and (_saves_codes(call) or (call.save and call.given_codes is not None))


def mix_outputs(call: MixCall) -> MixOutputs:
    n_rows, empty = call.alpha.shape[0], call.alpha.new_empty
    n_charts, dim, chart_dim = call.dec_weight.shape
    # The dense kernel stores whole tiles of codes, and the last may be almost empty.
    padding = 0 if call.charts is not None else n_charts * _TILE_ROWS
    return MixOutputs(
        x_hat=empty((n_rows, dim), dtype=call.dtype),
        error=empty(n_rows if call.with_error else 0),
        codes=empty((call.alpha.numel() + padding) * chart_dim if _saves_codes(call) else 0),
        residual=empty((n_rows, dim) if _saves_residual(call) else 0),
        plan=empty(0),  # sorting again in backward costs next to nothing
    )


def mix_forward(call: MixCall) -> MixOutputs:
    inputs, outputs = _mix_inputs(call), mix_outputs(call)
    if call.given_codes is not None and inputs.rows.n_rows == 0:  # C++ would see a null pointer: no codes
        return outputs
    saves_codes = _saves_codes(call)
    if saves_codes:
        # An operator's outputs must repeat, so zero the codes that the kernel may skip: those of padding
        # and of masked rows. Only the dense kernel's whole tiles are sure to be written.
        written_rows = inputs.rows.n_rows // _TILE_ROWS * _TILE_ROWS if inputs.kernel == DENSE else 0
        outputs.codes[written_rows * inputs.n_charts * inputs.chart_dim :].zero_()
    arguments = MixForward(
        inputs=inputs,
        x_hat=outputs.x_hat,
        error=outputs.error if call.with_error else None,
        codes=outputs.codes if saves_codes else None,
        residual=outputs.residual if _saves_residual(call) else None,
    )
    extension.call("mix_forward", arguments)
    return outputs


def mix_backward(call: MixBackwardCall) -> MixGradients:
    grads = mix_gradients(call)
    if call.forward.given_codes is not None and len(call.forward.alpha) == 0:  # as in `mix_forward`
        grads.dec_weight.zero_()
        grads.dec_bias.zero_()
        return grads
    arguments = MixBackward(
        inputs=_mix_inputs(call.forward),
        codes=call.codes,
        residual=call.residual,
        grad_x_hat=call.grad_x_hat,
        grad_error=call.grad_error,
        grad_x=grads.x if call.need_grad_x else None,
        grad_alpha=grads.alpha,
        grads=Weights(grads.enc_weight, grads.enc_bias, grads.dec_weight, grads.dec_bias),
        grad_given_codes=grads.given_codes,
    )
    extension.call("mix_backward", arguments)
    return grads

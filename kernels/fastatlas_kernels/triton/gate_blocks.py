"""Device functions that the gate's kernels share. `gate` is a `Gate`, with pointers for its tensors."""

import triton
import triton.language as tl

from fastatlas_kernels.interface import NEGLIGIBLE_LOGIT
from fastatlas_kernels.triton.blocks import load_tile, span, store_tile

_NEGLIGIBLE = tl.constexpr(NEGLIGIBLE_LOGIT)


@triton.jit
def _exponentials(
    alpha: tl.tensor,
    rows: tl.tensor,
    row_valid: tl.tensor,
    slots: tl.tensor,
    slot_valid: tl.tensor,
    largest: tl.tensor,
    P: tl.constexpr,
) -> tl.tuple:
    """exp(l) and l exp(l), where l is a logit minus its row's largest."""
    logits = load_tile(alpha, P.width, rows, row_valid, slots, slot_valid) - largest[:, None]
    negligible = (logits <= _NEGLIGIBLE) | ~slot_valid[None, :]
    weights = tl.where(negligible, 0.0, tl.exp(logits))
    return weights, tl.where(negligible, 0.0, weights * logits)


@triton.jit
def softmax_in_place(
    alpha: tl.tensor,  # [N, width]: the logits that this program wrote, and then the weights
    entropy: tl.tensor,  # out: [N], or None
    rows: tl.tensor,
    row_valid: tl.tensor,
    counted: tl.tensor,
    largest: tl.tensor,  # each row's largest logit
    P: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tl.debug_barrier()  # a thread reads logits that others wrote
    total = tl.full(largest.shape, 0, tl.float32)
    moment = tl.full(largest.shape, 0, tl.float32)
    for first in range(0, P.width, BLOCK):
        slots, slot_valid = span(first, BLOCK, P.width)
        weights, moments = _exponentials(alpha, rows, row_valid, slots, slot_valid, largest, P)
        total += tl.sum(weights, 1)
        moment += tl.sum(moments, 1)
    if entropy is not None:
        tl.store(entropy + rows, tl.where(counted, tl.log(total) - moment / total, 0.0), row_valid)
    for first in range(0, P.width, BLOCK):
        slots, slot_valid = span(first, BLOCK, P.width)
        weights, _ = _exponentials(alpha, rows, row_valid, slots, slot_valid, largest, P)
        tl.debug_barrier()  # and overwrites logits that others read
        weights = tl.where(counted[:, None], weights / total[:, None], 0.0)
        store_tile(alpha, P.width, rows, row_valid, slots, slot_valid, weights)


@triton.jit
def gain_of(gate: tl.tuple) -> tl.tensor:
    """The factor of r . weight in the logits."""
    return 1.0 if gate.temperature is None else 2 / tl.load(gate.temperature)

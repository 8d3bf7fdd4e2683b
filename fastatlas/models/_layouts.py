"""Which of a call's tokens a module's rows are, and in which order they lie.

The rows' shape settles this only if it leaves one possibility. It leaves two if the batch is square, since
some models put the length first, or if the call also has images or a second side of the same size. Then we
measure: the call is run once more with another number of tokens, and the axis that changes is theirs.
"""

import itertools
import weakref
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from fastatlas.models._calls import Call
from fastatlas.models._tokens import Tokens
from fastatlas.models._trial import trial_run


class Layout(NamedTuple):
    """Which axes of a module's output run over the B sequences, and along their length L.

    A token may have several rows, as in [B, L, heads, D].
    """

    batch_axis: int
    length_axis: int | None


FLAT = Layout(0, 0)  # [B * L, D], one sequence after another
POOLED = Layout(0, None)  # [B, D] or [B, 1, D], as from a classifier, or a head under `generate`


class Match(NamedTuple):
    """The rows are the call's own tokens, or its decoder's. With no layout, they are another input's."""

    is_decoder: bool
    layout: Layout | None

    def tokens(self, call: Call) -> Tokens:
        return call.decoder_tokens if self.is_decoder and call.decoder_tokens is not None else call.tokens


_OTHER_INPUT = Match(False, None)


class UnknownRows(ValueError):
    """It cannot be told which of a module's rows count."""


class Matcher:
    """Matches the rows of one module with tokens, and remembers the answer for calls that leave a doubt."""

    def __init__(self) -> None:
        self.known: Match | None = None

    def match(self, module: nn.Module, call: Call, rows: tuple[int, ...]) -> Match:
        """`rows` is the shape of the module's output, less its last dimension."""
        possible = [
            Match(is_decoder, layout)
            for is_decoder, tokens in ((False, call.tokens), (True, call.decoder_tokens))
            if tokens is not None
            for layout in _fitting_layouts(tokens.shape, rows, call.length_first)
        ]
        if call.other_inputs:
            possible.append(_OTHER_INPUT)
        if not possible:
            tokens = call.tokens if call.decoder_tokens is None else call.decoder_tokens
            raise UnknownRows(
                f"{tokens.mask_name} must have one flag for each row of the activations, "
                f"shape {list(rows)}, got {list(tokens.shape)}."
            )
        if len(possible) == 1 and not call.other_inputs:
            if len(rows) > 1 and all(size > 1 for size in possible[0].tokens(call).shape):
                self.known = possible[0]
            return possible[0]
        if self.known not in possible:
            self.known = _measured(module, call, rows, possible)
        assert self.known is not None
        return self.known


_MATCHERS: weakref.WeakKeyDictionary[nn.Module, Matcher] = weakref.WeakKeyDictionary()


def matcher_of(module: nn.Module) -> Matcher:
    """One for the module's life, since `record_losses` opens a block at every step."""
    return _MATCHERS.setdefault(module, Matcher())


def _fitting_layouts(
    shape: tuple[int, ...], rows: tuple[int, ...], length_first: bool | None
) -> list[Layout]:
    """The ways to lay tokens of `shape` on `rows` that give different results."""
    if len(shape) != 2:  # a mask of another rank has one flag for each row, in their order
        return [FLAT] if shape and rows in (shape, (torch.Size(shape).numel(),)) else []
    n_sequences, length = shape
    layouts: dict[tuple[int, int], Layout] = {}
    for batch_axis, length_axis in itertools.permutations(range(len(rows)), 2):
        if (rows[batch_axis], rows[length_axis]) == shape:
            # It makes no difference which axis stands for a size of 1.
            effect = (batch_axis if n_sequences > 1 else -1, length_axis if length > 1 else -1)
            layouts.setdefault(effect, Layout(batch_axis, length_axis))
    if len(layouts) > 1 and len(rows) == 2 and length_first is not None:
        return [Layout(1, 0) if length_first else Layout(0, 1)]
    if layouts:
        return list(layouts.values())
    if rows == (n_sequences * length,) and not (length_first and n_sequences > 1 and length > 1):
        return [FLAT]
    return [POOLED] if rows in ((n_sequences,), (n_sequences, 1)) else []


def _measured(module: nn.Module, call: Call, rows: tuple[int, ...], possible: list[Match]) -> Match:
    """The one of the `possible` matches that still fits when its tokens have another length."""
    doubt = f"Activations of shape {list(rows)} could be laid on the model's inputs in more than one way"
    if torch.compiler.is_compiling() or (dist.is_available() and dist.is_initialized()):
        # A compiler cannot trace the trial run, and on one rank of a sharded model it would hang.
        raise UnknownRows(f"{doubt}.")
    follows_tokens = False
    for is_decoder in (False,) if call.decoder_tokens is None else (True, False):
        shape = Match(is_decoder, None).tokens(call).shape
        if len(shape) != 2:
            continue
        try:
            change, new_rows = trial_run(module, call, is_decoder)
        except Exception as error:
            raise UnknownRows(f"{doubt}, and a trial run with other tokens raised {error!r}.") from error
        if new_rows == rows:
            continue
        follows_tokens = True
        for layout in _fitting_layouts((shape[0], shape[1] + change), new_rows, call.length_first):
            if Match(is_decoder, layout) in possible:
                return Match(is_decoder, layout)
    if follows_tokens or _OTHER_INPUT not in possible:
        raise UnknownRows(f"{doubt}.")
    return _OTHER_INPUT

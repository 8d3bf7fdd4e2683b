"""Which of a call's tokens a module's rows are, and in which order they lie.

A shape that fits is no proof. A model may have as many image patches or latents as tokens, and in a square
batch the length may come first. So we measure, once for each module: the call is run again with another
number of tokens, and the axis that changes is theirs.
"""

import itertools
from typing import NamedTuple

import torch
from torch import nn

from fastatlas.models.hooks.recomputation import set_even_in_checkpoint
from fastatlas.models.masks.calls import Call
from fastatlas.models.masks.tokens import Tokens
from fastatlas.models.masks.trial import Shape, can_run_trial, trial_shapes

# Those of transformers' models in which some modules take [L, B, D].
_LENGTH_FIRST_MODELS = ("fsmt", "led", "longformer", "xlnet")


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


class _Measurement(NamedTuple):
    matches: frozenset[Match]  # over all the module's calls in one run. Several if it serves several inputs
    is_constant: bool  # the rows' shape does not depend on the number of tokens


class UnknownRows(ValueError):
    """It cannot be told which of a module's rows count."""


class Matcher:
    """Matches the rows of one module with tokens.

    Attributes:
        channel_dim: the dimension of the module's output along which a row lies.
        known: what the rows were found to be, once a call has shown it.
        measured: the result of the trial runs, once they have been made.
    """

    def __init__(self, channel_dim: int) -> None:
        self.channel_dim = channel_dim
        self.known: Match | None = None
        self.measured: _Measurement | None = None

    def match(self, module: nn.Module, call: Call, rows: Shape) -> Match:
        """Find which tokens the module's rows are. `rows` is its output's shape, without `channel_dim`."""
        possible = _possible_matches(call, rows)
        is_only_fit = len(possible) == 1 and not call.other_inputs
        if is_only_fit and not _needs_proof(possible[0], call):
            return self._remember(possible[0], call)
        measured = None
        if not torch.compiler.is_compiling():  # which cannot trace a trial
            if self.measured is None and can_run_trial(call):
                self.measured = _measure(module, self.channel_dim, call, rows)
            measured = self.measured

        if is_only_fit:
            if measured is not None and measured.is_constant:
                raise UnknownRows(f"Activations of shape {list(rows)} fit the tokens, but don't follow them.")
            return self._remember(possible[0], call)
        if measured is not None and (measured.matches or measured.is_constant):
            found = {_OTHER_INPUT} if measured.is_constant else measured.matches
            choices = [match for match in possible if found == {match}]
        else:
            choices = [self.known] if self.known in possible else _by_convention(call, possible)
        if len(choices) != 1 or choices[0] is None:
            raise UnknownRows(f"Activations of shape {list(rows)} fit the model's inputs in several ways.")
        return choices[0]

    def _remember(self, match: Match, call: Call) -> Match:
        if match.layout != POOLED and all(size > 1 for size in match.tokens(call).shape):
            set_even_in_checkpoint(self, "known", match)
        return match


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


def _possible_matches(call: Call, rows: Shape) -> list[Match]:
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
            f"{tokens.mask_name} must have one flag for each row to be used, but the rows have shape "
            f"{list(rows)} and the tokens {list(tokens.shape)}."
        )
    return possible


def _needs_proof(match: Match, call: Call) -> bool:
    """Whether a trial run must confirm `match`.

    It need not if there is no padding to misplace, or if the module was given the encoder's output itself.
    """
    tokens = match.tokens(call)
    has_one_row_each = match.layout == POOLED or tokens.shape[1:] == (1,)
    is_on_encoder_output = call.encoder_output is not None and call.encoder_tokens is None
    return tokens.real is not None and not (has_one_row_each or is_on_encoder_output)


def _measure(module: nn.Module, channel_dim: int, call: Call, rows: Shape) -> _Measurement:
    """What trial runs show of the module's rows, which have the shape `rows` in this call."""
    stayed: list[bool] = []
    for is_decoder in (False,) if call.decoder_tokens is None else (True, False):
        shape = Match(is_decoder, None).tokens(call).shape
        own_layouts = _fitting_layouts(shape, rows, call.length_first)
        # One token fewer may cut an image's tokens short, and one more may pass the model's last position.
        # A model that pads to a multiple shows only one of the two.
        for change in (-1, 1) if len(shape) == 2 else ():
            length = shape[1] + change
            outputs = trial_shapes(module, channel_dim, call, is_decoder, change) if length else []
            matches: set[Match] = set()
            for new_rows in outputs:
                layouts = _fitting_layouts((shape[0], length), new_rows, call.length_first)
                # Prefer those that fit both lengths. Of these, the batch comes before as many heads.
                layouts = [layout for layout in layouts if layout in own_layouts] or layouts
                follows = bool(layouts) and new_rows != rows
                matches.add(Match(is_decoder, layouts[0]) if follows else _OTHER_INPUT)
            if matches - {_OTHER_INPUT}:
                return _Measurement(frozenset(matches), False)
            stayed += [rows in outputs] if outputs else []
    return _Measurement(frozenset(), bool(stayed) and all(stayed))


def _by_convention(call: Call, possible: list[Match]) -> list[Match]:
    """Narrow the matches without a trial run, by transformers' convention that the batch comes first."""
    model_type = getattr(getattr(call.level.module, "config", None), "model_type", None)
    if model_type is None or model_type in _LENGTH_FIRST_MODELS:
        return possible
    return [match for match in possible if match.layout != Layout(1, 0)]

"""Which of a module's rows count. Either we know, or we refuse and say what to pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fastatlas.models.masks.calls import Call
from fastatlas.models.masks.layouts import FLAT, POOLED, Layout, Matcher, UnknownRows
from fastatlas.models.masks.tokens import Tokens, Wanted, is_all_true
from fastatlas.models.masks.trial import resized_arguments

MaskFunction = Callable[..., Tensor | bool]

PASS_A_MASK = (
    "Pass `mask`: a function of the model's arguments that returns a flag for each row, true where the row "
    "counts. `mask=lambda *args, **kwargs: True` counts them all."
)


@dataclass(frozen=True)
class Context:
    """All that is known inside one call of the model."""

    call: Call
    chosen: Tensor | None = None  # what the user's mask returned
    choose: Callable[[list[Any], dict[str, Any]], Tensor] | None = None  # calls it on other arguments
    unfinished: Tensor | None = None  # [B], under `generate`
    has_stepped: bool = False  # under `generate`, once the prompt has been read
    missing: str | None = None  # why the model's masks are out of sight, as a sentence


@dataclass(frozen=True)
class Rows:
    """What a module's rows [..., D] are."""

    counted: Tensor | None  # [...]; None if all count
    tokens: Tokens | None = None  # the tokens that they are, if that was worked out
    layout: Layout | None = None


def find_rows(
    module: nn.Module, matcher: Matcher, activations: Tensor, context: Context, wanted: Wanted, advice: str
) -> Rows:
    """The rows that the model's own masks and the user's both count. A refusal ends with `advice`."""
    shape = tuple(activations.shape[:-1])
    try:
        rows = _by_the_models_masks(module, matcher, shape, context, wanted)
    except UnknownRows as doubt:
        if context.chosen is not None:  # the user's mask then decides alone
            return Rows(chosen_rows(activations, context))
        if not wanted.first_tokens and _masks_nothing(context, shape):
            return Rows(None)
        raise ValueError(f"{doubt} {advice}") from None

    real = None if rows.counted is None else rows.counted.to(activations.device)
    if context.chosen is None:
        return replace(rows, counted=real)
    if (
        rows.tokens is not None
        and rows.layout is not None
        and _flags_tokens(context, rows.tokens, rows.layout)
    ):
        chosen = _arranged(context.chosen.bool(), rows.layout, shape).to(activations.device)
    else:
        chosen = _one_for_each_row(context.chosen, activations)
    if real is None or context.chosen.ndim == 0:
        return replace(rows, counted=chosen)
    return replace(rows, counted=chosen & (real | _marks_the_padding(rows, real, chosen)))


def _marks_the_padding(rows: Rows, real: Tensor, chosen: Tensor) -> Tensor | bool:
    """Whether the model's mask is true for padding, against the convention.

    It then seems to leave the longest sequence empty, and the user's mask is its exact opposite.
    """
    if rows.tokens is None or rows.tokens.real is None:
        return False
    has_empty_sequence = ~rows.tokens.real.any(-1).all()
    return has_empty_sequence.to(real.device) & (chosen != real).all()


def _flags_tokens(context: Context, tokens: Tokens, layout: Layout) -> bool:
    """Whether the user's mask has a flag for each token [B, L], and so must be arranged like the rows."""
    if context.chosen is None or context.chosen.shape != tokens.shape or len(tokens.shape) != 2:
        return False
    if layout != Layout(1, 0) or tokens.shape[0] != tokens.shape[1] or tokens.shape[1] == 1:
        return True
    # A square batch with the length first. The mask's shape for one token fewer shows which it is.
    if context.choose is None or torch.compiler.is_compiling():
        return False
    arguments = resized_arguments(context.call.outermost, (False, True), -1)
    return context.choose(*arguments).shape == (tokens.shape[0], tokens.shape[1] - 1)


def chosen_rows(activations: Tensor, context: Context) -> Tensor | None:
    """The user's flags, one for each row."""
    return None if context.chosen is None else _one_for_each_row(context.chosen, activations)


def _one_for_each_row(chosen: Tensor, activations: Tensor) -> Tensor:
    chosen, shape = chosen.to(activations.device), tuple(activations.shape[:-1])
    if shape == (chosen.numel(),):  # some models fold the batch and the sequence into one dimension
        return chosen.bool().flatten()
    broadcasts = chosen.ndim == 0 or (
        chosen.ndim == len(shape)
        and all(size in (1, own) for size, own in zip(chosen.shape, shape, strict=True))
    )
    if not broadcasts:
        raise ValueError(
            f"mask must return one flag for each row of the activations, shape {list(shape)}, "
            f"got {list(chosen.shape)}"
        )
    return chosen.bool().expand(shape)


def _sides(call: Call) -> list[Tokens]:
    return [tokens for tokens in (call.tokens, call.decoder_tokens) if tokens is not None]


def _masks_nothing(context: Context, shape: tuple[int, ...]) -> bool:
    """Whether every row counts, whichever tokens the rows are."""
    call = context.call
    if context.missing or any(tokens.doubt for tokens in _sides(call)) or _unknown_mask(call, False):
        return False
    # More rows than tokens may be padding that the model has added, as Longformer does.
    masked = [torch.Size(tokens.shape).numel() for tokens in _sides(call) if tokens.real is not None]
    if masked and not call.other_inputs and torch.Size(shape).numel() > max(masked):
        return False
    return all(is_all_true(tokens.real) for tokens in _sides(call)) and is_all_true(context.unfinished)


def _unknown_mask(call: Call, rows_are_tokens: bool) -> str | None:
    """The name of an argument that may mark padding, and that we can't read."""
    for name, mask in call.unknown_masks:
        is_per_token = mask.shape == call.tokens.shape or mask.shape[::-1] == call.tokens.shape
        # A 2-D mask of another length is not about the tokens, but it may be about another input.
        least_ndim = 3 if rows_are_tokens or not call.other_inputs else 2
        has_batch_axis = mask.shape[:1] == call.tokens.shape[:1]
        is_per_sequence = has_batch_axis and (mask.ndim >= least_ndim or "len" in name)
        # A mask that is the same everywhere marks nothing. A causal one is the same for each sequence.
        if is_per_token and not is_all_true(mask == mask.flatten()[:1]):
            return name
        if is_per_sequence and not torch.compiler.is_compiling() and not is_all_true(mask == mask[:1]):
            return name
    return None


def _by_the_models_masks(
    module: nn.Module, matcher: Matcher, shape: tuple[int, ...], context: Context, wanted: Wanted
) -> Rows:
    call = context.call
    if context.missing:
        raise UnknownRows(context.missing)
    has_news = any(
        tokens.real is not None or tokens.doubt or (wanted.token_ids and tokens.ids is not None)
        for tokens in _sides(call)
    )
    tokens = layout = None
    may_flag_tokens = context.chosen is not None and context.chosen.ndim == 2
    if has_news or may_flag_tokens or wanted.first_tokens or context.unfinished is not None:
        if call.decoder_tokens is None and call.tokens.doubt and call.tokens.first is None:
            raise UnknownRows(call.tokens.doubt)
        match = matcher.match(module, call, shape)
        layout = match.layout
        tokens = None if layout is None else match.tokens(call)

    if (tokens is None or tokens.real is None) and (name := _unknown_mask(call, tokens is not None)):
        raise UnknownRows(f"The model's {name} may be true for padding, or mark it in another way.")
    if tokens is None or layout is None:
        if wanted.first_tokens:
            raise UnknownRows("after_first_token needs rows that are tokens, and these are not.")
        return Rows(None)
    counted = _counted_tokens(tokens, layout, context, wanted)
    return Rows(None if counted is None else _arranged(counted, layout, shape), tokens, layout)


def _counted_tokens(tokens: Tokens, layout: Layout, context: Context, wanted: Wanted) -> Tensor | None:
    """Flags of the tokens' shape, or None if all count."""
    flags = [] if tokens.real is None else [tokens.real]
    if wanted.first_tokens:
        if tokens.first is None:
            raise UnknownRows(tokens.doubt or "after_first_token needs tokens of shape [batch, length].")
        is_next_token = context.has_stepped and tokens.shape[1] == 1
        if not is_next_token:
            flags.append(~tokens.first)
    elif tokens.doubt:
        raise UnknownRows(tokens.doubt)
    unfinished = context.unfinished
    if unfinished is not None and len(tokens.shape) == 2 and len(unfinished) == tokens.shape[0]:
        flags.append(unfinished[:, None].expand(tokens.shape))
    if not flags:
        return None
    counted = flags[0]
    for more in flags[1:]:
        counted = counted & more.to(counted.device)
    return counted


def _arranged(flags: Tensor, layout: Layout, shape: tuple[int, ...]) -> Tensor:
    """The tokens' flags [B, L], as one flag for each row."""
    if layout == POOLED:
        return flags.any(1).reshape(shape)
    if layout == FLAT:
        return flags.reshape(shape)
    assert layout.length_axis is not None
    with_all_axes = flags.reshape(*flags.shape, *[1] * (len(shape) - 2))
    return with_all_axes.movedim((0, 1), (layout.batch_axis, layout.length_axis)).expand(shape)

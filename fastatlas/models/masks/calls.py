"""Following a model's tokens down through its modules' calls.

A mask belongs to the tokens that are passed in the same call. So each module on the way down is asked: was
it given tokens of its own? If so, its own mask applies from there inwards. If not, it works on its caller's.
The names of the modules play no part.

For example, on the way to a block of T5's decoder:
1. The model gets `input_ids`, `attention_mask` and `labels`. That is a `Call` with two sides: the source's
   `tokens`, and the `decoder_tokens`, whose padding the labels show.
2. The decoder gets `input_ids` and the encoder's output. That is a new `Call`. It has no mask, so it
   continues the caller's tokens. The encoder's output shows that these are the `decoder_tokens`.
3. The block gets only vectors, so the decoder's `Call` still holds there.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from fastatlas.models.masks.arguments import (
    DECODER_TOKEN_NAMES,
    ENCODER_OUTPUTS,
    MEDIA_NAMES,
    TOKEN_NAMES,
    Level,
    batch_first,
    first_tensor,
    is_media,
    main_input,
    mask_name_of,
    same_memory,
    unknown_masks_in,
)
from fastatlas.models.masks.inheritance import continued, ids_in_either_order, unless_padded
from fastatlas.models.masks.tokens import Tokens, Wanted, read_tokens, with_label_padding


@dataclass(frozen=True)
class Call:
    """The innermost call that was given tokens."""

    outer: "Call | None"  # the call around it that was given tokens
    level: Level
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: Tensor | None  # its tokens, as it was given them
    tokens: Tokens
    # In an encoder-decoder model: the decoder's tokens. Then `tokens` are the encoder's.
    decoder_tokens: Tokens | None = None
    # In a decoder: the encoder's output, and the tokens that it came from.
    encoder_output: Tensor | None = None
    encoder_tokens: Tokens | None = None
    other_inputs: tuple[str, ...] = ()  # arguments that are not tokens and have rows too, such as images
    unknown_masks: tuple[tuple[str, Tensor], ...] = ()  # arguments that may mark padding, in either sense
    length_first: bool | None = None

    @property
    def outermost(self) -> "Call":
        return self if self.outer is None else self.outer.outermost


def enter(
    level: Level, outer: Call | None, args: tuple[Any, ...], kwargs: dict[str, Any], wanted: Wanted
) -> Call:
    """What is known inside this call of `level`'s module. `outer` is what its caller knows."""
    arguments = level.by_name(args, kwargs)
    if outer is None and args and isinstance(args[0], Mapping):  # a whole batch as one argument
        arguments = {**{str(name): value for name, value in args[0].items()}, **arguments}
    inputs = main_input(level, arguments)
    if outer is not None:
        if inputs is not None and inputs.is_nested:
            return outer
        if outer.encoder_tokens is not None and same_memory(inputs, outer.encoder_output):
            return _on_encoder_output(outer, outer.encoder_tokens, inputs)
        if not _brings_tokens(level, outer, inputs, arguments):
            return _on_callers_tokens(outer, level, arguments)

    encoder_output = first_tensor(arguments, ENCODER_OUTPUTS)
    mask_name = mask_name_of(level)
    tokens = read_tokens(
        batch_first(inputs, level, arguments.get(mask_name)), mask_name, arguments, wanted.first_tokens
    )
    # An image encoder starts afresh, unless the model's own main input is its input too.
    if outer is not None and (not is_media(level, arguments) or same_memory(inputs, outer.inputs)):
        # An encoder-decoder model hands the encoder's output to its decoder alone.
        is_decoder = encoder_output is not None and outer.decoder_tokens is not None
        earlier = outer.decoder_tokens if is_decoder and outer.decoder_tokens is not None else outer.tokens
        if level.length_first and not outer.length_first and earlier.ids is not None:
            earlier = replace(earlier, ids=ids_in_either_order(earlier.ids, tokens.shape))
        tokens = continued(tokens, earlier, level, inputs, arguments, wanted)
    return Call(
        outer=outer,
        level=level,
        args=args,
        kwargs=kwargs,
        inputs=inputs,
        tokens=tokens,
        decoder_tokens=_decoder_tokens(level, outer, tokens, arguments, wanted),
        encoder_output=encoder_output,
        encoder_tokens=_encoder_tokens(level, outer, encoder_output, arguments, wanted),
        other_inputs=_other_inputs(outer, inputs, tokens, arguments),
        unknown_masks=_unknown_masks(outer, level, arguments),
        length_first=level.length_first,
    )


def _on_callers_tokens(outer: Call, level: Level, arguments: Mapping[str, Any]) -> Call:
    """The caller's `Call`, with what this one adds: a copy of the encoder's output, or a padding mask."""
    encoder_output = first_tensor(arguments, ENCODER_OUTPUTS)
    is_new = encoder_output is not None and not same_memory(encoder_output, outer.encoder_output)
    if is_new and outer.encoder_tokens is not None:
        outer = replace(outer, encoder_output=encoder_output)
    padding = {name: value for name, value in arguments.items() if "pad" in name}
    return replace(outer, unknown_masks=_unknown_masks(outer, level, padding)) if padding else outer


def _on_encoder_output(outer: Call, tokens: Tokens, inputs: Tensor | None) -> Call:
    """The call that makes cross-attention's keys or values, which are the encoder's tokens."""
    is_as_given = inputs is outer.encoder_output and outer.length_first is None
    return replace(
        outer,
        tokens=tokens,
        decoder_tokens=None,
        encoder_tokens=None,
        other_inputs=(),
        length_first=False if is_as_given else outer.length_first,
    )


def _brings_tokens(level: Level, outer: Call, inputs: Tensor | None, arguments: Mapping[str, Any]) -> bool:
    """Whether this call says more about its tokens than its caller did."""
    if first_tensor(arguments, TOKEN_NAMES) is not None or is_media(level, arguments):
        return True
    if mask_name_of(level) != "attention_mask" or "decoder_input_ids" in level.parameters:
        return True
    # Inside a model, masks take forms of the model's own. A plain one is news only if we have none for these
    # rows, as when an audio model has shortened its input.
    mask = arguments.get("attention_mask")
    if inputs is None or not isinstance(mask, Tensor) or mask.is_floating_point():
        return False
    is_for_inputs = mask.ndim == 2 and mask.shape == inputs.shape[:2]
    return is_for_inputs and (outer.tokens.real is None or outer.tokens.shape != tuple(mask.shape))


def _decoder_tokens(
    level: Level, outer: Call | None, source: Tokens, arguments: Mapping[str, Any], wanted: Wanted
) -> Tokens | None:
    """The decoder's tokens, if this is a call of a whole encoder-decoder model."""
    if "src_key_padding_mask" in level.parameters and "tgt_key_padding_mask" in level.parameters:
        inputs = batch_first(first_tensor(arguments, ("tgt",)), level)
        return read_tokens(inputs, "tgt_key_padding_mask", arguments, wanted.first_tokens)
    if "decoder_input_ids" not in level.parameters:
        return None

    inputs = first_tensor(arguments, DECODER_TOKEN_NAMES)
    if inputs is None or inputs.ndim < 2:
        # BART then makes the decoder's tokens from the encoder's, and gives them no mask.
        return unless_padded(Tokens(source.shape), source)
    tokens = read_tokens(inputs, "decoder_attention_mask", arguments, wanted.first_tokens)
    labels = arguments.get("labels")
    if inputs is labels:
        tokens = replace(tokens, ids=None)  # the model will shift them
    has_target_ids = (
        isinstance(labels, Tensor) and labels.shape == tokens.shape and not labels.is_floating_point()
    )
    if has_target_ids and arguments.get("decoder_attention_mask") is None:
        return with_label_padding(tokens, arguments["labels"])
    if outer is not None and outer.decoder_tokens is not None:
        return continued(tokens, outer.decoder_tokens, level, inputs, arguments, wanted)
    return tokens


def _encoder_tokens(
    level: Level, outer: Call | None, output: Tensor | None, arguments: Mapping[str, Any], wanted: Wanted
) -> Tokens | None:
    """The tokens that the encoder's `output` came from, if this is a call of a decoder."""
    if output is None:
        return None
    mask_name = "memory_key_padding_mask" if "memory" in arguments else "encoder_attention_mask"
    own_arguments = {mask_name: arguments.get(mask_name)}  # the cache and the positions are the decoder's
    tokens = read_tokens(batch_first(output, level), mask_name, own_arguments, wanted.first_tokens)
    if outer is None:
        return tokens
    earlier = outer.tokens if outer.decoder_tokens is not None else outer.encoder_tokens
    return tokens if earlier is None else continued(tokens, earlier, level, output, own_arguments, wanted)


def _other_inputs(
    outer: Call | None, inputs: Tensor | None, tokens: Tokens, arguments: Mapping[str, Any]
) -> tuple[str, ...]:
    """The user's other inputs that have rows, as far in as they are passed on."""
    return tuple(
        name
        for name, value in arguments.items()
        if isinstance(value, Tensor)
        and (value.is_floating_point() or name.endswith("_input_ids"))
        and (value.shape != tokens.shape or name.endswith("_input_ids"))
        and value.ndim >= 2
        and value is not inputs
        and "mask" not in name
        and name not in (*ENCODER_OUTPUTS, *DECODER_TOKEN_NAMES, "tgt")
        and (outer is None or name in outer.other_inputs or name in MEDIA_NAMES)
    )


def _unknown_masks(
    outer: Call | None, level: Level, arguments: Mapping[str, Any]
) -> tuple[tuple[str, Tensor], ...]:
    if outer is None:
        return unknown_masks_in(arguments, level)
    if outer.level.takes_padding_mask:  # then the masks further in are the model's own forms of that one
        return outer.unknown_masks
    return outer.unknown_masks + unknown_masks_in(arguments, level)

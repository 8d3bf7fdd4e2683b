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

import functools
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastatlas.models._tokens import Tokens, cache_in, read_tokens, with_first_tokens, with_label_padding

# Arguments, as transformers and torch.nn name them.
_TOKENS = ("input_ids", "inputs_embeds")
_DECODER_TOKENS = ("decoder_input_ids", "decoder_inputs_embeds", "labels")
_MEDIA = ("pixel_values", "input_features", "input_values")
ENCODER_OUTPUTS = ("encoder_hidden_states", "key_value_states", "memory")
PADDING_MASKS = (
    "attention_mask",
    "decoder_attention_mask",
    "encoder_attention_mask",
    "src_key_padding_mask",
    "tgt_key_padding_mask",
    "memory_key_padding_mask",
)
_CAUSAL_MASKS = ("src_mask", "tgt_mask", "memory_mask")
_WORDS_FOR_PADDING = ("mask", "pad", "lengths", "_lens")


class Level(NamedTuple):
    """A module on the way down, with what its signature says."""

    module: nn.Module
    parameters: tuple[str, ...]
    # torch's own transformers say whether their rows are [L, B, D]. None for other modules.
    length_first: bool | None

    @property
    def takes_padding_mask(self) -> bool:
        return any(name in self.parameters for name in PADDING_MASKS)

    def by_name(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.parameters, args, strict=False)), **kwargs}


def level_of(module: nn.Module) -> Level:
    if "forward" in vars(module):
        parameters = tuple(inspect.signature(module.forward).parameters)
    else:
        parameters = _parameters_of(type(module).forward)
    length_first = None
    if "src_key_padding_mask" in parameters or "tgt_key_padding_mask" in parameters:
        attentions = (inner for inner in module.modules() if isinstance(inner, nn.MultiheadAttention))
        length_first = next((not attention.batch_first for attention in attentions), None)
    return Level(module, parameters, length_first)


@functools.lru_cache(maxsize=256)
def _parameters_of(forward: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]


class Call(NamedTuple):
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


class Wanted(NamedTuple):
    """What to work out besides the padding."""

    first_tokens: bool = False
    token_ids: bool = False


def enter(
    level: Level, outer: Call | None, args: tuple[Any, ...], kwargs: dict[str, Any], wanted: Wanted
) -> Call:
    """What is known inside this call of `level`'s module. `outer` is what its caller knows."""
    arguments = level.by_name(args, kwargs)
    if outer is None and args and isinstance(args[0], Mapping):  # a whole batch as one argument
        arguments = {**{str(name): value for name, value in args[0].items()}, **arguments}
    inputs = _main_input(level, arguments)
    if outer is not None:
        if inputs is not None and inputs.is_nested:
            return outer
        if outer.encoder_tokens is not None and _same_memory(inputs, outer.encoder_output):
            return _on_encoder_output(outer, outer.encoder_tokens, inputs)
        if not _brings_tokens(level, outer, inputs, arguments):
            return _on_callers_tokens(outer, level, arguments)

    encoder_output = _first_tensor(arguments, ENCODER_OUTPUTS)
    mask_name = _mask_name(level)
    tokens = read_tokens(
        _batch_first(inputs, level, arguments.get(mask_name)), mask_name, arguments, wanted.first_tokens
    )
    if outer is not None and (not _is_media(level, arguments) or _same_memory(inputs, outer.inputs)):
        # An encoder-decoder model hands the encoder's output to its decoder alone.
        is_decoder = encoder_output is not None and outer.decoder_tokens is not None
        earlier = outer.decoder_tokens if is_decoder and outer.decoder_tokens is not None else outer.tokens
        if level.length_first and not outer.length_first and earlier.ids is not None:
            earlier = earlier._replace(ids=_ids_in_either_order(earlier.ids, tokens.shape))
        tokens = _continued(tokens, earlier, level, inputs, arguments, wanted)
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
    encoder_output = _first_tensor(arguments, ENCODER_OUTPUTS)
    is_new = encoder_output is not None and not _same_memory(encoder_output, outer.encoder_output)
    if is_new and outer.encoder_tokens is not None:
        outer = outer._replace(encoder_output=encoder_output)
    padding = {name: value for name, value in arguments.items() if "pad" in name}
    return outer._replace(unknown_masks=_unknown_masks(outer, level, padding)) if padding else outer


def _on_encoder_output(outer: Call, tokens: Tokens, inputs: Tensor | None) -> Call:
    """The call that makes cross-attention's keys or values, which are the encoder's tokens."""
    is_as_given = inputs is outer.encoder_output and outer.length_first is None
    return outer._replace(
        tokens=tokens,
        decoder_tokens=None,
        encoder_tokens=None,
        other_inputs=(),
        length_first=False if is_as_given else outer.length_first,
    )


def _first_tensor(arguments: Mapping[str, Any], names: tuple[str, ...]) -> Tensor | None:
    return next((arguments[name] for name in names if isinstance(arguments.get(name), Tensor)), None)


def _main_input(level: Level, arguments: Mapping[str, Any]) -> Tensor | None:
    """The tokens if the call names them, and otherwise its first argument."""
    names = [name for name in (*level.parameters[:1], *arguments) if name in arguments][:1]
    return _first_tensor(arguments, (*_TOKENS, *(name for name in names if "mask" not in name)))


def _batch_first(inputs: Tensor | None, level: Level, mask: Any = None) -> Tensor | None:
    """A length-first module's vectors [L, B, D] or ids [L, B], with the batch first as in its `mask`."""
    if inputs is None or not level.length_first or inputs.ndim < (3 if inputs.is_floating_point() else 2):
        return inputs
    transposed = inputs.transpose(0, 1)
    contradicts_mask = isinstance(mask, Tensor) and mask.shape != transposed.shape[:2]
    return inputs if contradicts_mask else transposed


def _same_memory(first: Tensor | None, second: Tensor | None) -> bool:
    """Whether two tensors are one, or views of all of one."""
    if first is None or second is None or first is second:
        return first is not None and first is second
    if torch.compiler.is_compiling() or type(first) is not Tensor or type(second) is not Tensor:
        return False
    return first.numel() == second.numel() and first.data_ptr() == second.data_ptr() != 0


def _mask_name(level: Level) -> str:
    """The argument that marks the padding of the module's main input."""
    names = ("src_key_padding_mask", "tgt_key_padding_mask")
    return next((name for name in names if name in level.parameters), "attention_mask")


def _is_media(level: Level, arguments: Mapping[str, Any]) -> bool:
    """Whether this is a call of an image or audio encoder."""
    names = tuple(name for name in _MEDIA if name in level.parameters)
    return _first_tensor(arguments, _TOKENS) is None and _first_tensor(arguments, names) is not None


def _brings_tokens(level: Level, outer: Call, inputs: Tensor | None, arguments: Mapping[str, Any]) -> bool:
    """Whether this call says more about its tokens than its caller did."""
    if _first_tensor(arguments, _TOKENS) is not None or _is_media(level, arguments):
        return True
    if _mask_name(level) != "attention_mask" or "decoder_input_ids" in level.parameters:
        return True
    # Inside a model, masks take forms of the model's own. A plain one is news only if we have none for these
    # rows, as when an audio model has shortened its input.
    mask = arguments.get("attention_mask")
    if inputs is None or not isinstance(mask, Tensor) or mask.is_floating_point():
        return False
    is_for_inputs = mask.ndim == 2 and mask.shape == inputs.shape[:2]
    return is_for_inputs and (outer.tokens.real is None or outer.tokens.shape != tuple(mask.shape))


def _continued(
    tokens: Tokens,
    earlier: Tokens,
    level: Level,
    inputs: Tensor | None,
    arguments: Mapping[str, Any],
    wanted: Wanted,
) -> Tokens:
    """`tokens`, completed from `earlier`, the caller's description of what may be the same tokens."""
    if tokens.ids is None and wanted.token_ids and earlier.ids is not None:
        tokens = tokens._replace(ids=_ids_behind(tokens, earlier.ids, level, inputs))
    if tokens.real is not None:
        return tokens
    # A second tower, say, that could have been given the mask and was not.
    has_other_ids = (
        level.takes_padding_mask
        and tokens.doubt is None
        and inputs is tokens.ids
        and earlier.ids is not None
        and not _same_memory(tokens.ids, earlier.ids)
    )
    if tokens.shape != earlier.shape or has_other_ids:
        return tokens if tokens.doubt else _unless_padded(tokens, earlier)

    # The call has no mask, or one that the outer model has turned into a form of its own.
    tokens = earlier._replace(ids=earlier.ids if tokens.ids is None else tokens.ids)
    has_own_cache = earlier.real is None and cache_in(arguments) is not None
    if wanted.first_tokens and has_own_cache and inputs is not None and len(tokens.shape) == 2:
        tokens = with_first_tokens(tokens, None, arguments, inputs.device)
    return tokens


def _unless_padded(tokens: Tokens, earlier: Tokens) -> Tokens:
    """Tokens with no mask of their own, which may have been made from `earlier`, padding included."""
    if earlier.doubt is None and is_all_true(earlier.real):
        return tokens
    doubt = f"{earlier.mask_name} marks padding, but an inner model was given other tokens and no mask."
    return tokens._replace(doubt=doubt, first=None)


def is_all_true(flags: Tensor | None) -> bool:
    """Whether `flags` is known to leave nothing out. This waits for the device, so only doubts ask it."""
    return flags is None or (not torch.compiler.is_compiling() and bool(flags.all()))


def _ids_in_either_order(ids: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """The caller of a length-first module may hold its ids as [B, L] or [L, B]. A square hides which."""
    fitting = [view for view in (ids, ids.t()) if view.shape == shape]
    return fitting[0] if len(fitting) == 1 else None


def _ids_behind(tokens: Tokens, ids: Tensor, level: Level, inputs: Tensor | None) -> Tensor | None:
    """The caller's `ids`, arranged like the vectors `inputs` that were made from them."""
    if ids.shape == tokens.shape:
        return ids
    if (
        inputs is None
        or inputs.shape[:2] != tokens.shape
        or not hasattr(level.module, "get_input_embeddings")
    ):
        return None
    # Prompt tuning adds virtual tokens, which have no ids. The real ones are found by their embeddings.
    model: Any = level.module
    embedded = model.get_input_embeddings()(ids).to(inputs)
    n_virtual = tokens.shape[1] - ids.shape[1]
    for start in range(n_virtual + 1):
        if torch.equal(inputs[:, start : start + ids.shape[1]], embedded):
            return nn.functional.pad(ids, (start, n_virtual - start), value=-1)
    return None


def _decoder_tokens(
    level: Level, outer: Call | None, source: Tokens, arguments: Mapping[str, Any], wanted: Wanted
) -> Tokens | None:
    """The decoder's tokens, if this is a call of a whole encoder-decoder model."""
    if "src_key_padding_mask" in level.parameters and "tgt_key_padding_mask" in level.parameters:
        inputs = _batch_first(_first_tensor(arguments, ("tgt",)), level)
        return read_tokens(inputs, "tgt_key_padding_mask", arguments, wanted.first_tokens)
    if "decoder_input_ids" not in level.parameters:
        return None

    inputs = _first_tensor(arguments, _DECODER_TOKENS)
    if inputs is None or inputs.ndim < 2:
        # BART then makes the decoder's tokens from the encoder's, and gives them no mask.
        return _unless_padded(Tokens(source.shape), source)
    tokens = read_tokens(inputs, "decoder_attention_mask", arguments, wanted.first_tokens)
    labels = arguments.get("labels")
    if inputs is labels:
        tokens = tokens._replace(ids=None)  # the model will shift them
    has_target_ids = (
        isinstance(labels, Tensor) and labels.shape == tokens.shape and not labels.is_floating_point()
    )
    if has_target_ids and arguments.get("decoder_attention_mask") is None:
        return with_label_padding(tokens, arguments["labels"])
    if outer is not None and outer.decoder_tokens is not None:
        return _continued(tokens, outer.decoder_tokens, level, inputs, arguments, wanted)
    return tokens


def _encoder_tokens(
    level: Level, outer: Call | None, output: Tensor | None, arguments: Mapping[str, Any], wanted: Wanted
) -> Tokens | None:
    """The tokens that the encoder's `output` came from, if this is a call of a decoder."""
    if output is None:
        return None
    mask_name = "memory_key_padding_mask" if "memory" in arguments else "encoder_attention_mask"
    own_arguments = {mask_name: arguments.get(mask_name)}  # the cache and the positions are the decoder's
    tokens = read_tokens(_batch_first(output, level), mask_name, own_arguments, wanted.first_tokens)
    if outer is None:
        return tokens
    earlier = outer.tokens if outer.decoder_tokens is not None else outer.encoder_tokens
    return tokens if earlier is None else _continued(tokens, earlier, level, output, own_arguments, wanted)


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
        and name not in (*ENCODER_OUTPUTS, *_DECODER_TOKENS, "tgt")
        and (outer is None or name in outer.other_inputs or name in _MEDIA)
    )


def _unknown_masks(
    outer: Call | None, level: Level, arguments: Mapping[str, Any]
) -> tuple[tuple[str, Tensor], ...]:
    if outer is None:
        return unknown_masks_in(arguments, level)
    if outer.level.takes_padding_mask:  # then the masks further in are the model's own forms of that one
        return outer.unknown_masks
    return outer.unknown_masks + unknown_masks_in(arguments, level)


def unknown_masks_in(arguments: Mapping[str, Any], level: Level) -> tuple[tuple[str, Tensor], ...]:
    """Arguments whose names suggest that they mark padding, in a way that differs between models."""
    if level.length_first is not None and "mask" in level.parameters[:2]:
        return ()  # torch.nn.TransformerEncoder's is a causal mask
    return tuple(
        (name, value)
        for name, value in arguments.items()
        if any(word in name for word in _WORDS_FOR_PADDING)
        and isinstance(value, Tensor)
        and name not in (*PADDING_MASKS, *_CAUSAL_MASKS)
    )

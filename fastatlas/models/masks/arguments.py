"""What a module's arguments are, going by the names that transformers and torch.nn give them."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

TOKEN_NAMES = ("input_ids", "inputs_embeds")
DECODER_TOKEN_NAMES = ("decoder_input_ids", "decoder_inputs_embeds", "labels")
MEDIA_NAMES = ("pixel_values", "input_features", "input_values")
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


def first_tensor(arguments: Mapping[str, Any], names: tuple[str, ...]) -> Tensor | None:
    return next((arguments[name] for name in names if isinstance(arguments.get(name), Tensor)), None)


def main_input(level: Level, arguments: Mapping[str, Any]) -> Tensor | None:
    """The tokens if the call names them, and otherwise its first argument."""
    first_name = next((name for name in (*level.parameters[:1], *arguments) if name in arguments), "")
    return first_tensor(arguments, TOKEN_NAMES if "mask" in first_name else (*TOKEN_NAMES, first_name))


def batch_first(inputs: Tensor | None, level: Level, mask: Any = None) -> Tensor | None:
    """A length-first module's vectors [L, B, D] or ids [L, B], with the batch first as in its `mask`."""
    if inputs is None or not level.length_first or inputs.ndim < (3 if inputs.is_floating_point() else 2):
        return inputs
    transposed = inputs.transpose(0, 1)
    contradicts_mask = isinstance(mask, Tensor) and mask.shape != transposed.shape[:2]
    return inputs if contradicts_mask else transposed


def same_memory(first: Tensor | None, second: Tensor | None) -> bool:
    """Whether two tensors are one, or views of all of one."""
    if first is None or second is None or first is second:
        return first is not None and first is second
    if torch.compiler.is_compiling() or type(first) is not Tensor or type(second) is not Tensor:
        return False
    return first.numel() == second.numel() and first.data_ptr() == second.data_ptr() != 0


def mask_name_of(level: Level) -> str:
    """The argument that marks the padding of the module's main input."""
    names = ("src_key_padding_mask", "tgt_key_padding_mask")
    return next((name for name in names if name in level.parameters), "attention_mask")


def is_media(level: Level, arguments: Mapping[str, Any]) -> bool:
    """Whether this is a call of an image or audio encoder."""
    names = tuple(name for name in MEDIA_NAMES if name in level.parameters)
    return first_tensor(arguments, TOKEN_NAMES) is None and first_tensor(arguments, names) is not None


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

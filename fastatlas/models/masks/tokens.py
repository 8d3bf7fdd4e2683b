"""One batch of token sequences, as a model's arguments describe it: its padding and its first tokens.

B is the number of sequences, and L their length in this call.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastatlas._torch import assert_async

# The names under which transformers' models take their memory of earlier tokens.
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "past_buckets_states", "mems")
_IGNORED_LABEL = -100


# Not a NamedTuple, whose `_replace` breaks torch 2.11's compiler at a graph break. Nor are the other records.
@dataclass(frozen=True)
class Tokens:
    """The tokens that a model call was given. Each tensor has `shape`."""

    shape: tuple[int, ...]  # (B, L); a mask of another rank gives its own shape
    ids: Tensor | None = None
    real: Tensor | None = None  # False for padding. None if no argument marks any
    first: Tensor | None = None  # True where a sequence starts. None if unknown, or not asked for
    mask_name: str = "attention_mask"  # the argument that marks the padding
    doubt: str | None = None  # why the padding is unknown, as a sentence


class Wanted(NamedTuple):
    """What to work out besides the padding."""

    first_tokens: bool = False
    token_ids: bool = False


def after_first_token(
    input_ids: Tensor | None = None,
    attention_mask: object = None,
    *_: object,
    inputs_embeds: Tensor | None = None,
    **others: Any,
) -> Tensor:
    """Leave out the padding and each sequence's first token. Pass this function itself as a `mask`.

    A language model's first token often has far larger activations than the others. This finds it with left
    or right padding, and in the steps of `generate`. In a packed batch it finds each sequence by
    `position_ids`, or by an attention mask that numbers the sequences.

    Args:
        input_ids: the model's token ids, `[B, L]`, for B sequences of length L.
        attention_mask: the model's attention mask, which is 0 for padding.
        inputs_embeds: the tokens' vectors, `[B, L, D]`, if the model gets them in place of ids.
        **others: the model's other keywords, such as `position_ids`.

    Returns:
        Bool flags `[B, L]`, true for the tokens that count.

    Raises:
        ValueError: if the arguments do not show where the sequences begin.

    Example:
        >>> input_ids, attention_mask = torch.tensor([[0, 7, 8]]), torch.tensor([[0, 1, 1]])
        >>> fastatlas.after_first_token(input_ids, attention_mask)
        tensor([[False, False,  True]])
    """
    inputs = inputs_embeds if input_ids is None else input_ids
    if not isinstance(inputs, Tensor) or inputs.ndim < 2:
        raise TypeError(
            "after_first_token needs the model's input_ids or inputs_embeds, [batch, length, ...]"
        )
    tokens = read_tokens(inputs, "attention_mask", {**others, "attention_mask": attention_mask}, True)
    if tokens.first is None:
        raise ValueError(f"after_first_token cannot find the first tokens. {tokens.doubt}")
    return ~tokens.first if tokens.real is None else tokens.real & ~tokens.first


def is_all_true(flags: Tensor | None) -> bool:
    """Whether `flags` is known to leave nothing out. This waits for the device, so call it only if needed."""
    return flags is None or (not torch.compiler.is_compiling() and bool(flags.all()))


def cache_in(arguments: Mapping[str, Any]) -> Any:
    return next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)


def read_tokens(
    inputs: Tensor | None, mask_name: str, arguments: Mapping[str, Any], find_first: bool
) -> Tokens:
    """The tokens `inputs`, which are ids [B, L] or vectors [B, L, ...], with the padding in `mask_name`."""
    shape: tuple[int, ...] = ()
    if inputs is not None:  # the last dimension of floats is their width
        shape = tuple(inputs.shape[:-1] if inputs.is_floating_point() else inputs.shape)[:2]
    mask = arguments.get(mask_name)
    tokens = Tokens(shape, mask_name=mask_name)
    ends = arguments.get("cu_seq_lens_q")
    if not _is_per_token(mask, inputs) and isinstance(ends, Tensor) and len(shape) == 2 and shape[0] == 1:
        # The sequences are packed into one, and whatever follows the last of them is padding.
        tokens = replace(tokens, real=torch.arange(shape[1], device=ends.device)[None] < ends.max())
        mask = None
    elif _is_per_token(mask, inputs):
        mask = _without_free_slots(mask, shape, cache_in(arguments))
        tokens = _with_padding(tokens, mask, has_cache=cache_in(arguments) is not None)
    elif mask is not None:
        came = f"shape {list(mask.shape)}" if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        tokens = replace(tokens, doubt=f"{mask_name} must have one flag for each token, got {came}.")

    if inputs is not None and inputs.dtype in (torch.int64, torch.int32) and inputs.shape == tokens.shape:
        tokens = replace(tokens, ids=inputs)
    if find_first and inputs is not None and len(tokens.shape) == 2:
        tokens = with_first_tokens(tokens, mask, arguments, inputs.device)
    return tokens


def with_label_padding(tokens: Tokens, labels: Tensor) -> Tokens:
    """A decoder's tokens, whose padding is the run of ignored labels at the end of each sequence.

    An ignored label that comes earlier belongs to a real token, which is only left out of the loss.
    """
    real = (labels != _IGNORED_LABEL).flip(1).cumsum(1).flip(1) > 0
    return replace(tokens, real=real, mask_name="labels")


def _is_per_token(mask: Any, inputs: Tensor | None) -> bool:
    """Whether this is a flag for each token, and not a table of which tokens attend to which."""
    if not isinstance(mask, Tensor):
        return False
    return mask.ndim == 2 or (inputs is not None and mask.shape == inputs.shape[:-1])


def _without_free_slots(mask: Any, shape: tuple[int, ...], cache: Any) -> Any:
    """With a static cache, a mask may be as long as the whole cache."""
    if len(shape) < 2 or mask.ndim != 2 or not getattr(cache, "is_compileable", False):
        return mask
    n_earlier = _n_earlier_tokens(cache)
    return mask[:, : int(n_earlier) + shape[1]] if n_earlier is not None else mask


def _with_padding(tokens: Tokens, mask: Any, has_cache: bool) -> Tokens:
    if tokens.mask_name.endswith("key_padding_mask"):  # torch's own masks mark the padding
        return replace(tokens, shape=tuple(mask.shape), real=mask == 0)
    if not _is_plain(mask, tokens.mask_name):
        return replace(tokens, doubt=_not_plain(tokens.mask_name))
    if has_cache and mask.ndim == len(tokens.shape) == 2 and mask.shape[1] > tokens.shape[1]:
        mask = mask[:, mask.shape[1] - tokens.shape[1] :]  # the other columns are the cached tokens'
    return replace(tokens, shape=tuple(mask.shape), real=mask.bool())


def _not_plain(name: str) -> str:
    return f"{name} must be 1 for the tokens that count, got an additive or a fractional mask."


def _is_plain(mask: Tensor, name: str) -> bool:
    """Whether the mask is 0 for padding and 1 or more for the rest. On a GPU, integers are taken on trust."""
    if mask.dtype == torch.bool or not (mask.is_floating_point() or mask.is_cpu) or mask.numel() == 0:
        return True
    is_plain = ((mask == 0) | (mask >= 1)).all()
    if mask.is_floating_point():
        is_plain &= mask.any()  # all zeros could also be an additive mask that hides nothing
    if torch.compiler.is_compiling():
        assert_async(is_plain, _not_plain(name))
        return True
    return bool(is_plain)


def _n_earlier_tokens(cache: Any) -> int | Tensor | None:
    """How many tokens the cache holds, or None if it does not say."""
    if cache is None:
        return 0
    try:
        n_tokens: int | Tensor = cache.get_seq_length()
    except (AttributeError, ValueError):
        return None
    return n_tokens


def with_first_tokens(
    tokens: Tokens, mask: Any, arguments: Mapping[str, Any], device: torch.device
) -> Tokens:
    """Mark where each sequence starts, by the mask, the cache and `position_ids`."""
    n_sequences, length = tokens.shape
    prefix = "decoder_" if tokens.mask_name.startswith("decoder_") else ""
    positions = arguments.get(f"{prefix}position_ids")
    has_positions = (
        isinstance(positions, Tensor) and positions.ndim in (2, 3) and positions.shape[-1] == length
    )
    if tokens.doubt is not None and not has_positions:
        return tokens
    real = torch.ones(tokens.shape, dtype=torch.bool, device=device) if tokens.real is None else tokens.real
    n_earlier = _n_earlier_tokens(cache_in(arguments))

    if tokens.real is not None and isinstance(mask, Tensor) and mask.shape[1] > length:
        first = ((mask != 0).cumsum(1) == 1)[:, mask.shape[1] - length :]
    else:
        # A recurrent model's state has no length. Its steps take one token, and its prompts more.
        is_prompt = length > 1 and not has_positions if n_earlier is None else n_earlier == 0
        first = (real.cumsum(1) == 1) & is_prompt
    if tokens.real is not None and isinstance(mask, Tensor) and mask.dtype != torch.bool:
        # Some packing collators number the sequences in the mask: 1, 1, 2, 2, 2, 3.
        numbers = mask[:, mask.shape[1] - length :]
        first = first | _after_previous(numbers[:, 1:] != numbers[:, :-1], real)
    if has_positions and positions is not None:
        # Multimodal models give each token a position on several axes: [axes, B, L].
        positions = positions if positions.ndim == 3 else positions[None]
        first = first | (positions == 0).all(0)
        if n_earlier is not None:  # otherwise these are pieces of requests that are under way
            first = first | _after_previous((positions[..., 1:] <= positions[..., :-1]).all(0), real)
    return replace(tokens, first=(first & real).expand(n_sequences, length))


def _after_previous(differs: Tensor, real: Tensor) -> Tensor:
    """[B, L] flags from `differs` [B, L - 1], which compares each token with the real one just before it."""
    return torch.nn.functional.pad(differs & real[:, :-1], (1, 0))

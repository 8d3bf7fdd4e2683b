"""What an inner call's tokens take over from its caller's: their ids, and their padding if it has no mask."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fastatlas.models.masks.arguments import Level, same_memory
from fastatlas.models.masks.tokens import Tokens, Wanted, cache_in, is_all_true, with_first_tokens


def continued(
    tokens: Tokens,
    earlier: Tokens,
    level: Level,
    inputs: Tensor | None,
    arguments: Mapping[str, Any],
    wanted: Wanted,
) -> Tokens:
    """`tokens`, completed from `earlier`, the caller's description of what may be the same tokens."""
    if tokens.ids is None and wanted.token_ids and earlier.ids is not None:
        tokens = replace(tokens, ids=_ids_behind(tokens, earlier.ids, level, inputs))
    if tokens.real is not None:
        return tokens
    # A second tower, say, that could have been given the mask and was not.
    has_other_ids = (
        level.takes_padding_mask
        and tokens.doubt is None
        and inputs is tokens.ids
        and earlier.ids is not None
        and not same_memory(tokens.ids, earlier.ids)
    )
    if tokens.shape != earlier.shape or has_other_ids:
        return tokens if tokens.doubt else unless_padded(tokens, earlier)

    # The call has no mask, or one that the outer model has turned into a form of its own.
    tokens = replace(earlier, ids=earlier.ids if tokens.ids is None else tokens.ids)
    has_own_cache = earlier.real is None and cache_in(arguments) is not None
    if wanted.first_tokens and has_own_cache and inputs is not None and len(tokens.shape) == 2:
        tokens = with_first_tokens(tokens, None, arguments, inputs.device)
    return tokens


def unless_padded(tokens: Tokens, earlier: Tokens) -> Tokens:
    """`tokens`, which have no mask of their own, marked as doubtful if `earlier` may have padding.

    They may have been made from `earlier`, padding included.
    """
    if earlier.doubt is None and is_all_true(earlier.real):
        return tokens
    doubt = f"{earlier.mask_name} marks padding, but an inner model was given other tokens and no mask."
    return replace(tokens, doubt=doubt, first=None)


def ids_in_either_order(ids: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """`ids` or their transpose, whichever has `shape`. None if neither has it, or both.

    The caller of a length-first module may hold its ids as [B, L] or as [L, B].
    """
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

"""Laying a model's masks on a module's activations: which rows count."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

MaskFunction = Callable[..., Tensor]
CACHES = ("past_key_values", "cache")  # as transformers has named the argument
_ADVICE = "Pass `mask` to say which rows count."


def after_first_token(
    input_ids: Tensor | None = None,
    attention_mask: object = None,
    *_: object,
    inputs_embeds: Tensor | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> Tensor:
    """A `mask` that drops each sequence's first real token, whose activations are often huge.

    It takes a language model's arguments, with any padding and under `generate` too, and returns [B, L].
    """
    tokens = inputs_embeds if input_ids is None else input_ids
    if not isinstance(tokens, Tensor) or tokens.ndim < 2:
        raise TypeError(
            "after_first_token needs the model's input_ids or inputs_embeds, [batch, length, ...]"
        )
    n_sequences, length = tokens.shape[:2]
    later = position_ids > 0 if position_ids is not None and position_ids.ndim == 2 else None
    if isinstance(attention_mask, Tensor) and attention_mask.ndim == 2:
        real = _ones_count("attention_mask", attention_mask)
        flags = (real & (real.cumsum(1) > 1))[:, -length:]
        return flags if later is None else flags & later  # which also knows sequences packed into one
    if attention_mask is not None and later is None:
        raise ValueError("after_first_token needs a 2-D attention_mask, or position_ids")
    past = next((others[name].get_seq_length() for name in CACHES if others.get(name) is not None), 0)
    flags = (torch.arange(length, device=tokens.device) + past > 0).expand(n_sequences, length)
    return flags if later is None else flags & later


def _ones_count(name: str, mask: Tensor) -> Tensor:
    """As bool. Integers on a GPU go unchecked, which would stall it."""
    if mask.is_floating_point() or (mask.is_cpu and mask.dtype != torch.bool):
        # Floats that are all 0 are an additive mask that hides nothing, or a plain one that hides all.
        plain = ((mask == 0) | (mask >= 1)).all() & (
            mask.any() | (not mask.is_floating_point()) | (mask.numel() == 0)
        )
        problem = (
            f"{name} must be 1 for the tokens that count, got an additive or a fractional mask. {_ADVICE}"
        )
        if torch.compiler.is_compiling():
            torch._assert_async(plain, problem)
        elif not plain:
            raise ValueError(problem)
    return mask.bool()


def _per_row(flags: Tensor, rows: tuple[int, ...]) -> Tensor | None:
    if flags.shape == rows:
        return flags
    # Some models fold the batch and the sequence into one dimension.
    return flags.flatten() if rows == (flags.numel(),) else None


class GivenMask(NamedTuple):
    """An argument of the model that says which tokens are padding."""

    name: str
    value: Any
    cached: bool = False  # it also covers earlier tokens, which a cache holds
    n_tokens: int | None = None  # in this call, if known
    sequence_first: bool = False  # the activations are [L, B, D], though the mask is [B, L]

    def for_rows(self, rows: tuple[int, ...]) -> Tensor | None:
        """One flag for each row, or None if the rows are whole sequences. Raises if it would take a guess."""
        name, mask = self.name, self.value
        if not isinstance(mask, Tensor):
            raise ValueError(f"{name} must be a tensor, got {type(mask).__name__}. {_ADVICE}")
        if self.cached and mask.ndim == 2:
            length = torch.Size(rows).numel() // max(mask.shape[0], 1)
            if self.n_tokens in (None, length) or length == 1:  # a head may take the last token alone
                mask = mask[:, max(mask.shape[1] - length, 0) :]
        flags = _per_row(mask.mT if self.sequence_first and mask.ndim == 2 else mask, rows)
        if flags is None:
            if rows == mask.shape[:1]:
                return None
            raise ValueError(
                f"{name} must have one flag for each row of the activations, shape {list(rows)}, "
                f"got {list(self.value.shape)}. {_ADVICE}"
            )
        if name.endswith("key_padding_mask"):
            return flags == 0
        return _ones_count(name, flags)


class CallMasks(NamedTuple):
    """The masks of one call of the model."""

    given: tuple[GivenMask, ...] = ()  # from the outermost module inwards
    tokens: Tensor | None = None  # from the caller's function
    unclear: tuple[tuple[str, Tensor], ...] = ()  # arguments that may be masks, of either sense
    token_ids: Tensor | None = None  # of the innermost model that was given some

    def for_rows(self, activations: Tensor) -> Tensor | None:
        """One flag for each row of `activations` [..., D], or None when all count."""
        rows, device = activations.shape[:-1], activations.device
        tokens = None
        if self.tokens is not None:
            tokens = _per_row(self.tokens, rows)
            if tokens is None:
                raise ValueError(
                    f"mask must return one flag for each row of the activations, shape {list(rows)}, "
                    f"got {list(self.tokens.shape)}"
                )
            tokens = tokens.bool().to(device)
        problems = []
        for given in self.given[::-1]:  # the innermost is that of this very call
            try:
                flags = given.for_rows(rows)
            except ValueError as problem:
                problems.append(problem)
                continue
            if flags is None:
                return tokens
            return flags.to(device) if tokens is None else flags.to(device) & tokens
        if problems and tokens is None:
            raise problems[-1]
        for name, value in self.unclear if tokens is None else ():
            if value.shape == rows:
                raise ValueError(
                    f"The model's {name} may be true for padding or for the other tokens. {_ADVICE}"
                )
        return tokens

"""Which rows of a module's activations count, given the inputs of the whole model."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

MaskFunction = Callable[..., Tensor]
_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class CallMasks(NamedTuple):
    """The masks of one call of the model."""

    attention: Tensor | None = None
    tokens: Tensor | None = None
    cached: bool = False  # the attention mask also covers earlier tokens, which a cache holds

    def for_rows(self, activations: Tensor) -> Tensor | None:
        """One flag for each row of `activations` [..., D], or None when all count."""
        rows, device = activations.shape[:-1], activations.device
        attention, tokens = self.attention, None
        if self.tokens is not None:
            tokens = _per_row(self.tokens, rows)
            if tokens is None:
                raise ValueError(
                    f"mask must return one flag for each row of the activations, shape {list(rows)}, "
                    f"got {list(self.tokens.shape)}"
                )
            tokens = tokens.to(device)
        if attention is None:
            return tokens
        if self.cached and attention.ndim == 2:
            attention = attention[:, attention.shape[1] - rows.numel() // attention.shape[0] :]
        attended = _per_row(attention, rows)
        if attended is not None:
            if attention.is_floating_point() and not torch.compiler.is_compiling() and (attention < 0).any():
                raise ValueError("attention_mask must be 1 for the tokens that count, got an additive mask")
            return attended.to(device) if tokens is None else attended.to(device) & tokens
        pooled = rows == attention.shape[:1]
        if tokens is None and not pooled:
            raise ValueError(
                f"attention_mask must have one flag for each row of the activations, shape {list(rows)}, "
                f"got {list(attention.shape)}. Pass `mask` to say which rows count."
            )
        return tokens


def _per_row(flags: Tensor, rows: tuple[int, ...]) -> Tensor | None:
    if flags.shape == rows:
        return flags.bool()
    # Some models fold the batch and the sequence into one dimension.
    return flags.bool().flatten() if rows == (flags.numel(),) else None


class MaskReader:
    """Reads `CallMasks` from a model's arguments, by Hugging Face's names and the caller's function."""

    def __init__(self, model: nn.Module, module_name: str, mask: MaskFunction | None) -> None:
        if mask is not None and not callable(mask):
            raise TypeError(f"mask must be a function of the model's inputs, got {type(mask).__name__}")
        self.mask = mask
        while isinstance(model, _WRAPPERS) or hasattr(model, "_orig_mod"):  # they take *args
            model = model.get_submodule("module" if isinstance(model, _WRAPPERS) else "_orig_mod")
        self.parameters = list(inspect.signature(model.forward).parameters)
        # In an encoder-decoder model, attention_mask is about the encoder's tokens.
        encoder_decoder = "decoder_attention_mask" in self.parameters
        in_decoder = encoder_decoder and "encoder" not in module_name.split(".")
        self.attention = "decoder_attention_mask" if in_decoder else "attention_mask"

    def read(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CallMasks:
        inputs = {**dict(zip(self.parameters, args, strict=False)), **kwargs}
        tokens = None if self.mask is None else self.mask(*args, **kwargs)
        if self.mask is not None and not isinstance(tokens, Tensor):
            raise TypeError(f"mask must return a torch.Tensor, got {type(tokens).__name__}")
        attention = inputs.get(self.attention)
        cached = any(inputs.get(name) is not None for name in ("past_key_values", "cache"))
        return CallMasks(attention if isinstance(attention, Tensor) else None, tokens, cached)

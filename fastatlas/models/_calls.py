"""Carrying each call's masks down to a submodule.

A call need not begin at the model: `generate` runs an encoder alone, and PEFT and `torch.compile` run what
they wrap. So every module on the way down is watched, and each thread keeps the calls that it is inside.
"""

import collections
import contextlib
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastatlas._modes import recomputing
from fastatlas.models import _modules
from fastatlas.models._masks import CACHES, CallMasks, GivenMask, MaskFunction, after_first_token

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_TOKENS = ("input_ids", "inputs_embeds")
# Read where they apply, or not about padding. Any other mask may be true for padding or for the rest.
_KNOWN = ("attention_mask", "_key_padding_mask", "src_mask", "tgt_mask", "memory_mask")
# How many forward passes may await their backward pass under activation checkpointing.
_PENDING_CALLS = 256


class _Level(NamedTuple):
    """A module on the way down."""

    module: nn.Module
    parameters: tuple[str, ...]
    masks: tuple[str, ...]  # the arguments that may mask the submodule's rows
    is_root: bool  # the caller's model, or what that only wraps
    sequence_first: bool

    @property
    def is_model(self) -> bool:
        """Further in, masks have been turned into forms of the model's own."""
        return any(name in self.parameters for name in _TOKENS)


class _Call(NamedTuple):
    masks: CallMasks = CallMasks()
    first_node: int | None = None  # of the autograd graph
    has_root: bool = False
    takes_masks: bool = False
    # In a decoder: the encoder's output, and its mask.
    memory: tuple[Any, Any] = (None, None)


def _levels(model: nn.Module, module_name: str) -> list[_Level]:
    path = module_name.split(".") if module_name else []
    modules = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
    levels: list[_Level] = []
    decoding = False
    for depth, module in reversed(list(enumerate(modules))):
        wraps = isinstance(module, _WRAPPERS) or "_orig_mod" in module._modules
        if (wraps or isinstance(module, nn.ModuleList | nn.ModuleDict)) and depth < len(path):
            continue
        parameters = tuple(inspect.signature(module.forward).parameters)
        # From an encoder-decoder model outwards, attention_mask is about the encoder's tokens.
        in_encoder = "encoder" in path[depth:]
        decoding = decoding or ("decoder_attention_mask" in parameters and not in_encoder)
        side = "tgt" if "tgt_key_padding_mask" in parameters and not in_encoder else "src"
        masks = "decoder_attention_mask" if decoding else "attention_mask", f"{side}_key_padding_mask"
        attention = (
            next((m for m in module.modules() if isinstance(m, nn.MultiheadAttention)), None)
            if masks[1] in parameters
            else None
        )
        levels.insert(
            0, _Level(module, parameters, masks, False, attention is not None and not attention.batch_first)
        )
    return [levels[0]._replace(is_root=True), *levels[1:]]


def _begun(level: _Level, inputs: dict[str, Any]) -> _Call:
    recorded = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    unclear = tuple(
        (name, value)
        for name, value in inputs.items()
        if name.endswith("mask") and isinstance(value, Tensor) and not name.endswith(_KNOWN)
    )
    return _Call(
        CallMasks(unclear=unclear), torch._C._autograd._get_sequence_nr() if recorded else None, level.is_root
    )


def _token_ids(level: _Level, inputs: dict[str, Any], outer: Tensor | None, is_first: bool) -> Tensor | None:
    if level.masks[0] == "decoder_attention_mask":
        found, outer = inputs.get("decoder_input_ids"), None
    elif is_first and not level.is_model:
        found = inputs.get("input_ids", next(iter(inputs.values()), None))
    else:
        found = inputs.get("input_ids")
    return found if isinstance(found, Tensor) and found.dtype in (torch.int64, torch.int32) else outer


def _without_free_slots(mask: Any, cache: Any, n_tokens: int | None) -> Any:
    """Some models pad a 2-D mask to the full length of a static cache."""
    if n_tokens is None or not getattr(cache, "is_compileable", False) or getattr(mask, "ndim", None) != 2:
        return mask
    return mask[:, : int(cache.get_seq_length()) + n_tokens]


class Calls:
    """Knows, inside `splicing` or `watching`, which of the rows that reach `module_name` count."""

    def __init__(self, model: nn.Module, module_name: str, mask: MaskFunction | None) -> None:
        if mask is not None and not callable(mask):
            raise TypeError(f"mask must be a function of the model's inputs, got {type(mask).__name__}")
        self.mask, self.levels = mask, _levels(model, module_name)
        self.takes_masks = any(name in level.parameters for level in self.levels for name in level.masks)
        self.local = threading.local()
        self.local.call = None
        self.earlier: collections.deque[tuple[int, CallMasks]] = collections.deque(maxlen=_PENDING_CALLS)

    @contextlib.contextmanager
    def splicing(
        self, finish: Callable[[Any, CallMasks], Any], hook: _modules.Hook | None = None
    ) -> Iterator[None]:
        """`finish(output, masks)` gives what the submodule returns, before any of its hooks run."""
        with contextlib.ExitStack() as stack:
            for level in self.levels[:-1]:
                stack.enter_context(_modules.intercepted(level.module, self._around(level, None)))
            last = self.levels[-1]
            stack.enter_context(_modules.intercepted(last.module, self._around(last, finish), hook))
            yield

    def watching(self, look: Callable[[Any, CallMasks], object]) -> contextlib.AbstractContextManager[None]:
        """`look(output, masks)` sees what the submodule's earlier hooks made of its output."""

        def note(output: Any, masks: CallMasks) -> Any:
            self.local.masks = masks
            return output

        def hook(module: nn.Module, inputs: Any, output: Any) -> None:
            look(output, self.local.masks)

        return self.splicing(note, hook)

    def _around(self, level: _Level, finish: Callable[[Any, CallMasks], Any] | None) -> _modules.Around:
        def around(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            outer = getattr(self.local, "call", None)
            call = self.local.call = self._entered(level, outer, args, kwargs)
            try:
                output = forward(*args, **kwargs)
            finally:
                self.local.call = outer
            return output if finish is None else finish(output, self._masks(call, args, output))

        return around

    def _entered(
        self, level: _Level, outer: _Call | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Call:
        inputs = {**dict(zip(level.parameters, args, strict=False)), **kwargs}
        call = _begun(level, inputs) if outer is None else outer
        given, tokens, unclear, token_ids = call.masks
        new = next((inputs[name] for name in _TOKENS if isinstance(inputs.get(name), Tensor)), None)
        if outer is None or level.is_model or level.masks[1] in level.parameters:
            is_own = new is not None and new.ndim > 1 and level.masks[0] == "attention_mask"
            n_tokens = new.shape[1] if new is not None and is_own else None
            cache = next((inputs[name] for name in CACHES if inputs.get(name) is not None), None)
            for name in level.masks:
                if inputs.get(name) is not None:
                    inputs[name] = _without_free_slots(inputs[name], cache, n_tokens)
                    given += (
                        GivenMask(name, inputs[name], cache is not None, n_tokens, level.sequence_first),
                    )
        if self.mask is after_first_token:
            # The innermost model knows its own side of an encoder-decoder, and any virtual tokens.
            if level.is_model and new is not None:
                tokens = after_first_token(**inputs)
            elif outer is None and level.is_root and args and isinstance(args[0], Tensor):
                tokens = after_first_token(args[0], inputs.get("attention_mask"))
        elif self.mask is not None and outer is None and (level.is_root or not (args or recomputing())):
            tokens = self.mask(*args, **kwargs)  # keywords mean the same wherever a call begins
            if not isinstance(tokens, Tensor):
                raise TypeError(f"mask must return a torch.Tensor, got {type(tokens).__name__}")
        memory = call.memory
        if memory[0] is None and inputs.get("encoder_hidden_states") is not None:
            memory = inputs["encoder_hidden_states"], inputs.get("encoder_attention_mask")
        takes_masks = call.takes_masks or any(name in level.parameters for name in level.masks)
        masks = CallMasks(given, tokens, unclear, _token_ids(level, inputs, token_ids, outer is None))
        return _Call(masks, call.first_node, call.has_root, takes_masks, memory)

    def _masks(self, call: _Call, args: tuple[Any, ...], output: Any) -> CallMasks:
        if recomputing() and not call.has_root:
            # Autograd numbers its nodes in order, which tells the call that is being repeated.
            node = torch._C._current_autograd_node()._sequence_nr()
            for first_node, masks in self.earlier:
                if first_node <= node:
                    return masks
        masks = call.masks
        if self.mask is not None and masks.tokens is None:
            raise RuntimeError("mask needs the model's inputs: call the model that was given to attach")
        if self.takes_masks and not call.takes_masks and not torch.compiler.is_compiling():
            warnings.warn(
                "The attached module was called from outside its model, so padding is counted.", stacklevel=6
            )
        if args and args[0] is call.memory[0]:  # cross-attention's keys and values
            padding = call.memory[1]
            masks = masks._replace(
                given=() if padding is None else (GivenMask("encoder_attention_mask", padding),),
                token_ids=None,
            )
            if self.mask is after_first_token:
                masks = masks._replace(tokens=after_first_token(*call.memory))
        elif (
            self.mask is after_first_token
            and masks.tokens is not None
            and getattr(output, "shape", ())[1:-1] == (1,)
        ):
            masks = masks._replace(tokens=masks.tokens[:, -1:])  # a head may take the last token alone
        if call.first_node is not None:
            self.earlier.appendleft((call.first_node, masks))
        return masks

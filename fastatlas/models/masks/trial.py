"""A trial run, to learn what a module's output alone does not show.

With tokens of another length, it shows which axis of the output follows the tokens.

It runs a copy of the model that shares the weights. The copy is in eval mode and lacks the user's hooks,
and the run has no cache, no gradients and its own random state. So the model itself notices nothing.
"""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastatlas._torch import is_sharded
from fastatlas.models._modules import split_output
from fastatlas.models.hooks.block import outside_all_blocks
from fastatlas.models.masks.arguments import ENCODER_OUTPUTS
from fastatlas.models.masks.calls import Call
from fastatlas.models.masks.tokens import CACHE_NAMES

Shape = tuple[int, ...]


def can_run_trial(call: Call) -> bool:
    """On one rank of a sharded model, a trial would wait for the other ranks for ever."""
    if not (dist.is_available() and dist.is_initialized()):
        return True
    model = call.outermost.level.module
    has_fsdp = any(hasattr(inner, "reshard") or hasattr(inner, "_flat_param") for inner in model.modules())
    # DeepSpeed's ZeRO leaves empty tensors in the weights' places.
    return not has_fsdp and not any(is_sharded(weight) or not weight.numel() for weight in model.parameters())


def trial_shapes(
    module: nn.Module, channel_dim: int, call: Call, is_decoder: bool, change: int
) -> list[Shape]:
    """Run `call` again, with `change` more tokens on one side: the decoder's, or the other.

    Returns:
        The shape of each of the module's outputs, less `channel_dim`. Empty if the model failed before that.
    """
    shapes: list[Shape] = []

    def note_shape(output: object) -> bool:
        activations, _ = split_output(output, type(module).__name__, channel_dim)
        shapes.append(tuple(activations.shape[:-1]))
        return False

    # Where the sides have already parted, the outer calls change both.
    sides = (False, True) if call.decoder_tokens is None else (is_decoder,)
    attempt: Call | None = call
    while attempt is not None and not shapes:
        run_trial(module, attempt, note_shape, sides=sides, change=change)
        # An inner call may take tensors that were built for the old length. Its caller builds them anew.
        attempt = attempt.outer
    return shapes


def resized_arguments(call: Call, sides: tuple[bool, ...], change: int) -> tuple[list[Any], dict[str, Any]]:
    """The call's arguments and keywords, with `change` more tokens and no cache.

    `sides` holds True to resize the decoder's tokens, and False to resize the others.
    """
    names = [*call.level.parameters, *[""] * len(call.args)]
    args = [_resized(name, value, call, sides, change) for name, value in zip(names, call.args, strict=False)]
    return args, {name: _resized(name, value, call, sides, change) for name, value in call.kwargs.items()}


class _Finished(Exception):
    """Ends a trial that has shown enough."""


def run_trial(
    module: nn.Module,
    call: Call,
    look_at: Callable[[object], bool],
    *,
    sides: tuple[bool, ...] = (False, True),
    change: int = 0,
    mode: contextlib.AbstractContextManager[object] | None = None,
) -> None:
    """Repeat `call` on a copy of its model. If the model fails, the trial just ends.

    Args:
        module: a module inside the call.
        call: the call to repeat.
        look_at: is given each output of the module's copy. It returns True to end the trial.
        sides, change: as for `resized_arguments`.
        mode: a context to run the model in.
    """

    def hook(_: nn.Module, inputs: Any, output: Any) -> None:
        if look_at(output):
            raise _Finished

    copies: dict[nn.Module, nn.Module] = {}
    gpus = {weight.device.index for weight in call.level.module.parameters() if weight.is_cuda}
    # The model is the user's, and may refuse another length with any exception.
    with outside_all_blocks(), torch.random.fork_rng(gpus), torch.no_grad(), contextlib.suppress(Exception):
        model = _plain_copy(call.level.module, copies)
        copies[module].register_forward_hook(hook)
        args, kwargs = resized_arguments(call, sides, change)
        with mode or contextlib.nullcontext():
            model(*args, **kwargs)


def _plain_copy(module: nn.Module, copies: dict[nn.Module, nn.Module]) -> nn.Module:
    """A copy with the same tensors, and with its class's own `forward`. `copies` gets each submodule's."""
    if "_orig_mod" in module._modules:  # from torch.compile
        module = module.get_submodule("_orig_mod")
    if module not in copies:
        twin = copies[module] = object.__new__(type(module))
        attributes = vars(twin)
        for name, value in vars(module).items():
            if name not in ("forward", "_compiled_call_impl"):
                attributes[name] = copy.copy(value) if isinstance(value, dict | list) else value
        for hooks in (twin._forward_pre_hooks, twin._forward_hooks):
            for key, hook in list(hooks.items()):
                # transformers needs its own, with which it gathers a vision model's hidden states.
                if not getattr(hook, "__module__", "").startswith("transformers."):
                    del hooks[key]
        attributes["training"] = False
        for name, child in module._modules.items():
            twin._modules[name] = None if child is None else _plain_copy(child, copies)
    return copies[module]


def _resized(name: str, value: Any, call: Call, sides: tuple[bool, ...], change: int) -> Any:
    if name in CACHE_NAMES or name.endswith(("position_ids", "cache_position")):
        return None
    if isinstance(value, Mapping) and call.args and value is call.args[0]:  # a whole batch as one argument
        return {key: _resized(str(key), item, call, sides, change) for key, item in value.items()}
    decoder = call.decoder_tokens if name.startswith(("decoder_", "labels", "tgt")) else None
    is_own_mask = name in ("attention_mask", "decoder_attention_mask")
    is_anothers_mask = name.endswith("attention_mask") and not is_own_mask
    if (
        is_anothers_mask
        or name in (*call.other_inputs, *ENCODER_OUTPUTS)
        or (decoder is not None) not in sides
    ):
        return value
    shape = (call.tokens if decoder is None else decoder).shape
    if not isinstance(value, Tensor) or len(shape) != 2:
        return None if is_own_mask else value
    if is_own_mask and value.shape != shape:
        return None
    positions = torch.arange(shape[1] + change, device=value.device) % shape[1]
    if call.level.length_first and "mask" not in name and value.shape[:2] == shape[::-1]:
        return value[positions]
    if value.shape[:2] == shape:
        return value[:, positions]
    is_signal = value is call.inputs and value.ndim == 3 and value.shape[::2] == shape  # [B, C, L]
    return value[..., positions] if is_signal else value

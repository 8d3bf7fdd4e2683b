"""A trial run with tokens of another length, to see which axis of a module's output follows them."""

from typing import Any

import torch
from torch import Tensor, nn

from fastatlas._torch import evaluating
from fastatlas.models._block import Block, outside_all_blocks
from fastatlas.models._calls import ENCODER_OUTPUTS, Call
from fastatlas.models._interception import Method
from fastatlas.models._modules import split_output
from fastatlas.models._tokens import CACHE_NAMES


class _Reached(Exception):
    """Ends a trial run at the module."""


def trial_run(module: nn.Module, call: Call, is_decoder: bool) -> tuple[int, tuple[int, ...]]:
    """Run `call` again as far as `module`, with one token fewer or one more on one side.

    It leaves no trace: it runs in eval mode, with no cache, no gradients and its own random state.

    Returns:
        The change in length, and the leading dimensions of the module's output.
    """
    # Where the sides have already parted, the outer calls change both.
    sides = (False, True) if call.decoder_tokens is None else (is_decoder,)
    failures = []
    attempt: Call | None = call
    while attempt is not None:
        # One token fewer may cut an image's tokens short, and one more may pass the last position.
        for change in (-1, 1):
            try:
                return change, _run_as_far_as(module, attempt, sides, change)
            except Exception as error:  # the model is the user's, and may fail in any way
                failures.append(error)
        # An inner call may take tensors that were built for the old length. Its caller builds them anew.
        attempt = attempt.outer
    raise failures[0]


def _run_as_far_as(module: nn.Module, call: Call, sides: tuple[bool, ...], change: int) -> tuple[int, ...]:
    def stop(method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        activations, _ = split_output(method(*args, **kwargs), type(module).__name__)
        raise _Reached(*activations.shape[:-1])

    names = [*call.level.parameters, *[""] * len(call.args)]
    args = [_resized(name, value, call, sides, change) for name, value in zip(names, call.args, strict=False)]
    kwargs = {name: _resized(name, value, call, sides, change) for name, value in call.kwargs.items()}
    model = call.level.module
    gpus = {weight.device.index for weight in model.parameters() if weight.is_cuda}
    with (
        outside_all_blocks(),
        Block({module: {"forward": stop}}).open(),
        evaluating(model),
        torch.random.fork_rng(gpus),
        torch.no_grad(),
    ):
        try:
            model.forward(*args, **kwargs)
        except _Reached as reached:
            return reached.args
    raise RuntimeError("the module did not run")


def _resized(name: str, value: Any, call: Call, sides: tuple[bool, ...], change: int) -> Any:
    """One argument of the trial run. `sides` holds True to resize the decoder's, and False for the others."""
    if name in CACHE_NAMES or name.endswith(("position_ids", "cache_position")):
        return None
    decoder = call.decoder_tokens if name.startswith(("decoder_", "labels", "tgt")) else None
    is_not_tokens = name in (*call.other_inputs, *ENCODER_OUTPUTS, "encoder_attention_mask")
    if is_not_tokens or (decoder is not None) not in sides:
        return value
    shape = (call.tokens if decoder is None else decoder).shape
    is_per_token = isinstance(value, Tensor) and len(shape) == 2 and value.shape[:2] == shape
    if name.endswith("attention_mask") and not (is_per_token and value.ndim == 2):
        return None
    if not is_per_token:
        return value
    if shape[1] + change == 0:
        raise ValueError("a sequence needs a token")
    return value[:, torch.arange(shape[1] + change, device=value.device) % shape[1]]

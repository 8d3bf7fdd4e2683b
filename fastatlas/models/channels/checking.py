"""Refusing a convolutional map that would be read along its last dimension, which is a picture's width."""

import numbers
import weakref

import torch
from torch import Tensor, nn

from fastatlas._torch import constant_when_compiled
from fastatlas.layer import AtlasAutoencoder
from fastatlas.models._modules import split_output
from fastatlas.models.channels.tracing import ChannelTracer
from fastatlas.models.masks.calls import Call
from fastatlas.models.masks.trial import can_run_trial, run_trial

_CONVOLUTION = nn.modules.conv._ConvNd
_NORMS_OF_MAPS = (nn.modules.batchnorm._NormBase, nn.GroupNorm)

# What we have found out about each module's output: the dimension of its channels if it is a map, else None.
# It is kept for each number of dimensions, since a model may use one ReLU for both maps and rows.
_FOUND: weakref.WeakKeyDictionary[nn.Module, dict[int, int | None]] = weakref.WeakKeyDictionary()

# The modules that are being followed, by their ids. In torch 2.11, compiled code cannot pass a module itself
# to a function that is `constant_when_compiled`.
_BY_ID: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def expect_calls_of(module: nn.Module) -> None:
    """Call this for each module on the way to one that `refuse_map` will be asked about."""
    _BY_ID[id(module)] = module


def check_channel_dim(channel_dim: object) -> int | None:
    """The argument as a plain int, or None."""
    if channel_dim is None:
        return None
    if isinstance(channel_dim, bool) or not isinstance(channel_dim, numbers.Integral):
        raise TypeError(f"channel_dim must be an int or None, got {type(channel_dim).__name__}")
    return int(channel_dim)


def refuse_map(module: nn.Module, label: str, call: Call, output: Tensor) -> None:
    """Raise ValueError if the module's `output` has its channels in another dimension than the last."""
    if output.ndim < 3:
        return
    is_known, channel_dim = _found_earlier(id(module), output.ndim)
    if not is_known and torch.compiler.is_compiling():  # which cannot trace a trial
        channel_dim = _by_order_of_modules(module, call, output)
    elif not is_known:
        channel_dim = _by_trial(module, call, output)
        _FOUND.setdefault(module, {})[output.ndim] = channel_dim
    if channel_dim is not None:
        raise ValueError(
            f"{label} returns a convolutional map of shape {list(output.shape)}, whose last dimension "
            f"is not its channels. {pass_channel_dim(channel_dim)}"
        )


def pass_channel_dim(channel_dim: int) -> str:
    """The advice that ends a refusal."""
    return (
        f"Pass channel_dim={channel_dim} for one row at each position, or channel_dim=-1 if the last "
        "dimension is the one that you mean."
    )


@constant_when_compiled  # otherwise an eager call, which adds a finding, would cause a recompilation
def _found_earlier(module_id: int, ndim: int) -> tuple[bool, int | None]:
    """Whether we have looked at such an output of this module, and if so what we found."""
    found = _FOUND.get(_BY_ID[module_id], {})
    return ndim in found, found.get(ndim)


def _by_trial(module: nn.Module, call: Call, output: Tensor) -> int | None:
    """Run a copy of the model as far as the module, and follow its channels."""
    model = call.outermost.level.module
    has_map_modules = any(isinstance(inner, (_CONVOLUTION, *_NORMS_OF_MAPS)) for inner in model.modules())
    if not has_map_modules and output.ndim == 3:  # a sequence model, which is spared the trial
        return None
    tracer = ChannelTracer()
    found: list[int | None] = []

    def look_at(trial_output: object) -> bool:
        tensor, _ = split_output(trial_output, type(module).__name__)
        if tensor.ndim == output.ndim:
            found.append(tracer.map_channel_dim(tensor))
        return bool(found)

    if can_run_trial(call):
        run_trial(module, call.outermost, look_at, mode=tracer)
    return found[0] if found else _by_order_of_modules(module, call, output)


def _by_order_of_modules(module: nn.Module, call: Call, output: Tensor) -> int | None:
    """Guess the channels' dimension without a trial run.

    It is 1 if the last module with weights makes convolutional maps of this shape, and otherwise None.
    """
    n_channels, ndim = _last_map_before(id(call.outermost.level.module), id(module))
    is_map = n_channels is not None and ndim in (None, output.ndim) and output.shape[1] == n_channels
    return 1 if is_map else None


@constant_when_compiled
def _last_map_before(model_id: int, module_id: int) -> tuple[int | None, int | None]:
    """The channels and the number of dimensions that the last weights up to a module give, where known."""
    modules, inside = list(_BY_ID[model_id].modules()), set(_BY_ID[module_id].modules())
    end = max((index for index, inner in enumerate(modules) if inner in inside), default=-1)
    layers = [inner for inner in modules if isinstance(inner, AtlasAutoencoder)]
    in_a_layer = {inner for layer in layers for inner in layer.modules()}  # a layer keeps its input's shape
    for inner in reversed(modules[: end + 1]):
        if inner in in_a_layer:
            continue
        if isinstance(inner, _CONVOLUTION):
            return inner.out_channels, len(inner.kernel_size) + 2
        if isinstance(inner, _NORMS_OF_MAPS):
            return (inner.num_channels if isinstance(inner, nn.GroupNorm) else inner.num_features), None
        if "weight" in inner._parameters:
            break
    return None, None

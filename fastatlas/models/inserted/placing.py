"""Finding the module that is to hold an atlas, checking that it can, and adding the atlas as its child."""

from collections.abc import Collection

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fastatlas.layer import AtlasAutoencoder
from fastatlas.layer.holders import live_instances
from fastatlas.models import _modules
from fastatlas.models.channels.checking import pass_channel_dim
from fastatlas.models.inserted import names
from fastatlas.models.inserted.atlas import CHILD_NAME, InsertedAtlas, Settings, atlas_of

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def free_target(model: nn.Module, module_name: str, layer: AtlasAutoencoder, settings: Settings) -> nn.Module:
    """The module that is to hold the atlas as a child. Raises if it cannot."""
    target = _find_target(model, module_name)
    if CHILD_NAME in target._modules:
        raise ValueError(
            f"module {module_name!r} already has an inserted atlas. Call remove_inserted(model) first."
        )
    if isinstance(target, nn.modules.linear.NonDynamicallyQuantizableLinear):
        raise ValueError(
            f"module_name must name a module that runs, got {module_name!r}, whose weights "
            "MultiheadAttention uses without calling it. Name the attention itself."
        )
    for outer in _modules.ancestors(model, [target]):
        if names.runs_a_copy(outer):
            raise ValueError(
                f"module_name must name a module that runs, got {module_name!r}. {inside_a_copy(outer)}"
            )
    _check_stated_output(names.without_adapters(target), module_name, layer, settings.channel_dim)
    return target


def inside_a_copy(adapter: nn.Module) -> str:
    """Why no atlas may lie inside a module of PEFT's `modules_to_save`, and what to do."""
    holder = type(names.without_adapters(adapter)).__name__
    return (
        f"PEFT runs a copy of the {holder} that holds it, since that is in modules_to_save, as a task's head "
        "always is. Add the adapter first, and then insert the atlas on that whole module, or outside it."
    )


def _check_stated_output(
    module: nn.Module, module_name: str, layer: AtlasAutoencoder, channel_dim: int | None
) -> None:
    """Torch's linear layers and convolutions state their output. Other modules are checked as they run."""
    width = None
    if type(module) is nn.Linear and channel_dim in (None, -1):
        width = module.out_features
    elif isinstance(module, _CONVOLUTIONS) and type(module) in _CONVOLUTIONS:  # a subclass may permute
        if channel_dim is None:
            raise ValueError(f"module {module_name!r} returns a convolutional map. {pass_channel_dim(1)}")
        if channel_dim in (1, -1 - len(module.kernel_size)):
            width = module.out_channels
    if width not in (None, layer.dim):
        raise ValueError(f"layer must have the width of module {module_name!r}, {width}, got {layer.dim}")


def _find_target(model: nn.Module, module_name: str) -> nn.Module:
    """The module of this name, with or without the steps that the model's wrappers add to it."""
    plain = dict(names.plain_modules(_modules.find(model, "")))
    is_plain_name = isinstance(module_name, str) and module_name in plain
    target = plain[module_name] if is_plain_name else names.unwrapped(_modules.find(model, module_name))
    _modules.check_runs(target, module_name)
    if target not in plain.values():
        raise ValueError(
            f"module_name must name one of the model's own modules, got {module_name!r}, which is inside an "
            "adapter or an inserted atlas"
        )
    # A new child would change a Sequential's length and its last element. Its last module has the same
    # output, so that one takes the atlas, unless the model uses it elsewhere too.
    while type(target).forward is nn.Sequential.forward and target._modules and atlas_of(target) is None:
        last = names.unwrapped(list(target._modules.values())[-1] or target)
        if last is target or list(plain.values()).count(last) != 1:
            break
        target = last
    return target


def models_around(model: nn.Module, targets: Collection[nn.Module]) -> list[nn.Module]:
    """`model`, and the models that hold it and can be saved. Raises if DDP or FSDP has wrapped a target.

    The user may have given us the model inside a `PeftModel`, say. Torch keeps no link from it to that one.
    """
    around = [model]
    for module in live_instances(nn.Module):
        is_model = hasattr(type(module), "save_pretrained") or isinstance(module, DistributedDataParallel)
        if is_model and "_modules" in vars(module) and module is not model and model in module.modules():
            around.append(module)

    for outer in around:
        for module in (*_modules.ancestors(outer, targets), *targets):
            if isinstance(module, DistributedDataParallel) or hasattr(module, "reshard"):
                raise ValueError(
                    "model must not be wrapped by DDP or FSDP yet, since they would not average the atlas's "
                    "gradients. Insert or load the atlas first."
                )
    return around


def add_atlas(
    model: nn.Module, target: nn.Module, layer: AtlasAutoencoder, settings: Settings
) -> InsertedAtlas:
    device = _device_of(model, target)
    if device is not None and not layer.enc_weight.is_meta:
        layer.to(device)
    inserted = InsertedAtlas(layer, settings).train(target.training)
    target.add_module(CHILD_NAME, inserted)
    return inserted


def _device_of(model: nn.Module, target: nn.Module) -> torch.device | None:
    """The device of the weights that are nearest to `target`. Offloaded ones are on the meta device."""
    nearest_first = [target, *reversed(_modules.ancestors(model, [target]))]
    weights = (weight for module in nearest_first for weight in module.parameters())
    return next((weight.device for weight in weights if not weight.is_meta), None)

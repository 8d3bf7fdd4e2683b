"""A model as it is without its wrappers.

DDP, `torch.compile`, activation checkpointing and PEFT each add a step to their modules' names. A *plain
name* has none of those steps, so an atlas that was saved under one wrapper loads under any other.
"""

from collections.abc import Iterator

from torch import nn

from fastatlas.models._following import PARALLEL_WRAPPERS
from fastatlas.models.inserted.atlas import InsertedAtlas, atlas_of

# Children that stand for their parent, which only passes its calls on.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# Children that PEFT has put an adapter around. The adapter's output is the one that the model sees.
_ADAPTED = ("base_layer", "original_module", "token_adapter")


def is_peft_model(module: nn.Module) -> bool:
    return hasattr(type(module), "get_base_model")


def is_peft_tuner(module: nn.Module) -> bool:
    """Whether this is PEFT's `LoraModel` or the like, which lies between a `PeftModel` and the model."""
    return hasattr(type(module), "_mark_only_adapters_as_trainable")


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any wrappers that only pass their calls on."""
    names: tuple[str, ...] = _WRAPPED
    if isinstance(module, PARALLEL_WRAPPERS):
        names = ("module",)
    elif is_peft_model(module):
        names = ("base_model",)
    elif is_peft_tuner(module):
        names = ("model",)
    inner = _first_child(module, names)
    return module if inner is None else unwrapped(inner)


def without_adapters(module: nn.Module) -> nn.Module:
    """The module that PEFT's adapters were put around, or `module` itself."""
    inner = _first_child(module, _ADAPTED)
    return module if inner is None else without_adapters(inner)


def is_adapter_around(adapter: nn.Module, module: nn.Module) -> bool:
    """Whether `adapter` is one of PEFT's, and holds `module`."""
    return _first_child(adapter, _ADAPTED) is not None and module in adapter.modules()


def runs_a_copy(module: nn.Module) -> bool:
    """Whether this is PEFT's adapter for `modules_to_save`, which runs a copy in place of what it holds."""
    return bool(module._modules.get("modules_to_save"))


def _first_child(module: nn.Module, names: tuple[str, ...]) -> nn.Module | None:
    children = (module._modules.get(name) for name in names)
    return next((child for child in children if child is not None), None)


def plain_modules(model: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, with plain names. Adapters' own modules and inserted atlases are left out."""
    module = unwrapped(model)
    yield name, module
    for child_name, child in without_adapters(module)._modules.items():
        if child is not None and not isinstance(child, InsertedAtlas):
            yield from plain_modules(child, f"{name}.{child_name}" if name else child_name)


def named_atlases(model: nn.Module) -> dict[str, InsertedAtlas]:
    """Each inserted atlas, by the first plain name of the module whose output it changes."""
    names: dict[InsertedAtlas, str] = {}
    for name, module in plain_modules(model):
        inserted = atlas_of(module) or atlas_of(without_adapters(module))
        if inserted is not None:
            names.setdefault(inserted, name)
    return {name: inserted for inserted, name in names.items()}


def weight_shapes(model: nn.Module) -> dict[str, list[int]]:
    """The shape of each of the model's own parameters, by its plain name."""
    return {
        name: list(weight.shape)
        for prefix, module in plain_modules(model)
        for name, weight in without_adapters(module).named_parameters(prefix, recurse=False)
    }


def plain_key(key: str) -> str:
    """A state dict's key without the steps that some wrappers leave in it and others take out."""
    return ".".join(step for step in key.split(".") if step not in _WRAPPED)

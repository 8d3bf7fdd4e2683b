"""Making a model run its inserted atlases, and keeping it so when the model is copied or changed.

A module is *wired* if it has our lasting wrappers. Each module from the model down to an atlas is. The
wrappers follow from the module alone, so a copy or a pickle stores none of them, and is wired anew.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from fastatlas.models._following import Target, around_compiled_code, only_passes_on
from fastatlas.models._modules import ancestors
from fastatlas.models.hooks.block import EndlessBlock
from fastatlas.models.hooks.interception import (
    Method,
    Wrapper,
    attributes_without_wrappers,
    has_lasting_wrappers,
    set_lasting_wrappers,
)
from fastatlas.models.inserted import libraries, names, placing
from fastatlas.models.inserted.atlas import CHILD_NAME, FOLLOWER, atlas_of, atlases_in, visit_target
from fastatlas.models.masks.arguments import level_of

_BLOCK = EndlessBlock(FOLLOWER.local)


def rewire(model: nn.Module) -> None:
    """Wire the modules that lead to an inserted atlas, and no others."""
    targets = [module for module in model.modules() if atlas_of(module) is not None]
    leading = {*ancestors(model, targets), *targets}
    for module in model.modules():
        if module in leading:
            _wire(module)
        else:
            set_lasting_wrappers(module, {})


def _wire(module: nn.Module) -> None:
    _watch_for_new_children()
    wrappers = _BLOCK.guarded(around_compiled_code(module) | _following_wrappers(module))
    # accelerate's hook calls `_old_forward`, and makes that the `forward` again when it is removed.
    if "_old_forward" in vars(module) and "forward" in wrappers:
        wrappers["_old_forward"] = wrappers.pop("forward")
    wrappers |= libraries.wrappers_for(module)
    wrappers["compile"] = functools.partial(_compile, module)
    wrappers["__reduce_ex__"] = _reduce
    if hasattr(type(module), "__deepcopy__"):
        wrappers["__deepcopy__"] = functools.partial(_deepcopy, module)
    set_lasting_wrappers(module, wrappers)


def _following_wrappers(module: nn.Module) -> dict[str, Wrapper]:
    """The wrappers that follow a call's padding down the model, and run the atlas at the end."""
    if only_passes_on(module) or names.is_peft_model(module) or names.is_peft_tuner(module):
        return {}
    inserted = atlas_of(module)
    target = None if inserted is None else Target(module, visit_target, inserted.channel_dim)
    return FOLLOWER.wrappers(level_of(module), target, is_root=True)  # a call may begin at any module


def _compile(module: nn.Module, compile: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """`module.compile()` gives the module a new method, which we must wrap too."""
    set_lasting_wrappers(module, {})
    try:
        compile(*args, **kwargs)
    finally:
        _wire(module)


# Copies and pickles


def _reduce(reduce: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Tell `pickle` and `copy` to create the module with `new_wired_module`."""
    create, arguments, *rest = reduce(*args, **kwargs)
    return (new_wired_module, (create, *arguments), *rest)


def new_wired_module(create: Callable[..., nn.Module], *arguments: Any) -> nn.Module:
    """An empty module that wires itself once it has its state. Pickled models call this by its name."""
    module = create(*arguments)

    def set_state(state: Any) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        _wire(module)

    vars(module)["__setstate__"] = set_state
    return module


def _deepcopy(module: nn.Module, _: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> nn.Module:
    """For a class that copies its attributes itself, as one with a parametrization does."""
    (memo,) = args
    plain: Any = object.__new__(type(module))
    vars(plain).update(attributes_without_wrappers(module))
    memo.setdefault(id(memo), []).append(plain)  # keeps it alive, so that its id stays its own
    copied: nn.Module = plain.__deepcopy__(memo)
    _wire(copied)
    return copied


# Changes to the model


@functools.cache
def _watch_for_new_children() -> None:
    """Register a global hook for new submodules. Nothing else tells us when PEFT wraps or replaces one."""
    nn.modules.module.register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Torch calls this just before it sets any module's child."""
    if child is None or name == CHILD_NAME:
        return
    if has_lasting_wrappers(parent):
        replaced = parent._modules.get(name)
        if replaced is not None and replaced is not child:
            _refuse_copied_atlas(name, replaced, child)
            _hand_over_atlas(replaced, child)
        if atlases_in(child):
            rewire(child)
    elif libraries.wrappers_for(parent) and atlases_in(child):
        _wire(parent)


def _refuse_copied_atlas(name: str, old: nn.Module, new: nn.Module) -> None:
    """PEFT would train the atlas in its copy of `old`, and we would save the one that no longer runs."""
    if names.runs_a_copy(new) and any(inserted is not atlas_of(old) for inserted in atlases_in(old)):
        raise ValueError(f"An inserted atlas lies inside module {name!r}. {placing.inside_a_copy(new)}")


def _hand_over_atlas(old: nn.Module, new: nn.Module) -> None:
    """When PEFT puts an adapter around a module, or merges one, the atlas stays on the outermost one."""
    inserted = atlas_of(old)
    if inserted is None or not (names.is_adapter_around(new, old) or names.is_adapter_around(old, new)):
        return
    delattr(old, CHILD_NAME)
    rewire(old)
    # For `modules_to_save`, PEFT has frozen the module, and trains a copy that has a second atlas.
    for module in list(new.modules()):
        if atlas_of(module) is not None:
            delattr(module, CHILD_NAME)
            inserted.requires_grad_()
    new.add_module(CHILD_NAME, inserted)

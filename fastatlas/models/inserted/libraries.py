"""What we add to the methods of transformers and PEFT, so that they lose no inserted atlas.

PEFT takes an atlas for part of the base model: left alone, it would freeze it, and neither save nor load it.
Both libraries are recognised by their methods' names, so neither is imported.
"""

import copy
import functools
import inspect
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastatlas._folders import as_path
from fastatlas.models.hooks.interception import Method, Wrapper
from fastatlas.models.inserted import names, saving
from fastatlas.models.inserted.atlas import CHILD_NAME, InsertedAtlas, atlases_in


def wrappers_for(module: nn.Module) -> dict[str, Wrapper]:
    """The wrappers for a module that holds an inserted atlas. Most modules need none."""
    wrappers: dict[str, Method] = {}
    if hasattr(type(module), "save_pretrained"):
        wrappers["save_pretrained"] = _save_pretrained
        wrappers["load_state_dict"] = _load_state_dict
    if names.is_peft_model(module):
        wrappers["load_adapter"] = _load_adapter
        wrappers["_setup_prompt_encoder"] = _freeze_base_model
    if names.is_peft_tuner(module):
        wrappers["_mark_only_adapters_as_trainable"] = _freeze_base_model
    return {name: functools.partial(wrapper, module) for name, wrapper in wrappers.items()}


def _by_name(model: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = list(inspect.signature(getattr(type(model), method)).parameters)[1:]
    return {**dict(zip(parameters, args, strict=False)), **kwargs}


def _save_pretrained(model: nn.Module, save: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Write the atlases into the same folder. `Trainer` saves through this method too."""
    arguments = _by_name(model, "save_pretrained", args, kwargs)
    if not atlases_in(model):
        return save(*args, **kwargs)
    folder = as_path("save_directory", args[0] if args else kwargs.get("save_directory"))
    states = saving.states_of(model, arguments.get("state_dict"))  # first, since transformers empties it
    result = save(*args, **kwargs)
    if arguments.get("is_main_process", True) or saving.shards_in(states):
        saving.save(model, folder, states)
        warnings.warn(
            "The model's inserted atlases were saved with it, but from_pretrained does not insert them. "
            "After it, call fastatlas.load_inserted(model, folder).",
            stacklevel=1,  # so that it is shown once, and not for each checkpoint
        )
    return result


def _load_state_dict(model: nn.Module, load: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`Trainer` resumes by passing this method what `save_pretrained` wrote, with the keys as they are."""
    given = args[0] if args else kwargs.get("state_dict", {})
    prefixes = tuple(
        f"{name}." for name, module in model.named_modules() if isinstance(module, InsertedAtlas)
    )
    misplaced = [key for key in given if CHILD_NAME in key and not key.startswith(prefixes)]
    if not misplaced:
        return load(*args, **kwargs)

    renamed = copy.copy(given)  # with its metadata
    own_keys = _by_saved_key(model, [key for key in model.state_dict() if key.startswith(prefixes)])
    for key in misplaced:
        if key in own_keys:
            renamed[own_keys[key]] = renamed.pop(key)
    return load(renamed, *args[1:], **{name: value for name, value in kwargs.items() if name != "state_dict"})


def _by_saved_key(model: nn.Module, keys: list[str]) -> dict[str, str]:
    """Each key, by its name in the saved files. Transformers 5 saves many models under their older names."""
    conversions = sys.modules.get("transformers.core_model_loading")
    if conversions is None or not isinstance(model, sys.modules["transformers"].PreTrainedModel):
        return {}
    numbered = {key: torch.tensor(number) for number, key in enumerate(keys)}
    saved = conversions.revert_weight_conversion(model, numbered)
    return {saved_key: keys[int(number)] for saved_key, number in saved.items()}


def _load_adapter(model: Any, load: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """When an adapter gets back its saved weights, so do the atlases. That is how `Trainer` resumes."""
    arguments = _by_name(model, "load_adapter", args, kwargs)
    is_reloaded = arguments.get("adapter_name") in model.active_adapters
    result = load(*args, **kwargs)
    if is_reloaded:
        folder = Path(arguments["model_id"], arguments.get("subfolder") or "")
        # PEFT saves an adapter with a name of its own in a subfolder of that name, beside the atlases.
        is_subfolder = folder.name == arguments["adapter_name"] != "default"
        saving.reload(model, folder.parent if is_subfolder else folder)
    return result


def _freeze_base_model(
    model: nn.Module, freeze: Method, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Let PEFT freeze the base model, and then unfreeze the atlases' weights that were being trained."""
    trained = [weight for atlas in atlases_in(model) for weight in atlas.parameters() if weight.requires_grad]
    result = freeze(*args, **kwargs)
    for weight in trained:
        weight.requires_grad_()
    return result

"""Finding a submodule by name, and the activations in whatever it returns."""

import difflib
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree


def find(model: nn.Module, module_name: str) -> nn.Module:
    """The submodule of this name. If there is none, the error suggests the nearest names."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(module_name, str):
        raise TypeError(f"module_name must be a string, got {type(module_name).__name__}")
    modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
    if module_name in modules:
        return modules[module_name]
    names = [name for name in modules if name]
    prefixed = [name for name in names if name.endswith(f".{module_name}")]
    near = list(dict.fromkeys(prefixed + difflib.get_close_matches(module_name, names, n=5, cutoff=0)))
    raise ValueError(
        f"module_name must name a submodule of the model, got {module_name!r}. The nearest are {near[:5]}."
    )


def check_runs(module: nn.Module, module_name: str) -> None:
    """Refuse a container, which has no output."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        inside = [f"{module_name}.{name}" for name, _ in module.named_children()]
        raise ValueError(f"module_name must name a module that runs, got a container. It holds {inside[:5]}.")


def ancestors(model: nn.Module, targets: Collection[nn.Module]) -> list[nn.Module]:
    """The modules that hold a target, outermost first. A shared module is held along several paths."""
    modules = dict(model.named_modules(remove_duplicate=False))
    found: dict[nn.Module, None] = {}
    for name, module in modules.items():
        if name and module in targets:
            path = name.split(".")
            found.update({modules[".".join(path[:depth])]: None for depth in range(len(path))})
    return list(found)


def split_output(output: Any, label: str, channel_dim: int = -1) -> tuple[Tensor, Callable[[Tensor], Any]]:
    """Take the activations out of a module's output.

    Args:
        output: a tensor, or a tuple, list or dict that holds one. The first tensor is taken.
        label: how an error refers to the module.
        channel_dim: the dimension of that tensor that becomes the last.

    Returns:
        The activations [..., D], and a function that rebuilds the output around others of their shape.
    """
    leaves, structure = pytree.tree_flatten(output)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    if not places:
        raise TypeError(
            f"{label} must return a tensor, or a tuple, list or dict that holds one, "
            f"got {type(output).__name__}"
        )
    place = places[0]
    tensor = leaves[place]
    _check_activations(tensor, label, channel_dim)
    is_last = channel_dim in (-1, tensor.ndim - 1)

    def rebuild(new: Tensor) -> Any:
        if not is_last:  # the map keeps its strides, since the model may go on to call `view` on it
            new = torch.empty_like(tensor).copy_(new.movedim(-1, channel_dim))
        return pytree.tree_unflatten([*leaves[:place], new, *leaves[place + 1 :]], structure)

    return tensor if is_last else tensor.movedim(channel_dim, -1), rebuild


def _check_activations(tensor: Tensor, label: str, channel_dim: int) -> None:
    if tensor.is_nested:
        raise TypeError(f"{label} returned a nested tensor: set enable_nested_tensor=False")
    if not tensor.is_floating_point() or tensor.ndim == 0:
        raise TypeError(
            f"{label} must return floating-point activations [..., D], "
            f"got {tensor.dtype} of shape {list(tensor.shape)}"
        )
    if not -tensor.ndim <= channel_dim < tensor.ndim:
        raise ValueError(
            f"channel_dim must be a dimension of the output of {label}, which has shape "
            f"{list(tensor.shape)}, got {channel_dim}"
        )

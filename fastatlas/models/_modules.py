"""Finding a submodule by name, and the activations in whatever it returns."""

import difflib
from collections.abc import Callable
from typing import Any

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


def split_output(output: Any, module_name: str) -> tuple[Tensor, Callable[[Tensor], Any]]:
    """The first tensor of a module's output, and a function that rebuilds the output around another."""
    leaves, structure = pytree.tree_flatten(output)
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            if leaf.is_nested:
                raise TypeError(
                    f"module {module_name!r} returned a nested tensor: set enable_nested_tensor=False"
                )
            if not leaf.is_floating_point() or leaf.ndim == 0:
                raise TypeError(
                    f"module {module_name!r} must return floating-point activations [..., D], "
                    f"got {leaf.dtype} of shape {list(leaf.shape)}"
                )
            before, after = leaves[:place], leaves[place + 1 :]
            return leaf, lambda new: pytree.tree_unflatten([*before, new, *after], structure)  # noqa: B023
    raise TypeError(
        f"module {module_name!r} must return a tensor, or a tuple, list or dict that holds one, "
        f"got {type(output).__name__}"
    )

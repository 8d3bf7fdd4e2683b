"""Finding a submodule by name, and the activations in whatever it returns."""

import contextlib
import difflib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree


def find(model: nn.Module, module_name: str) -> nn.Module:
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


@contextlib.contextmanager
def hooked(module: nn.Module, hook: Callable[[nn.Module, Any, Any], Any]) -> Iterator[None]:
    """A forward hook for the block, which also takes effect in a model that has already been compiled."""
    # torch.compile doesn't notice a new hook, but does notice an instance that has its own `forward`.
    marked = "forward" not in vars(module)
    if marked:
        vars(module)["forward"] = module.forward
    try:
        with module.register_forward_hook(hook):
            yield
    finally:
        if marked:
            vars(module).pop("forward", None)

"""Clearing what optimizers remember of the rows of a parameter that have just been replaced."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from fastatlas.layer.holders import live_instances

# The entries of torch's optimizers that set the length of a step. For a dead chart most have decayed to near
# zero, which would make its first steps many times too long, and throw it off the data again.
_STEP_SIZES = (
    "exp_avg_sq",
    "max_exp_avg_sq",
    "exp_inf",
    "square_avg",
    "sum",
    "row_var",
    "col_var",
    "variance",
    "step_size",
)


def restart_rows(tensors: Sequence[Tensor], rows: Tensor, given: Optimizer | None) -> None:
    """Give `rows` [n] of each tensor no gradient, no momentum, and the other rows' mean step size.

    If the `given` optimizer does not train them all, the ones that do are looked for.
    """
    trained = [tensor for tensor in tensors if tensor.requires_grad]
    optimizers = [given] if given is not None and _trains_all(given, trained) else live_instances(Optimizer)
    for tensor in trained:
        if tensor.grad is not None:
            tensor.grad[rows] = 0
        for optimizer in optimizers:
            for name, past in getattr(optimizer, "state", {}).get(tensor, {}).items():
                _restart(name, past, tensor, rows)


def _trains_all(optimizer: Optimizer, tensors: Sequence[Tensor]) -> bool:
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return all(id(tensor) in held for tensor in tensors)


def _restart(name: str, past: object, tensor: Tensor, rows: Tensor) -> None:
    if isinstance(past, Tensor) and past.ndim == tensor.ndim and len(past) == len(tensor):
        past[rows] = 0
        if name in _STEP_SIZES:
            past[rows] = past.sum(0) / max(len(past) - len(rows), 1)

"""A model's activations as a stream."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fastatlas._modes import evaluating
from fastatlas.models import _modules
from fastatlas.models._calls import Calls
from fastatlas.models._masks import CallMasks, MaskFunction

_Taken = TypeVar("_Taken")


def _counted_rows(activations: Tensor, masks: CallMasks) -> Tensor:
    counted = masks.for_rows(activations)
    rows = activations.clone() if counted is None else activations[counted]
    return rows.reshape(-1, activations.shape[-1])


class _Collected(Exception):
    """Ends a forward pass that has reached the wanted module."""


class Activations:
    """Runs a model as far as one of its modules. Iterating gives the rows that count, batch by batch."""

    def __init__(
        self, model: nn.Module, module_name: str, batches: Iterable[Any], mask: MaskFunction | None
    ) -> None:
        self.module = _modules.find(model, module_name)
        if isinstance(batches, Tensor | Mapping | str):
            raise TypeError(
                f"batches must be an iterable of batches, such as a list, got one {type(batches).__name__}"
            )
        self.model, self.module_name, self.batches = model, module_name, batches
        self.calls = Calls(model, module_name, mask)
        self.started = False

    def __iter__(self) -> Iterator[Tensor]:
        if self.started and isinstance(self.batches, Iterator):
            raise TypeError(
                "batches must be re-iterable, like a list or a DataLoader, to be read more than once, "
                f"got a {type(self.batches).__name__}"
            )
        self.started = True
        for batch in self.batches:
            yield self.run(batch, _counted_rows)

    def _arguments(self, batch: Any) -> tuple[list[Any], dict[str, Any]]:
        first = next(self.model.parameters(), None)

        def moved(value: Any) -> Any:
            if isinstance(value, Tensor) and first is not None and not first.is_meta:
                return value.to(first.device)
            return value

        if isinstance(batch, Mapping):
            return [], {name: moved(value) for name, value in batch.items()}
        return [moved(value) for value in (batch if isinstance(batch, tuple | list) else [batch])], {}

    @torch.no_grad()
    def run(self, batch: Any, take: Callable[[Tensor, CallMasks], _Taken]) -> _Taken:
        """What `take` makes of the module's first output [..., D], which it must copy to keep."""
        args, kwargs = self._arguments(batch)
        # FSDP frees its gathered weights in hooks that an interrupted forward pass would never reach.
        sharded: list[Any] = [module for module in self.model.modules() if hasattr(module, "reshard")]
        found: list[_Taken] = []

        def keep(output: Any, masks: CallMasks) -> None:
            found.append(take(_modules.split_output(output, self.module_name)[0], masks))
            if not sharded:
                raise _Collected

        with (
            self.calls.watching(keep),
            evaluating(self.model),
            contextlib.suppress(_Collected),
        ):
            self.model(*args, **kwargs)
        for module in sharded:  # its root stays gathered, awaiting a backward pass
            module.reshard()
        if not found:
            raise ValueError(
                f"module_name must name a module that the model calls, got {self.module_name!r}, "
                f"a {type(self.module).__name__} that did not run"
            )
        return found[0]


def collect(
    model: nn.Module, module_name: str, batches: Iterable[Any], *, mask: MaskFunction | None = None
) -> Iterable[Tensor]:
    """The output of one submodule as a re-iterable stream of [rows, D] tensors, one for each batch.

    Each pass over the stream runs the model again, in eval mode and only as far as that module's first call,
    and holds one batch at a time.

    Args:
        model: any module.
        module_name: a name from `model.named_modules()`. The first tensor of its output is taken.
        batches: the model's inputs. A dict is passed as keywords, and a tuple or list as arguments.
        mask: called with the model's arguments, it returns [...] flags, true for the rows to keep. Rows that
            an `attention_mask` argument rules out are dropped as well.
    """
    return Activations(model, module_name, batches, mask)

"""A model's activations as a stream."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fastatlas._torch import evaluating
from fastatlas.models import _modules
from fastatlas.models._following import Visit, check_mask, follow
from fastatlas.models.channels.checking import check_channel_dim
from fastatlas.models.hooks.interception import Method
from fastatlas.models.masks.rows import MaskFunction

_Taken = TypeVar("_Taken")


class _Stop(Exception):
    """Ends a forward pass at the module, once its output has been taken."""


class Activations:
    """Runs a model to get one module's output. Iterating gives the rows that count, batch by batch.

    Only running the whole model shows whether it calls the module again. So the first batch of each size runs
    to the end. If the module has never run twice, the other batches stop there.
    """

    def __init__(
        self,
        model: nn.Module,
        module_name: str,
        batches: Iterable[Any],
        mask: MaskFunction | None,
        channel_dim: int | None,
    ) -> None:
        self.module = _modules.find(model, module_name)
        if isinstance(batches, Tensor | Mapping | str):
            raise TypeError(
                f"batches must be an iterable of batches, such as a list, got one {type(batches).__name__}"
            )
        check_mask(mask)
        self.channel_dim = check_channel_dim(channel_dim)
        self.model, self.module_name, self.batches, self.mask = model, module_name, batches, mask
        self._has_started = self._runs_twice = False
        self._sizes_run_whole: set[object] = set()

    def __iter__(self) -> Iterator[Tensor]:
        if self._has_started and isinstance(self.batches, Iterator):
            raise TypeError(
                "batches must be re-iterable, like a list or a DataLoader, to be read more than once, "
                f"got a {type(self.batches).__name__}"
            )
        self._has_started = True
        for batch in self.batches:
            parts = self.run(batch, _counted_rows)
            yield parts.pop() if len(parts) == 1 else torch.cat(parts)

    def arguments(self, batch: Any) -> tuple[list[Any], dict[str, Any]]:
        """The batch as the model's arguments and keywords, on the model's device."""
        first = next(self.model.parameters(), None)

        def moved(value: Any) -> Any:
            if isinstance(value, Tensor) and first is not None and not first.is_meta:
                return value.to(first.device)
            return value

        if isinstance(batch, Mapping):
            return [], {name: moved(value) for name, value in batch.items()}
        return [moved(value) for value in (batch if isinstance(batch, tuple | list) else [batch])], {}

    @torch.no_grad()
    def run(
        self, batch: Any, take: Callable[[Tensor, Visit], _Taken], token_ids: bool = False
    ) -> list[_Taken]:
        """What `take` makes of each of the module's outputs [..., D]. It must copy what it keeps."""
        args, kwargs = self.arguments(batch)
        # FSDP frees its gathered weights in hooks that an interrupted forward pass would never reach.
        sharded: list[Any] = [module for module in self.model.modules() if hasattr(module, "reshard")]
        size = _rough_size(args, kwargs)
        stops_early = size in self._sizes_run_whole and not (self._runs_twice or sharded)
        taken: list[_Taken] = []
        widths: list[int] = []
        n_calls = 0

        def visit_module(visit: Visit, forward: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            nonlocal n_calls
            n_calls += 1
            output = forward(*args, **kwargs)
            activations, _ = visit.split(output, f"module {self.module_name!r}")
            widths.append(activations.shape[-1])
            self._check_one_width(widths)
            taken.append(take(activations, visit))
            if stops_early:
                raise _Stop
            return output

        block = follow(
            self.model,
            [self.module],
            visit_module,
            self.mask,
            channel_dim=self.channel_dim,
            token_ids=token_ids,
        )
        try:
            with block.open(), evaluating(self.model):
                self.model(*args, **kwargs)
        except Exception:
            _offload_again(self.model)
            # What follows the module may need inputs that the batch lacks, as T5's decoder does.
            if sharded or self._runs_twice or not len(taken) == n_calls == 1:
                raise
        for module in sharded:  # its root stays gathered, awaiting a backward pass
            module.reshard()
        if not taken:
            raise ValueError(
                f"module_name must name a module that the model calls, got {self.module_name!r}, "
                f"a {type(self.module).__name__} that did not run"
            )
        self._sizes_run_whole.add(size)
        self._runs_twice |= len(taken) > 1
        return taken

    def _check_one_width(self, widths: list[int]) -> None:
        if widths[-1] != widths[0]:
            raise ValueError(
                f"module {self.module_name!r} must return rows of one width, got {widths[0]} and then "
                f"{widths[-1]} in one pass. The model reuses it: name a module that runs once."
            )


def _counted_rows(activations: Tensor, visit: Visit) -> Tensor:
    counted = visit.rows(activations).counted
    rows = activations.clone() if counted is None else activations[counted]
    return rows.reshape(-1, activations.shape[-1])


def _rough_size(args: list[Any], kwargs: dict[str, Any]) -> object:
    """The same for batches that have the same arguments, with sizes between the same powers of two."""
    leaves = pytree.tree_leaves((args, kwargs))
    shapes = [leaf.shape for leaf in leaves if isinstance(leaf, Tensor)]
    shapes += [torch.Size([leaf]) for leaf in leaves if isinstance(leaf, int)]  # such as a number of steps
    return len(args), tuple(kwargs), tuple(tuple(size.bit_length() for size in shape) for shape in shapes)


def _offload_again(model: nn.Module) -> None:
    """Offload the weights that accelerate would have offloaded, had an exception not ended the pass."""
    for module in model.modules():
        if (hook := vars(module).get("_hf_hook")) is not None:
            for part in getattr(hook, "hooks", [hook]):
                if getattr(part, "offload", False):
                    part.post_forward(module, None)


def collect(
    model: nn.Module,
    module_name: str,
    batches: Iterable[Any],
    *,
    mask: MaskFunction | None = None,
    channel_dim: int | None = None,
) -> Iterable[Tensor]:
    """Stream the output of one of a model's modules as rows, for `train` or `fit`. Padding is left out.

    The stream holds one batch at a time. Each pass over it runs the model again, in eval mode and without
    gradients. To run the model only once, use `cache_activations`.

    The first batch of each rough size runs the whole model, to see whether it calls the module again. If it
    never does, the other batches stop at the module. An error after the module's only call is ignored, so an
    encoder needs no inputs for its decoder.

    Args:
        model: any `nn.Module`.
        module_name: a name from `model.named_modules()`. The first tensor of that module's output is used, on
            every call of the module and before its forward hooks.
        batches: an iterable of the model's inputs. A dict is passed as keywords, and a tuple or a list as
            arguments. Their tensors are moved to the model's device.
        mask: a function that chooses the rows, such as `after_first_token`. It is called with the model's
            arguments, and returns a flag for each token `[B, L]` or for each row, true for those that count.
            The other rows are left out too.
        channel_dim: the dimension of the output along which a row lies. Give 1 for a convolutional map
            `[B, C, H, W]`, which then has a row of C numbers for each position. By default it is the last
            dimension, and such a map is refused. -1 takes the last dimension with no check.

    Returns:
        An iterable of tensors `[n, D]`, one for each batch. It can be read again if `batches` can.

    Raises:
        ValueError: on reading, if there is no `mask` and it cannot be known which rows are padding.
            Also if there is no `channel_dim` and the output is a convolutional map.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Embedding(100, 8), torch.nn.Linear(8, 1))
        >>> batches = [torch.randint(100, (2, 5))]  # one batch, of 2 sequences with 5 tokens each
        >>> [rows.shape for rows in fastatlas.collect(model, "0", batches)]
        [torch.Size([10, 8])]
    """
    return Activations(model, module_name, batches, mask, channel_dim)

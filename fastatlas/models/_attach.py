"""An atlas on the output of one of a model's modules."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas._torch import evaluating
from fastatlas.layer import AtlasAutoencoder, OverlapTracker
from fastatlas.models import _modules, _splicing
from fastatlas.models._following import Visit, check_mask, follow
from fastatlas.models.channels.checking import check_channel_dim
from fastatlas.models.hooks.block import Block
from fastatlas.models.hooks.interception import Method
from fastatlas.models.masks.rows import MaskFunction

Edit = Callable[[Tensor], Tensor]


@overload
def attach(
    model: nn.Module,
    module_name: str,
    layer: AtlasAutoencoder,
    *,
    mode: Literal["observe"] = "observe",
    mask: MaskFunction | None = None,
    channel_dim: int | None = None,
) -> contextlib.AbstractContextManager[OverlapTracker]: ...
@overload
def attach(
    model: nn.Module,
    module_name: str,
    layer: AtlasAutoencoder,
    *,
    mode: Literal["replace"],
    mask: MaskFunction | None = None,
    channel_dim: int | None = None,
) -> contextlib.AbstractContextManager[None]: ...
@overload
def attach(
    model: nn.Module,
    module_name: str,
    layer: AtlasAutoencoder,
    *,
    mode: Literal["edit"],
    edit: Edit,
    mask: MaskFunction | None = None,
    channel_dim: int | None = None,
) -> contextlib.AbstractContextManager[None]: ...
def attach(
    model: nn.Module,
    module_name: str,
    layer: AtlasAutoencoder,
    *,
    mode: str = "observe",
    edit: Edit | None = None,
    mask: MaskFunction | None = None,
    channel_dim: int | None = None,
) -> contextlib.AbstractContextManager[OverlapTracker | None]:
    """Put `layer` on the output of a submodule for the length of a `with` block.

    The block acts on the calls of the thread that opened it, and of the threads that are started inside it.

    Args:
        model: any module.
        module_name: a name from `model.named_modules()`. The first tensor of its output is used, on every
            call of the module and before its forward hooks.
        layer: activations are moved to its device and dtype, and back.
        mode: "observe" changes nothing. "replace" splices the reconstruction in, and "edit" splices in
            what `edit` returns. Both pass gradients, and leave alone the rows far beyond the layer's data.
        edit: for mode "edit". It gets a copy of each call's counted rows [n, D], of which there may be none,
            and returns as many, as `layer.steer` does. With `mask`, it gets the far rows too.
        mask: called with the model's arguments, it returns [...] flags, true for the rows that count.
            The other rows and the model's padding pass through untouched.
        channel_dim: the dimension of the output along which a row lies: 1 for a convolutional map
            [B, C, H, W]. By default it is the last one, and such a map is refused.

    Returns:
        A context manager. In mode "observe" it gives a new `OverlapTracker` of the rows that count.

    Raises:
        ValueError: inside the block, if there is no `mask` and it cannot be known which rows are padding;
            or if there is no `channel_dim` and the output is a convolutional map.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
        >>> with attach(model, "0", AtlasAutoencoder(8, n_charts=4, chart_dim=2)) as tracker:
        ...     output = model(torch.randn(10, 4))
        >>> int(tracker.count)
        10
    """
    module = _modules.find(model, module_name)
    _modules.check_runs(module, module_name)
    _checks.one_of("mode", mode, ("observe", "replace", "edit"))
    if mode == "edit" and not callable(edit):
        raise TypeError(
            f'edit must be a function from rows to rows for mode="edit", got {type(edit).__name__}'
        )
    if mode != "edit" and edit is not None:
        raise ValueError(f'edit needs mode="edit", got mode={mode!r}')
    if not isinstance(layer, AtlasAutoencoder):
        raise TypeError(f"layer must be an AtlasAutoencoder, got {type(layer).__name__}")
    check_mask(mask)
    channel_dim = check_channel_dim(channel_dim)
    label = f"module {module_name!r}"
    tracker = None
    if mode == "observe":
        with torch.inference_mode(False):  # the tracker outlives the block
            tracker = OverlapTracker(layer.n_charts, backend=layer.backend, device=layer.shift.device)

    turn = threading.Lock()  # for DataParallel's threads, which share the layer and the tracker

    def visit_module(visit: Visit, forward: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = forward(*args, **kwargs)
        activations, rebuild = visit.split(output, label)
        _splicing.check_width(label, activations, layer)
        counted = visit.rows(activations).counted
        with contextlib.nullcontext() if torch.compiler.is_compiling() else turn:
            if tracker is not None:
                _observe(layer, tracker, activations.detach(), counted)
                return output
            if edit is None:
                counted = _splicing.without_far_rows(layer, activations, counted)
                return rebuild(_splicing.replaced(layer, activations, counted))
            if mask is None:
                counted = _splicing.without_far_rows(layer, activations, counted)
            return rebuild(_edited(layer, edit, activations, counted))

    return _attached(follow(model, [module], visit_module, mask, channel_dim=channel_dim), tracker)


@contextlib.contextmanager
def _attached(block: Block, tracker: OverlapTracker | None) -> Iterator[OverlapTracker | None]:
    with block.open():
        yield tracker
    if block.had_other_call and not block.had_own_call:
        warnings.warn(
            "This attach block did nothing: the model ran only on threads that were not started inside it. "
            "Open the block on the thread that runs the model.",
            stacklevel=3,
        )


def _edited(layer: AtlasAutoencoder, edit: Edit, activations: Tensor, counted: Tensor | None) -> Tensor:
    weight, flat = layer.enc_weight, activations.reshape(-1, layer.dim)
    chosen = None if counted is None else counted.flatten().nonzero()[:, 0]
    rows = flat if chosen is None else flat[chosen]
    edited = edit(rows.to(weight, copy=True))
    _checks.floats("edit's result", edited)
    _checks.shape("edit's result", edited, rows.shape, "[n, D]")
    if torch.promote_types(rows.dtype, weight.dtype) != weight.dtype:
        # The layer's dtype rounded the rows, which is no part of the edit.
        edited = rows + (edited.to(rows) - rows.to(weight.dtype).to(rows))
    edited = edited.to(rows)
    return (edited if chosen is None else flat.index_copy(0, chosen, edited)).reshape(activations.shape)


@torch.no_grad()
def _observe(
    layer: AtlasAutoencoder, tracker: OverlapTracker, activations: Tensor, counted: Tensor | None
) -> None:
    device = layer.shift.device
    counted = None if counted is None else counted.to(device)
    # In training mode, a custom gate could draw on the model's random numbers or change its own statistics.
    with evaluating(layer.gate):
        alpha, charts = layer._overlap_weights(activations.to(device), counted)
    tracker.update(alpha, counted, charts=charts)

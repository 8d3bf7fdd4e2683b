"""An atlas on the output of one of a model's modules."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas._modes import evaluating
from fastatlas.layer import AtlasAutoencoder, OverlapTracker
from fastatlas.models import _modules
from fastatlas.models._calls import Calls
from fastatlas.models._masks import CallMasks, MaskFunction

Edit = Callable[[Tensor], Tensor]


@overload
def attach(
    model: nn.Module,
    module_name: str,
    layer: AtlasAutoencoder,
    *,
    mode: Literal["observe"] = "observe",
    mask: MaskFunction | None = None,
) -> contextlib.AbstractContextManager[OverlapTracker]: ...
@overload
def attach(
    model: nn.Module,
    module_name: str,
    layer: AtlasAutoencoder,
    *,
    mode: Literal["replace"],
    mask: MaskFunction | None = None,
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
) -> contextlib.AbstractContextManager[None]: ...
def attach(
    model: nn.Module,
    module_name: str,
    layer: AtlasAutoencoder,
    *,
    mode: str = "observe",
    edit: Edit | None = None,
    mask: MaskFunction | None = None,
) -> contextlib.AbstractContextManager[OverlapTracker | None]:
    """Put `layer` on the output of a submodule for the length of a `with` block.

    Args:
        model: any module.
        module_name: a name from `model.named_modules()`. The first tensor of its output is used.
        layer: activations are moved to its device and dtype, and back.
        mode: "observe" changes nothing, and gives the block a new `OverlapTracker` of the rows that pass.
            "replace" splices the reconstruction in, and "edit" what `edit` returns, both with gradients.
        edit: for mode "edit". It gets a copy of each call's counted rows [n, D], of which there may be none,
            and returns as many, as `layer.steer` does.
        mask: called with the model's arguments, it returns [...] flags, true for the rows that count. The
            others, and those that an `attention_mask` argument rules out, pass through untouched. A mask of
            the model's that can't be laid on the rows is an error, unless this is given.
    """
    module = _modules.find(model, module_name)
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        inside = [f"{module_name}.{name}" for name, _ in module.named_children()]
        raise ValueError(f"module_name must name a module that runs, got a container. It holds {inside[:5]}.")
    _checks.one_of("mode", mode, ("observe", "replace", "edit"))
    if mode == "edit" and not callable(edit):
        raise TypeError(
            f'edit must be a function from rows to rows for mode="edit", got {type(edit).__name__}'
        )
    if mode != "edit" and edit is not None:
        raise ValueError(f'edit needs mode="edit", got mode={mode!r}')
    if not isinstance(layer, AtlasAutoencoder):
        raise TypeError(f"layer must be an AtlasAutoencoder, got {type(layer).__name__}")
    calls = Calls(model, module_name, mask)
    tracker = None
    if mode == "observe":
        with torch.inference_mode(False):  # the tracker outlives the block
            tracker = OverlapTracker(layer.n_charts, backend=layer.backend, device=layer.shift.device)

    turn = threading.Lock()  # for DataParallel's threads, which share the layer and the tracker

    def apply(output: Any, masks: CallMasks) -> Any:
        activations, rebuild = _modules.split_output(output, module_name)
        if activations.shape[-1] != layer.dim:
            raise ValueError(
                f"module {module_name!r} must return rows of the layer's width, [..., {layer.dim}], "
                f"got {list(activations.shape)}"
            )
        counted = masks.for_rows(activations)
        with contextlib.nullcontext() if torch.compiler.is_compiling() else turn:
            if edit is not None:
                return rebuild(_edited(layer, edit, activations, counted))
            if tracker is None:
                return rebuild(_reconstruct(layer, activations, counted))
            _observe(layer, tracker, activations.detach(), counted)
        return None

    @contextlib.contextmanager
    def attached() -> Iterator[OverlapTracker | None]:
        with calls.splicing(apply) if tracker is None else calls.watching(apply):
            yield tracker

    return attached()


def _reconstruct(layer: AtlasAutoencoder, activations: Tensor, counted: Tensor | None) -> Tensor:
    weight = layer.enc_weight
    x_hat: Tensor = layer(
        activations.to(weight.device, weight.dtype), None if counted is None else counted.to(weight.device)
    )
    if counted is None or x_hat.dtype == weight.dtype == activations.dtype:
        return x_hat.to(activations)
    # The trip through another dtype may have rounded the masked rows.
    return torch.where(counted[..., None], x_hat.to(activations), activations)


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
        route = layer.route(activations.to(device), counted)
    tracker.update(route.alpha, counted, charts=route.charts)

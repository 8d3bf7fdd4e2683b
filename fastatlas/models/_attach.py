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
    """Put a layer on the output of one of a model's modules, for the length of a `with` block.

    Use it to watch which charts the activations fall in, or to replace or edit them. To make the layer a
    lasting part of the model, use `insert`.

    The model's padding passes through unchanged. So does a row that lies far beyond the layer's data, such as
    a language model's first token. Far means over 8 times `layer.scale` from the data's mean and from each of
    the 32 outermost charts. No row is far for a layer that was never initialised.

    The block acts on the calls of the thread that opened it. It also acts on threads that are started inside
    it, and on tasks that are submitted there to a `ThreadPoolExecutor`. Other threads get the plain model.

    Args:
        model: any `nn.Module`.
        module_name: a name from `model.named_modules()`. The first tensor of that module's output is used, on
            every call of the module and before its forward hooks.
        layer: the `AtlasAutoencoder`. The activations are moved to its device and dtype, and back.
        mode: "observe" leaves the model's output as it is. "replace" gives the model the layer's
            reconstruction of the activations. "edit" gives it what `edit` returns. Gradients pass through.
        edit: for mode "edit", a function from rows `[n, D]` to rows of the same shape, such as one that calls
            `layer.steer`. It gets a copy of each call's rows that count, and n may be 0. If `mask` is given,
            it gets the far rows too.
        mask: a function that chooses the rows, such as `after_first_token`. It is called with the model's
            arguments, and returns a flag for each token `[B, L]` or for each row, true for those that count.
            The other rows pass through unchanged.
        channel_dim: the dimension of the output along which a row lies. Give 1 for a convolutional map
            `[B, C, H, W]`, which then has a row of C numbers for each position. By default it is the last
            dimension, and such a map is refused. -1 takes the last dimension with no check.

    Returns:
        A context manager. In mode "observe" it gives a new `OverlapTracker` of the rows that count, and in
            the other modes None.

    Raises:
        ValueError: inside the block, if there is no `mask` and it cannot be known which rows are padding.
            Also if there is no `channel_dim` and the output is a convolutional map.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
        >>> layer = fastatlas.AtlasAutoencoder(8, n_charts=4, chart_dim=2)
        >>> with fastatlas.attach(model, "0", layer) as tracker:
        ...     output = model(torch.randn(10, 4))
        >>> int(tracker.count), tracker.compute().shape
        (10, torch.Size([4, 4]))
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

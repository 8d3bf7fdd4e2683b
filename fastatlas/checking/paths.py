"""The ways of calling a layer that reach different kernels, and what each of them computes."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fastatlas._torch import to_float64, without_autocast
from fastatlas.checking.inputs import checked_rows, keeping_random_state
from fastatlas.layer import AtlasAutoencoder

_N_TOKENS = 8  # the rows that are also run one at a time. More would steady their errors, and take longer.
# How far `Batch.nudged` moves a row, as a share of its distance from the data's centre. It must be far
# enough to change every rounding, and near enough to leave the same charts in use.
_NUDGE = 1 / 64
X_AFTERWARDS = "x after the call"  # which no kernel may write to


class Batch(NamedTuple):
    """Rows, and a gradient for each of the layer's outputs to start the backward pass with."""

    x: Tensor  # [N, D]
    mask: Tensor | None  # [N]
    grad_x_hat: Tensor  # [N, D]
    grad_chart_error: Tensor  # [N]
    grad_entropy: Tensor  # [N]
    chart: Tensor  # [N]: where to encode and decode each row
    shape: torch.Size  # how the N rows are laid out in a call, such as [batch, tokens]

    @classmethod
    def of(cls, layer: AtlasAutoencoder, x: Tensor, mask: Tensor | None) -> Self:
        """Check a user's x [..., D] and mask, and copy them."""
        rows, mask = checked_rows(layer, x, mask)

        # Values that every dtype holds. Dividing by the scale gives the chart error a share like x_hat's.
        generator = torch.Generator().manual_seed(0)
        grad_x_hat, grad_error, grad_entropy = (
            torch.randn(shape, generator=generator, device="cpu").bfloat16().float().to(x.device)
            for shape in (rows.shape, rows.shape[:1], rows.shape[:1])
        )
        chart = torch.arange(len(rows), device=x.device) % layer.n_charts
        grad_error = grad_error / layer.scale.float()
        return cls(rows, mask, grad_x_hat, grad_error, grad_entropy, chart, x.shape[:-1])

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        fields: list[Any] = [function(value) if isinstance(value, Tensor) else value for value in self]
        return type(self)(*fields)

    def part(self, rows: slice | Tensor) -> Self:
        chosen = self._map(lambda tensor: tensor[rows])
        return chosen._replace(shape=chosen.x.shape[:1])

    def with_gradients_times(self, factor: float) -> Self:
        return self._replace(
            grad_x_hat=factor * self.grad_x_hat,
            grad_chart_error=factor * self.grad_chart_error,
            grad_entropy=factor * self.grad_entropy,
        )

    def single_rows(self) -> list[Self]:
        """A batch for each row. An empty batch gives itself."""
        return [self.part(slice(row, row + 1)) for row in range(max(1, len(self.x)))]

    def in_float64(self) -> Self:
        x = to_float64(self.x)
        return self._map(lambda tensor: tensor.to(x.device))._replace(x=x)

    def tokens(self, seed: int) -> Self:
        """A few of the rows that count."""
        generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(len(self.x), generator=generator, device="cpu").to(self.x.device)
        if self.mask is not None:
            order = order[self.mask[order]]
        return self.part(order[:_N_TOKENS])

    def nudged(self, centre: Tensor, seed: int) -> Self:
        """Nearly the same rows. Equal rows stay equal, and masked rows stay as they are."""
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(self.x.shape[1], generator=generator, device="cpu").to(self.x.device)
        spacing = torch.finfo(self.x.dtype).eps * self.x.abs()  # rounding would undo a smaller step
        moved = self.x + noise * (_NUDGE * (self.x - centre).abs() + spacing)
        moved = moved.to(self.x.dtype)
        return self._replace(x=moved if self.mask is None else torch.where(self.mask[:, None], moved, self.x))


class Path(NamedTuple):
    """One way of calling a layer."""

    name: str
    training: bool = False  # in training mode, which feeds the tracker
    details: bool = False  # with `return_details`
    grad_x: bool = False
    grad_weights: bool = False
    inference_mode: bool = False  # in place of `no_grad`
    one_token: bool = False  # a few rows, each in a call of its own
    methods: bool = False  # `route`, `encode`, `decode` and `features`, in place of `forward`


# The first path of a group computes all that the others do, so one float64 run of it serves them all.
GROUPS = (
    (
        Path("", training=True, details=True, grad_x=True, grad_weights=True),
        Path("constant x", training=True, details=True, grad_weights=True),
        Path("no_grad", training=True, details=True),
        Path("evaluation", details=True),
        Path("inference"),
        Path("inference_mode", inference_mode=True),
    ),
    (
        Path("no details", training=True, grad_x=True, grad_weights=True),
        Path("eval mode", grad_x=True, grad_weights=True),
        Path("frozen", grad_x=True),
    ),
    (
        Path("one token", training=True, details=True, grad_x=True, grad_weights=True, one_token=True),
        Path("one token, inference", one_token=True),
    ),
    (Path("methods", methods=True),),
)


class Results(NamedTuple):
    """What a path computed, by name."""

    by_row: dict[str, Tensor]  # each [N, ...]
    summed: dict[str, Tensor]  # over the rows: the parameters' gradients, and the tracker's W


def _call_methods(layer: AtlasAutoencoder, batch: Batch) -> Results:
    x, mask = batch.x, batch.mask
    by_row = {"route": layer.route(x, mask).alpha}
    if layer.dictionary is not None:
        by_row["features"] = layer.features(x, mask)[0]
    if mask is not None:  # these two take no mask
        x = torch.where(mask[:, None], x, 0)
    by_row["encode"] = layer.encode(x, batch.chart)
    by_row["decode"] = layer.decode(by_row["encode"], batch.chart)
    if mask is not None:
        by_row |= {name: torch.where(mask[:, None], by_row[name], 0) for name in ("encode", "decode")}
    return Results(by_row, {})


def _call_forward(layer: AtlasAutoencoder, batch: Batch, path: Path) -> Results:
    x = batch.x.clone().requires_grad_(path.grad_x)
    laid_out = x.reshape(*batch.shape, layer.dim)
    mask = None if batch.mask is None else batch.mask.reshape(batch.shape)
    if path.details:
        output = layer(laid_out, mask, return_details=True)
        outputs = {name: getattr(output, name) for name in ("x_hat", "chart_error", "entropy", "alpha")}
    else:
        outputs = {"x_hat": layer(laid_out, mask)}
    by_row = {name: tensor[None].flatten(0, len(batch.shape)) for name, tensor in outputs.items()}
    by_row[X_AFTERWARDS] = x

    inputs = {"x.grad": x} if path.grad_x else {}
    if path.grad_weights:
        inputs |= {f"{name}.grad": parameter for name, parameter in layer.named_parameters()}
    if not inputs:
        return Results(by_row, {})

    upstream = {"x_hat": batch.grad_x_hat, "chart_error": batch.grad_chart_error}
    upstream["entropy"] = batch.grad_entropy
    names = [name for name in upstream if name in by_row and by_row[name].requires_grad]
    with without_autocast(x.device):
        grads = torch.autograd.grad(
            [by_row[name] for name in names],
            list(inputs.values()),
            [upstream[name].to(by_row[name].dtype) for name in names],
            materialize_grads=True,
        )
    summed = dict(zip(inputs, grads, strict=True))
    if path.grad_x:
        by_row["x.grad"] = summed.pop("x.grad")
    return Results({name: tensor.detach() for name, tensor in by_row.items()}, summed)


def run(layer: AtlasAutoencoder, batch: Batch, path: Path) -> Results:
    """Take `path` through `layer`, which must be a copy: its mode, its flags and its tracker change."""
    layer.training = path.training  # a custom gate stays in eval mode, where it draws no dropout
    layer.requires_grad_(path.grad_weights or not path.grad_x)
    tracker = layer.overlap if path.training else None
    if tracker is not None:
        tracker.reset()
    torch.clear_autocast_cache()  # a weight that was cast under no_grad would get no gradient

    mode: Any = torch.inference_mode if path.inference_mode else torch.no_grad
    if path.grad_x or path.grad_weights:
        mode = torch.enable_grad
    pieces, summed = [], dict[str, Tensor]()
    with mode(), keeping_random_state(batch.x.device):
        for part in batch.single_rows() if path.one_token else [batch]:
            found = _call_methods(layer, part) if path.methods else _call_forward(layer, part, path)
            pieces.append(found.by_row)
            for name, tensor in found.summed.items():
                summed[name] = to_float64(summed[name]) + to_float64(tensor) if name in summed else tensor

    if tracker is not None:
        summed["overlap"] = tracker.compute()
    return Results({name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}, summed)

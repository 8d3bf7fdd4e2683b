"""The float64 results of a path, how far other results are from them, and how far they may be."""

import math

import torch
from torch import Tensor

from fastatlas._torch import autocast_dtype, float64_device, to_float64
from fastatlas.checking import paths
from fastatlas.checking.inputs import copy_of
from fastatlas.checking.paths import Batch, Path, Results
from fastatlas.layer import AtlasAutoencoder

_FROM_THE_GATE = ("alpha", "entropy", "overlap", "route")  # as accurate as float32, whatever the dtype
# In 16 bits, one wrong row among thousands is lost in the rounding of the others. So these are also
# judged by their worst row.
WORST_ROWS = {"x_hat": "x_hat's worst row", "x.grad": "x.grad's worst row"}
_LOSS_SCALES = (1, 2**-4, 2**-8, 2**-12)  # tried in turn
_LARGEST_GRADIENT = torch.finfo(torch.float16).max / 8  # leaves room for the other paths' gradients


def _relative_error(found: Tensor, exact: Tensor, mask: Tensor | None = None) -> float:
    """The absolute error where the exact value is all zeros. A masked row must have no error at all."""
    wide = to_float64(found)
    if mask is not None:
        mask = mask.to(exact.device)
        expected = exact[~mask].to(found.dtype).double()
        if not wide[~mask].isclose(expected, rtol=0, atol=0, equal_nan=True).all():
            return math.inf
        wide, exact = wide[mask], exact[mask]
    return float((wide - exact).norm()) / (float(exact.norm()) or 1.0)


def _worst_row_error(found: Tensor, exact: Tensor, mask: Tensor | None) -> float:
    """Each row's error is relative to its own length, or to the mean length if that is more."""
    errors, lengths = (to_float64(found) - exact).norm(dim=1), exact.norm(dim=1)
    if mask is not None:
        mask = mask.to(exact.device)
        errors, lengths = errors[mask], lengths[mask]
    if not len(errors):
        return 0.0
    return float((errors / lengths.clamp(min=float(lengths.mean()) or 1.0)).max())


def without_overflow(layer: AtlasAutoencoder, batch: Batch) -> Batch:
    """`batch`, with its gradients scaled down until float16 holds the step's, as a `GradScaler` would."""
    if torch.float16 not in (batch.x.dtype, autocast_dtype(batch.x)):
        return batch
    plain = copy_of(layer, "reference")
    for scale in _LOSS_SCALES:
        scaled = batch.with_gradients_times(scale)
        step = paths.run(plain, scaled, paths.GROUPS[0][0])
        if all((tensor.abs() < _LARGEST_GRADIENT).all() for tensor in step.summed.values()):
            break
    return scaled


class Truth:
    """The float64 results of one path on one batch, and how far plain PyTorch is from them."""

    def __init__(self, layer: AtlasAutoencoder, batch: Batch, path: Path, seed: int = 0) -> None:
        self.batch = batch.tokens(seed) if path.one_token else batch
        path = path._replace(one_token=False)  # the reference runs the same code for any number of rows
        wide = copy_of(layer, "reference").to(float64_device(batch.x.device)).double()
        self._exact = paths.run(wide, self.batch.in_float64(), path)
        plain = paths.run(copy_of(layer, "reference"), self.batch, path)
        self._layouts = {name: (tensor.shape, tensor.dtype) for name, tensor in plain.by_row.items()}
        self.plain_errors = self._errors(plain)

    def _errors(self, found: Results) -> dict[str, float]:
        """A result whose shape or dtype is not plain PyTorch's has an infinite error."""
        errors, mask = {}, self.batch.mask
        for name, rows in found.by_row.items():
            if (rows.shape, rows.dtype) != self._layouts[name]:
                errors[name] = math.inf
                continue
            errors[name] = _relative_error(rows, self._exact.by_row[name], mask)
            if name in WORST_ROWS:
                errors[WORST_ROWS[name]] = _worst_row_error(rows, self._exact.by_row[name], mask)
        for name, sums in found.summed.items():
            errors[name] = _relative_error(sums, self._exact.summed[name])
        return errors

    def errors_of(self, layer: AtlasAutoencoder, path: Path) -> dict[str, float]:
        return self._errors(paths.run(layer, self.batch, path))

    def bound(self, name: str) -> float:
        """Twice plain PyTorch's error. That may be 0 by luck, so rounding is allowed for besides."""
        x, plain = self.batch.x, self.plain_errors[name]
        two_roundings = 2 * torch.finfo(torch.float32 if name in _FROM_THE_GATE else autocast_dtype(x)).eps
        longest_sum = math.sqrt(max(x.shape)) * torch.finfo(torch.float32).eps
        return 2 * (plain if math.isfinite(plain) else 0) + max(two_roundings, longest_sum)

    def past_the_bound(self, errors: dict[str, float]) -> set[str]:
        """NaN and infinity are past it, unless plain PyTorch gives them too."""
        return {
            name
            for name, error in errors.items()
            if not error <= self.bound(name)
            and (math.isfinite(error) or math.isfinite(self.plain_errors[name]))
        }

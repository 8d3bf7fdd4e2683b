"""How far the kernels are from the float64 reference, on a user's own layer and batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastatlas.checking import paths
from fastatlas.checking.inputs import checked_rows, copy_of, require_finite_rows
from fastatlas.checking.paths import Batch, Path
from fastatlas.checking.truth import WORST_ROWS, Truth, without_overflow
from fastatlas.layer import AtlasAutoencoder
from fastatlas.ops import dispatch

# An error can pass its bound by chance: one rounding may flip a ReLU or a top-k choice in the kernels, and
# not in plain PyTorch. So it must also pass it on this many nudged copies of the rows, which round
# differently. With fewer, chance would fail a right kernel more often. A wrong one takes longer with more.
_N_CONFIRMATIONS = 10
_ONLY_IN_FAILURES = (paths.X_AFTERWARDS, *WORST_ROWS.values())  # quantities that the table leaves out


class NoKernelRan(AssertionError):
    """The layer runs in plain PyTorch, so there was no kernel to check."""


@dataclass(frozen=True)
class ParityReport:
    """What `check_parity` returns. It prints as a table, with a column for each backend.

    Attributes:
        errors: `errors[backend][quantity]` is `|ours - exact| / |exact|` in the 2-norm, where `exact` is the
            reference in float64. A training step's quantities are `x_hat`, `chart_error`, `entropy`, `alpha`,
            `x.grad`, each parameter's `.grad` and, with a tracker, `overlap`. Those of any other way of
            calling the layer start with its name, as in `inference: x_hat`.
        skipped: for each backend that cannot run this layer here, the reason.
        failures: a sentence for each quantity that a backend gets wrong. It is empty if the kernels are
            right.

    Example:
        >>> layer, x = fastatlas.AtlasAutoencoder(dim=16, n_charts=4, chart_dim=2), torch.randn(100, 16)
        >>> layer.initialize(x)
        >>> report = fastatlas.check_parity(layer, x)
        >>> report.errors["reference"]["enc_weight.grad"] < 1e-3
        True
    """

    errors: dict[str, dict[str, float]]
    skipped: dict[str, str]
    failures: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        quantities = max((list(errors) for errors in self.errors.values()), key=len, default=[])
        width = max(map(len, quantities), default=0)
        lines = [" " * width + "".join(f"{backend:>11}" for backend in self.errors)]
        for quantity in quantities:
            column_errors = (errors.get(quantity) for errors in self.errors.values())
            cells = "".join(" " * 11 if error is None else f"{error:11.1e}" for error in column_errors)
            lines.append(f"{quantity:<{width}}{cells}")
        return "\n".join([*lines, *self.skipped.values(), *self.failures])


def _confirmed(
    copied: AtlasAutoencoder, batch: Batch, first: Path, suspects: dict[Path, set[str]]
) -> dict[Path, set[str]]:
    """The quantities of each path that stay past their bound when the rows are nudged."""
    for seed in range(1, _N_CONFIRMATIONS + 1):
        suspects = {path: names for path, names in suspects.items() if names}
        if not suspects:
            break
        truth = Truth(copied, batch.nudged(copied.centre, seed), first, seed)
        suspects = {
            path: names & truth.past_the_bound(truth.errors_of(copied, path))
            for path, names in suspects.items()
        }
    return suspects


def _label(path: Path, name: str) -> str:
    return f"{path.name}: {name}" if path.name else name


def _listed(path: Path, errors: dict[str, float]) -> dict[str, float]:
    return {_label(path, name): error for name, error in errors.items() if name not in _ONLY_IN_FAILURES}


def _check_group(
    report: ParityReport,
    backend: str,
    copied: AtlasAutoencoder,
    batch: Batch,
    group: Sequence[Path],
    truth: Truth,
) -> None:
    """Add one backend's errors on a group of paths to `report`, and its failures."""
    errors = {path: truth.errors_of(copied, path) for path in group}
    suspects = {path: truth.past_the_bound(errors[path]) for path in group}
    confirmed = _confirmed(copied, batch, group[0], suspects)

    for path in group:
        report.errors[backend] |= _listed(path, errors[path])
        report.errors["reference"] |= _listed(path, {name: truth.plain_errors[name] for name in errors[path]})

        # The kernels repeat bit for bit. A miss that the same rows don't repeat is a race, and no rounding.
        again = truth.errors_of(copied, path) if suspects[path] else errors[path]
        failed = set(confirmed.get(path, ()))
        for name in suspects[path]:
            error = errors[path][name]
            is_erratic = not math.isclose(error, again.get(name, math.inf), abs_tol=truth.bound(name))
            if is_erratic or not math.isfinite(error):
                failed.add(name)
        failed -= {worst_row for name, worst_row in WORST_ROWS.items() if name in failed}  # said already
        report.failures.extend(
            f'{_label(path, name)} on "{backend}" is off by {error:.1e}. '
            f"Its bound is {truth.bound(name):.1e}, "
            f"and plain PyTorch is off by {truth.plain_errors[name]:.1e}."
            for name, error in errors[path].items()
            if name in failed
        )


def _obstacle(copied: AtlasAutoencoder, batch: Batch) -> str | None:
    """Why the layer's named backend cannot run it, or None. Such a backend runs or raises."""
    try:
        paths.run(copied, batch.part(slice(0)), Path("", training=True, details=True))
    except RuntimeError as error:
        if not str(error).endswith(dispatch.ADVICE):
            raise
        return str(error).removesuffix(dispatch.ADVICE)
    return None


def _own_kernels(layer: AtlasAutoencoder, x: Tensor) -> str:
    """The backend that `layer` asks for on x's device."""
    if layer.backend == "auto":
        return "triton" if x.is_cuda else "cpu"
    return layer.backend


@torch.inference_mode(False)
def _compare(layer: AtlasAutoencoder, x: Tensor, mask: Tensor | None, kernels: Sequence[str]) -> ParityReport:
    """`check_parity`, for the backends in `kernels`."""
    batch = without_overflow(layer, Batch.of(layer, x, mask))
    copies, skipped = {}, {}
    for backend in kernels:
        copied = copy_of(layer, backend)
        if obstacle := _obstacle(copied, batch):
            skipped[backend] = obstacle
            continue
        if backend == _own_kernels(layer, x):
            copied.backend = layer.backend  # "auto" may take a quicker path than the named backend does
        copies[backend] = copied

    report = ParityReport({backend: {} for backend in (*copies, "reference")}, skipped)
    for group in paths.GROUPS:
        truth = Truth(layer, batch, group[0])
        report.errors["reference"] |= _listed(group[0], truth.plain_errors)
        for backend, copied in copies.items():
            # Triton's interpreter takes seconds for a call. Unless the layer asks for it, it runs one step.
            is_brief = backend == "triton" and x.is_cpu and layer.backend != "triton"
            chosen = [path for path in group if not (is_brief and path.name)]
            if chosen:
                _check_group(report, backend, copied, batch, chosen, truth)
    return report


def check_parity(layer: AtlasAutoencoder, x: Tensor, mask: Tensor | None = None) -> ParityReport:
    """Measure how far each backend's results are from float64, on your layer and your rows.

    Different calls reach different kernels, so it compares several ways of calling the layer. They are
    training steps and inference, with and without gradients, on all rows and on single ones, and the methods
    `route`, `features`, `encode` and `decode`.

    Every backend that can run here does so, in the layer's dtype, and under autocast if that is on. The
    "reference" backend is plain PyTorch at that precision, so it shows what rounding alone costs. It works on
    copies: the layer, its gradients, its tracker and torch's random state stay as they are.

    Args:
        layer: the `AtlasAutoencoder` to check.
        x: the rows, `[..., D]`. Give as many as a real batch has, since their number selects the kernels.
        mask: `[...]`, true for the rows that count.

    Returns:
        A `ParityReport`, which prints as a table.

    Example:
        >>> layer, x = fastatlas.AtlasAutoencoder(dim=16, n_charts=4, chart_dim=2), torch.randn(100, 16)
        >>> layer.initialize(x)
        >>> report = fastatlas.check_parity(layer, x)
        >>> report.errors["reference"]["x_hat"] < 1e-5, report.failures
        (True, [])
    """
    return _compare(layer, x, mask, ("triton", "cpu"))


def assert_parity(layer: AtlasAutoencoder, x: Tensor, mask: Tensor | None = None) -> None:
    """Assert that the kernels which a layer uses on your rows are as accurate as plain PyTorch.

    It makes the comparisons of `check_parity`, for the layer's own backend. Each output and each gradient may
    be twice as far from float64 as plain PyTorch's is in the same dtype, plus an allowance for rounding.

    Call it under autocast to check that. It works on copies: the layer, its gradients, its tracker and
    torch's random state stay as they are.

    Args:
        layer: the `AtlasAutoencoder` to check.
        x: the rows, `[..., D]`. Those that count must be finite. Give as many as a real batch has, since
            their number selects the kernels.
        mask: `[...]`, true for the rows that count.

    Raises:
        AssertionError: if a quantity is past its bound, with the name of each. Also if no kernel ran, with
            the reason: the backend is "reference", the dtype is float64, the layer is past a size limit, or
            the kernels are not installed.
        ValueError: if a result is NaN or infinite in plain PyTorch too.

    Example:
        >>> layer, x = fastatlas.AtlasAutoencoder(dim=16, n_charts=4, chart_dim=2), torch.randn(100, 16)
        >>> layer.initialize(x)
        >>> fastatlas.assert_parity(layer, x)
    """
    __tracebackhide__ = True  # pytest then shows the user's own line
    require_finite_rows(*checked_rows(layer, x, mask))
    kernels = _own_kernels(layer, x)
    if kernels == "reference":
        raise NoKernelRan('No kernel ran: the layer has backend="reference".')
    report = _compare(layer, x, mask, [kernels])
    if report.skipped:
        raise NoKernelRan(f"No kernel ran: {report.skipped[kernels]}")
    if report.failures:
        raise AssertionError("\n  ".join(["The kernels disagree with float64:", *report.failures]))
    if unjudged := [name for name, error in report.errors[kernels].items() if not math.isfinite(error)]:
        raise ValueError(
            f"{unjudged[0]} is NaN or infinite in plain PyTorch too, so the kernels cannot be judged on it. "
            "Check that the layer's weights are finite, or give smaller rows or a wider dtype."
        )

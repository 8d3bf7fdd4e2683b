"""What only a GPU can show: the compiled kernels' values, and offsets past 2^31."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

import torch

from benchmarks.gpu.cases import (
    DTYPES,
    SHAPES,
    Case,
    check_mix,
    check_overlap,
    make_inputs,
    overlap_step,
    reference_overlap_step,
    reference_step,
    relative_error,
    step,
)
from benchmarks.gpu.runner import Part
from fastatlas_kernels.interface import Weights
from fastatlas_kernels.triton import config

# Every path through the launchers, on shapes that fit no tile.
RAGGED = {
    "one launch": Case(16500, 144, 7, 16),
    "split": Case(300, 770, 7, 12),
    "few rows": Case(13, 528, 6, 16),
    "d 48": Case(130, 144, 5, 48, relu=False),
    "d 128": Case(70, 144, 3, 128),
    "small": Case(1001, 3, 37, 2),
    "routed": Case(501, 200, 40, 16, top_k=3),
}
PAST_INT32 = {
    "N D": Case(2**19 + 70, 4096, 2, 16, with_error=True),
    "N m d, and 65,536 row tiles": Case(2**23 + 70, 16, 16, 16, with_error=True),
    "m d D": Case(70, 16384, 1040, 128),
    "N m, small": Case(2**26 + 70, 3, 32, 1),
    "N D, routed": Case(2**19 + 70, 4096, 4, 16, top_k=2),
    "m d D, routed": Case(70, 16384, 1040, 128, top_k=2),
}
SWITCHES: dict[str, dict[str, dict[str, object]]] = {
    "backward once": {"backward_once": {"chosen": True}},
    "backward twice": {"backward_once": {"chosen": False}},
}
_TAIL_ROWS = 64


def sized(case: Case, rehearse: bool) -> Case:
    """The case or, for a rehearsal, one like it that the interpreter can run."""
    if not rehearse:
        return case
    return replace(
        case,
        n_rows=min(case.n_rows, 40),
        dim=min(case.dim, 32),
        n_charts=min(case.n_charts, 4),
        top_k=case.top_k and 2,
    )


def parity(case: Case, device: str) -> dict[str, float]:
    inputs = make_inputs(case, device)
    first, second = step(inputs), step(inputs)
    for name in first:
        assert torch.equal(first[name], second[name]), f"{name} differs between two runs"
    return check_mix(inputs, first)


def tf32_parity(case: Case, device: str) -> dict[str, float]:
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        inputs = make_inputs(case, device)
        truth = reference_step(inputs, torch.float64)
        errors = {name: relative_error(value, truth[name]) for name, value in step(inputs).items()}
    finally:
        torch.backends.cuda.matmul.fp32_precision = "ieee"
    # A dot cuts both operands to 10 bits, and the encoder's gradients pass through two dots.
    assert all(error <= 4 * 2**-10 for error in errors.values()), errors
    return errors


def overlap_parity(n_rows: int, n_charts: int, device: str) -> dict[str, float]:
    torch.manual_seed(0)
    alpha = torch.randn(n_rows, n_charts, device=device).mul(40).softmax(-1)  # with ties, at zero
    return check_overlap(alpha, torch.randn(n_charts, n_charts, device=device))


def tail_parity(case: Case, n_tail_charts: int, device: str) -> dict[str, float]:
    """Parity on all rows, where float64 can't hold the weights: only the last charts have any weight."""
    inputs, skipped = make_inputs(case, device), max(0, case.n_charts - n_tail_charts)
    columns = slice(skipped if inputs.charts is None else 0, None)
    inputs.alpha[:, : columns.start] = 0
    if inputs.charts is not None:
        inputs.charts.remainder_(case.n_charts - skipped).add_(skipped)
    tail = inputs._replace(
        alpha=inputs.alpha[:, columns],
        charts=None if inputs.charts is None else inputs.charts - skipped,
        weights=Weights(*(weight[skipped:] for weight in inputs.weights)),
    )
    whole = slice(None)
    cuts: list[slice | tuple[slice, slice]] = [
        whole,
        whole,
        whole,
        (whole, columns),
        *[slice(skipped, None)] * 4,
    ]
    return check_mix(
        tail, {name: value[cut] for (name, value), cut in zip(step(inputs).items(), cuts, strict=True)}
    )


def overlap_tail_parity(n_rows: int, device: str) -> dict[str, float]:
    alpha, grad = torch.zeros(n_rows, 32, device=device), torch.randn(32, 32, device=device)
    tail = alpha[-_TAIL_ROWS:].uniform_()
    ours, truth = overlap_step(alpha, grad), reference_overlap_step(tail, grad, torch.float64)
    ours["grad_alpha"] = ours["grad_alpha"][-_TAIL_ROWS:]
    errors = {name: relative_error(value, truth[name]) for name, value in ours.items()}
    assert all(error <= _TAIL_ROWS * torch.finfo().eps for error in errors.values()), errors
    return errors


def switched_tiles(case: Case, entries: dict[str, dict[str, object]]) -> AbstractContextManager[None]:
    half = case.dtype != "float32"
    keys = {kernel: config.full_key(kernel, half, case.chart_dim, case.with_error) for kernel in entries}
    arch = config.architecture()
    return config.using_tiles(
        {key: config.look_up(arch, key)._replace(**entries[kernel]) for kernel, key in keys.items()}
    )


def switched(case: Case, entries: dict[str, dict[str, object]], device: str) -> dict[str, float]:
    """Parity of a form that the table may leave off."""
    with switched_tiles(case, entries):
        return parity(case, device)


def run_parity(part: Part) -> None:
    tasks: dict[str, Callable[[], object]] = {}
    for with_error in (True,) if part.rehearse else (True, False):
        suffix = ", chart error" * with_error
        for name, case in RAGGED.items():
            for dtype in DTYPES:
                variant = sized(replace(case, dtype=dtype, with_error=with_error), part.rehearse)
                tasks[f"{name}, {dtype}{suffix}"] = partial(parity, variant, part.device)
        for name, case in SHAPES.items():
            variant = sized(replace(case, with_error=with_error), part.rehearse)
            tasks[name + suffix] = partial(parity, variant, part.device)
        for name, entries in SWITCHES.items():
            variant = sized(Case(16500, 144, 8, 16, with_error=with_error), part.rehearse)
            tasks[name + suffix] = partial(switched, variant, entries, part.device)
    for name in ("one launch", "routed"):
        variant = sized(replace(RAGGED[name], dtype="float32", with_error=True), part.rehearse)
        tasks[f"{name}, tf32"] = partial(tf32_parity, variant, part.device)
    for n_rows, n_charts in ((70, 37),) if part.rehearse else ((1, 1), (20001, 37), (300, 300)):
        tasks[f"overlap {n_rows} x {n_charts}"] = partial(overlap_parity, n_rows, n_charts, part.device)
    part.run(tasks)


def run_offsets(part: Part) -> None:
    tasks = {
        name: partial(tail_parity, sized(case, part.rehearse), 2, part.device)
        for name, case in PAST_INT32.items()
    }
    tasks["N m, overlap"] = partial(overlap_tail_parity, 100 if part.rehearse else 2**26 + 70, part.device)
    # The largest case holds six [N, D] tensors of 4 GiB.
    part.run(tasks, 1 if part.rehearse else torch.cuda.get_device_properties().total_memory // (32 << 30))

"""What only a GPU can show: the compiled kernels' values, offsets past 2^31, and CUDA-graph capture."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu.cases import (
    DTYPES,
    SHAPES,
    Case,
    Inputs,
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
from fastatlas import ops
from fastatlas_kernels.interface import Weights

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
_TAIL_ROWS = 64


def sized(case: Case, rehearse: bool) -> Case:
    """The case or, for a rehearsal, one like it that the interpreter can run."""
    if not rehearse:
        return case
    return replace(case, n_rows=min(case.n_rows, 40), dim=min(case.dim, 32), n_charts=min(case.n_charts, 3))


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
    """Parity on a case too large for the reference: only its last rows and charts are given any weight."""
    inputs = make_inputs(case, device)
    rows, skipped = slice(-_TAIL_ROWS, None), max(0, case.n_charts - n_tail_charts)
    columns = slice(skipped if inputs.charts is None else 0, None)
    inputs.alpha[:, : columns.start] = 0
    inputs.alpha[:-_TAIL_ROWS] = 0
    if inputs.charts is not None:
        inputs.charts[rows] = skipped + inputs.charts[rows] % (case.n_charts - skipped)
    tail = Inputs(
        inputs.x[rows],
        inputs.alpha[rows, columns],
        None if inputs.charts is None else inputs.charts[rows] - skipped,
        Weights(*(weight[skipped:] for weight in inputs.weights)),
        inputs.grad_x_hat[rows],
        None if inputs.grad_error is None else inputs.grad_error[rows],
        inputs.relu,
    )
    cuts: list[slice | tuple[slice, slice]] = [rows, rows, rows, (rows, columns), *[slice(skipped, None)] * 4]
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


def _public_step(inputs: Inputs) -> list[Tensor]:
    x, alpha, *weights = leaves = [
        t.detach().requires_grad_() for t in (inputs.x, inputs.alpha, *inputs.weights)
    ]
    if inputs.charts is None:
        x_hat, error = ops.atlas_mix_with_error(x, alpha, *weights, backend="triton")
    else:
        x_hat, error = ops.routed_mix_with_error(x, alpha, inputs.charts, *weights, backend="triton")
    loss = (x_hat * inputs.grad_x_hat).sum() + error.sum() + ops.overlap(alpha, backend="triton").sum()
    return [x_hat.detach(), error.detach(), *torch.autograd.grad(loss, leaves)]


def _capture(run: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = run()

    def replay() -> list[Tensor]:
        graph.replay()
        return outputs

    return replay


def graph_replay(case: Case, device: str) -> None:
    """Capture fails on a host synchronisation, and a replay on other data shows anything baked in."""
    inputs, other = make_inputs(case, device), make_inputs(case, device, seed=1)
    run = partial(_public_step, inputs)
    replay = _capture(run) if device == "cuda" else run
    for old, new in zip((*inputs[:3], *inputs.weights), (*other[:3], *other.weights), strict=True):
        if old is not None and new is not None:
            old.copy_(new)
    for replayed, eager in zip(replay(), run(), strict=True):
        assert torch.equal(replayed, eager), "the replay differs from an eager step"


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
            tasks[name + suffix] = partial(tail_parity, variant, 64, part.device)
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


def run_graphs(part: Part) -> None:
    names = ("one launch", "split", "few rows", "small", "routed")
    part.run({name: partial(graph_replay, sized(RAGGED[name], part.rehearse), part.device) for name in names})

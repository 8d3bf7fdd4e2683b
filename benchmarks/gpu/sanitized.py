"""The program that compute-sanitizer watches: one step down each path, with no reference beside it."""

import sys
from dataclasses import replace

import torch

from benchmarks.gpu.runner import use_interpreter


def main(rehearse: bool) -> None:
    if rehearse:
        use_interpreter()
    from benchmarks.gpu.cases import framed_step, make_inputs, overlap_step, step
    from benchmarks.gpu.checks import RAGGED, sized

    for name, case in RAGGED.items():
        inputs = make_inputs(sized(replace(case, with_error=True), rehearse), "cpu" if rehearse else "cuda")
        framed_step(inputs, masked=True, parameters=torch.float32)
        if name in ("split", "routed"):
            framed_step(inputs, masked=True, curved=True)
        if inputs.charts is not None:
            inputs.charts[: len(inputs.charts) // 2] = 1  # a chart of many runs
            inputs.charts[-1], inputs.charts[-2] = -1, 2**40
        if name == "small":
            overlap_step(inputs.alpha, inputs.alpha.new_ones(inputs.alpha.shape[1], inputs.alpha.shape[1]))
        print(name, step(inputs)["x_hat"][0, 0].item(), flush=True)  # item() waits for the kernels


if __name__ == "__main__":
    main("--rehearse" in sys.argv)

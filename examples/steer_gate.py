"""Steer a gate until its nerve has the Betti numbers you ask for.

    python -m examples.steer_gate

The only loss is the squared distance of `soft_betti` from the target. Its gradient passes through the overlap
matrix and the fused overlap kernel to the gate's weights. The result is judged by the exact `Nerve`.

Steering changes the cover and not the data: the rows lie on a circle, whatever the target.
"""

import math

import torch
from torch import Tensor, nn

from fastatlas import Nerve, ops, soft_betti

N_CHARTS = 12
TAU = 0.01
# Warm at first, so that distant overlaps get a gradient; cold at last, so that fractions cannot add up to
# the target.
FIRST_TEMPERATURE, LAST_TEMPERATURE = 0.3, 0.03


def circle(n_rows: int) -> Tensor:
    angle = torch.rand(n_rows) * 2 * math.pi
    return torch.stack([angle.cos(), angle.sin()], dim=1)


def random_gate() -> nn.Linear:
    gate = nn.Linear(2, N_CHARTS)
    # At nn.Linear's own scale the gate is so soft that no threshold shows a loop, and b1 has no gradient.
    nn.init.normal_(gate.weight, std=2.0)
    return gate


def steer(gate: nn.Module, rows: Tensor, target: tuple[int, int], steps: int = 150) -> Nerve:
    """Train `gate` toward the target (b0, b1), and return its nerve."""
    optimizer = torch.optim.Adam(gate.parameters(), lr=0.05)
    for step in range(steps + 1):
        W = ops.overlap(gate(rows).softmax(-1))
        temperature = FIRST_TEMPERATURE * (LAST_TEMPERATURE / FIRST_TEMPERATURE) ** (step / steps)
        soft = soft_betti(W, TAU, temperature=temperature)
        if step % (steps // 5) == 0:
            print(f"  step {step:3}: soft ({soft[0]:.2f}, {soft[1]:.2f}), exact {Nerve(W, TAU).betti()}")
        optimizer.zero_grad()
        (soft - torch.tensor(target)).square().sum().backward()
        optimizer.step()
    return Nerve(W, TAU)


def main() -> None:
    torch.manual_seed(0)
    rows, gate = circle(256), random_gate()
    for target in ((1, 1), (2, 0)):
        print(f"Steering to {target}:")
        nerve = steer(gate, rows, target)
        print(f"  reached {nerve.betti()}, with loops {nerve.loops()}")


if __name__ == "__main__":
    main()

"""Moving distilgpt2's months through a chart's coordinates, beside the difference of means.

    python -m benchmarks.analysis.steering [--folder FOLDER]

A prompt lists three months in a row. Each of them is moved on by 3 or by 6 months, and the move has worked if
the model's likeliest next token is the month after the new three.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import fastatlas
from benchmarks.analysis.records import record
from examples.calendar_setup import MONTHS, Calendar, means
from examples.distilgpt2_setup import MODULE

PROMPT = "The shop is open in {}, {}, {},"
SHIFTS = (3, 6)
CHART_DIMS = (4, 8, 16, 32)
LISTED = (torch.arange(12)[:, None] + torch.arange(3)) % 12  # [prompt, place]

Move = Callable[[Tensor, Tensor, Tensor], Tensor]  # rows, their months, and the months to go to


@torch.no_grad()
def successes(calendar: Calendar, layer: fastatlas.AtlasAutoencoder, move: Move, shift: int) -> int:
    prompts = [PROMPT.format(*(MONTHS[month] for month in months)) for months in LISTED]
    ids, months = torch.tensor(calendar.tokenizer(prompts).input_ids), calendar.token_ids(MONTHS)

    def edit(rows: Tensor) -> Tensor:
        return move(rows, LISTED.flatten(), (LISTED.flatten() + shift) % 12)

    with fastatlas.attach(
        calendar.model, MODULE, layer, mode="edit", edit=edit, mask=lambda ids: torch.isin(ids, months)
    ):
        answers = calendar.model(ids).logits[:, -1].argmax(-1)
    return int((answers == months[(LISTED[:, -1] + 1 + shift) % 12]).sum())


def through_a_chart(layer: fastatlas.AtlasAutoencoder, rows: Tensor, months: Tensor) -> Move:
    chart = int(layer.route(rows).main.mode().values)
    centres = means(layer.encode(rows, chart), months)
    return lambda x, old, new: layer.steer(x, chart, layer.encode(x, chart) + centres[new] - centres[old])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keep the activations here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        calendar = Calendar(options.folder or Path(scratch))
        rows, months = calendar.rows_of(MONTHS, calendar.cache)
        layers = [calendar.atlas(chart_dim) for chart_dim in CHART_DIMS]
    centres = means(rows, months)
    moves: dict[str, Move] = {
        "no edit": lambda x, old, new: x,
        **{f"`steer`, `chart_dim={one.chart_dim}`": through_a_chart(one, rows, months) for one in layers},
        "difference of means, in all 768 dimensions": lambda x, old, new: x + centres[new] - centres[old],
    }
    lines = [
        [name, *(f"{successes(calendar, layers[0], move, shift)} of 12" for shift in (0, *SHIFTS))]
        for name, move in moves.items()
    ]
    record("steering", ["Method", "Not moved", *(f"By {shift} months" for shift in SHIFTS)], lines)


if __name__ == "__main__":
    main()

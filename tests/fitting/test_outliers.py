"""`outliers` names rows that the user can find, or is None."""

import numpy as np
import pytest
import torch
from torch.utils import data

from benchmarks.topology.shapes import SHAPES, cloud
from fastatlas import fit

ROWS = torch.from_numpy(cloud(SHAPES["circle"], 0, rows=600, dim=3))
STRAYS = [0, 1, 2, 304, 598]
ROWS[STRAYS] = torch.tensor([[9.0, 0, 0], [0, -9, 0], [0, 0, 9], [-9, 9, 0], [9, 9, 9]])
DATASET = data.TensorDataset(ROWS)
UNEVEN = ROWS.split([10, 30] * 15)


def quick(rows):
    return fit(rows, 1, steps=0, progress=False)


def in_batches(dataset):
    return data.BatchSampler(data.RandomSampler(dataset), 64, drop_last=False)


class Passes(data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make().split(100))


SOURCES = {
    "shuffled": lambda: data.DataLoader(DATASET, 64, shuffle=True),
    "own generator": lambda: data.DataLoader(ROWS, 64, shuffle=True, generator=torch.Generator()),
    "a subset": lambda: data.DataLoader(DATASET, 64, sampler=data.SubsetRandomSampler(range(0, 600, 2))),
    "with repeats": lambda: data.DataLoader(DATASET, 64, sampler=[*range(599, -1, -1), 304, 304]),
    "batch sampler": lambda: data.DataLoader(DATASET, batch_sampler=in_batches(DATASET)),
    "batches as indices": lambda: data.DataLoader(DATASET, None, sampler=in_batches(DATASET)),
    "sequences": lambda: data.DataLoader(ROWS.view(60, 10, 3), batch_sampler=in_batches(range(60))),
    "uneven sequences": lambda: data.DataLoader(UNEVEN, 4, shuffle=True, collate_fn=torch.cat),
    "uneven batches": lambda: data.DataLoader(UNEVEN, None, shuffle=True),
    "a fixed stream": lambda: data.DataLoader(Passes(lambda: ROWS), None),
    "fresh noise": lambda: Passes(lambda: ROWS + 0.01 * torch.randn_like(ROWS)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_positions_are_the_data_sets_own(source):
    result = quick(SOURCES[source]())
    strays = {row for row in STRAYS if source != "a subset" or row % 2 == 0}
    assert strays <= set(result.outliers.tolist())
    assert result.n_outliers == len(result.outliers) < 12
    assert (np.diff(result.outliers) > 0).all()


def test_a_loaders_shuffle_does_not_change_the_fit():
    assert quick(SOURCES["shuffled"]()).unexplained_variance == quick(ROWS).unexplained_variance


RNG = np.random.default_rng(0)
UNTRACEABLE = {
    "torch's random state": Passes(lambda: ROWS[torch.randperm(600)]),
    "its own random state": Passes(lambda: ROWS[RNG.permutation(600)]),
    "within a buffer": Passes(lambda: ROWS.view(30, 20, 3)[:, torch.randperm(20)].flatten(0, 1)),
    "some uneven sequences": data.DataLoader(UNEVEN, 4, sampler=range(1, 30), collate_fn=torch.cat),
}


@pytest.mark.parametrize("source", UNTRACEABLE)
def test_positions_that_would_name_other_rows_are_withheld(source):
    result = quick(UNTRACEABLE[source])
    assert result.outliers is None and result.n_outliers >= 2
    assert "`outliers` is None" in " ".join(result.topology.warnings)
    assert result.topology.betti == (1, 1, 0)

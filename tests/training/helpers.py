import contextlib
from unittest import mock

import pytest
import torch

import fastatlas

DIM = 5
SMALL = {"batch_size": 32, "buffer_rows": 256, "sample_rows": 256, "revive_every": 7, "progress": False}


def circle(n_rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    angle = 2 * torch.pi * torch.rand(n_rows, generator=generator)
    plane = torch.nn.functional.pad(torch.stack([angle.cos(), angle.sin()], 1), (0, DIM - 2))
    return plane + 0.02 * torch.randn(n_rows, DIM, generator=generator) + 3


def blank(**options):
    """With everything that has state: routing, features and a tracker."""
    torch.manual_seed(0)
    options = {"top_k": 2, "n_features": 16, "feature_k": 2, "track_overlap": True, **options}
    if options.get("gate") == "dropout":
        options["gate"] = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(DIM, 12))
    return fastatlas.AtlasAutoencoder(DIM, 12, 1, **options)


def quick(layer, data, **options):
    return fastatlas.train(layer, data, **SMALL | options)


def same(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


class Crash(Exception):
    pass


def crash_at(step):
    def on_log(log):
        if log["step"] >= step:
            raise Crash

    return on_log


@contextlib.contextmanager
def file_size_limit(n_bytes):
    """The system refuses to write past this size, as it does on a full disk."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, before[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # an import would leave a truncated file
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)

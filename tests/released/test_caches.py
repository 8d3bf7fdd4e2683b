"""A cache that a release wrote opens whole, and can be extended."""

import shutil
from pathlib import Path

import pytest
import torch

from fastatlas import ActivationCache, cache_activations
from tests.released.write_cache import IDS, PROMPT_LENGTH, answers_only, build

saved_caches = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parent.glob("*/cache")), ids=lambda path: path.parent.name
)


def assert_holds(cache, ids):
    rows, token_ids, sequences, positions = (torch.cat(parts) for parts in zip(*cache.shards(), strict=True))
    assert torch.equal(token_ids, ids[:, PROMPT_LENGTH:].flatten())
    assert torch.equal(token_ids, ids[sequences, positions])
    assert torch.equal(rows, build()(token_ids))


@saved_caches
def test_it_opens(folder):
    assert_holds(ActivationCache(folder), IDS)


@saved_caches
def test_it_grows(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "cache")
    ids = torch.cat([IDS, IDS[:2] + 1])
    assert_holds(cache_activations(build(), "0", ids.split(2), tmp_path / "cache", mask=answers_only), ids)

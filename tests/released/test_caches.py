"""A cache that a release wrote opens whole, and can be extended."""

import shutil
from pathlib import Path

import pytest
import torch

from fastatlas import ActivationCache, AtlasAutoencoder, cache_activations, describe
from tests.released.write_cache import IDS, PROMPT_LENGTH, TEXTS, answers_only, build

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


@saved_caches
def test_another_model_is_refused(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "cache")
    model = build()
    model[0].weight[ord("k"), 0] += 1
    with pytest.raises(ValueError, match="other rows"):
        cache_activations(model, "0", IDS.split(2), tmp_path / "cache", mask=answers_only)


@saved_caches
def test_a_mask_that_hides_more_of_a_middle_batch_is_refused(folder, tmp_path):
    def mask(ids):
        return answers_only(ids) & (ids != IDS[3]).any(1, keepdim=True)

    shutil.copytree(folder, tmp_path / "cache")
    with pytest.raises(ValueError, match="Use another folder"):
        cache_activations(build(), "0", IDS.split(2), tmp_path / "cache", mask=mask)


@saved_caches
def test_its_masked_tokens_are_not_quoted(folder):
    class Letters:
        def decode(self, ids):
            return "".join(map(chr, ids))

    description = describe(AtlasAutoencoder(4, 3, 2), ActivationCache(folder), tokenizer=Letters())
    quoted = {"".join(example[:3]) for chart in description.charts for example in chart.examples}
    assert quoted and quoted <= {text[PROMPT_LENGTH:] for text in TEXTS}

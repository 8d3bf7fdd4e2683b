"""Write a cache as a release does: `python tests/released/write_cache.py COMMIT/cache`."""

import sys
from pathlib import Path

import torch
from torch import nn

import fastatlas

PROMPT_LENGTH = 6
TEXTS = [f"pw{1000 + 37 * n}{'abcd'[n % 4]} ok" for n in range(8)]
IDS = torch.tensor([[ord(letter) for letter in text] for text in TEXTS])


def build():
    """A model whose weights are exact on every processor."""
    weights = (torch.arange(128)[:, None] * torch.arange(3, 7) % 17 - 8) / 4
    return nn.Sequential(nn.Embedding.from_pretrained(weights))


def answers_only(ids):
    return (torch.arange(ids.shape[1]) >= PROMPT_LENGTH).expand_as(ids)


def main(folder):
    fastatlas.cache_activations(build(), "0", IDS.split(2), folder, mask=answers_only, shard_bytes=800)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

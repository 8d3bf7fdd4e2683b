"""What the weekdays example and the steering benchmark share: text with dates in it, and an atlas of it.

Python's documentation names few days and months, so model-written sentences that do are added to it.
"""

import itertools
import random
from pathlib import Path

import torch
import transformers
from torch import Tensor

import fastatlas
from examples.distilgpt2_setup import MODEL, MODULE, SEQUENCE_LENGTH, load_sequences

WEEKDAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
MONTHS = [
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
]
_EVENTS = (
    *("The council will meet", "She left the hospital", "Prices rose sharply", "Our flight was cancelled"),
    *("The museum reopens", "Police made two arrests", "He started his new job", "It rained heavily"),
    *("The team won again", "Tickets go on sale", "The report was published", "They got married"),
)
_UNSEEN_EVENTS = ("The bridge was closed", "My sister arrives", "Voting ends", "The factory caught fire")
_BEFORE_A_DAY = ("on", "last", "next", "early on", "by")
_BEFORE_A_MONTH = ("in", "last", "in late")
_PROSE_SEQUENCES, _BATCH = 128, 8
N_CHARTS, TOP_K, STEPS = 64, 2, 300


def _sentences(events: tuple[str, ...]) -> str:
    dates = [*itertools.product(_BEFORE_A_DAY, WEEKDAYS), *itertools.product(_BEFORE_A_MONTH, MONTHS)]
    sentences = [f"{event} {word} {name}." for event in events for word, name in dates]
    return " ".join(random.Random(0).sample(sentences, len(sentences)))


class Calendar:
    """distilgpt2, with its activations cached in `folder`: `cache` to train on, and `unseen` to judge by."""

    def __init__(self, folder: Path) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
        prose = load_sequences()[0][:_PROSE_SEQUENCES]
        self.cache = self._cached(torch.cat([prose, self._sequences(_EVENTS)]), folder / "train")
        self.unseen = self._cached(self._sequences(_UNSEEN_EVENTS), folder / "unseen")

    def _sequences(self, events: tuple[str, ...]) -> Tensor:
        ids = torch.tensor(self.tokenizer(_sentences(events), verbose=False).input_ids)
        return ids.unfold(0, SEQUENCE_LENGTH, SEQUENCE_LENGTH)

    def _cached(self, ids: Tensor, folder: Path) -> fastatlas.ActivationCache:
        batches, first = ids.split(_BATCH), fastatlas.after_first_token
        return fastatlas.cache_activations(self.model, MODULE, batches, folder, mask=first)

    def token_ids(self, names: list[str]) -> Tensor:
        return torch.tensor([self.tokenizer.encode(f" {name}") for name in names]).squeeze(1)

    def rows_of(self, names: list[str], cache: fastatlas.ActivationCache) -> tuple[Tensor, Tensor]:
        """The activations [n, D] of the tokens `names`, and each one's place in that list."""
        found = [(s.rows, (s.token_ids[:, None] == self.token_ids(names)).nonzero()) for s in cache.shards()]
        return torch.cat([rows[at[:, 0]] for rows, at in found]), torch.cat([at[:, 1] for _, at in found])

    def atlas(self, chart_dim: int) -> fastatlas.AtlasAutoencoder:
        """Trained on all the cache's rows, and never told their tokens."""
        layer = fastatlas.AtlasAutoencoder(
            self.cache.dim, N_CHARTS, chart_dim, top_k=TOP_K, decoder_activation="identity"
        )
        fastatlas.train(layer, self.cache, steps=STEPS)
        return layer.eval().requires_grad_(False)


def means(values: Tensor, labels: Tensor) -> Tensor:
    """The mean of `values` [n, ...] for each label."""
    return torch.stack([values[labels == label].mean(0) for label in range(int(labels.max()) + 1)])

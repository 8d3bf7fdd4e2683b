"""What the distilgpt2 example and benchmark share: the text, the activations and the measures.

The text is the English in Python's own documentation (`pydoc_data.topics`, by the Python Software
Foundation), so it differs a little between Python versions.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import transformers
from torch import Tensor, nn

import fastatlas

MODEL = "distilbert/distilgpt2"
MODULE = "transformer.h.2"
SEQUENCE_LENGTH, N_TRAIN, N_HELD_OUT, BATCH_SIZE = 128, 288, 32, 8


def load_sequences() -> tuple[Tensor, Tensor]:
    """Token ids to fit on, and to hold out."""
    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    text = "\n\n".join(dict.fromkeys(paragraphs))
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    sequences = tokens.unfold(0, SEQUENCE_LENGTH, SEQUENCE_LENGTH)
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    return sequences[order[:N_TRAIN]], sequences[order[N_TRAIN : N_TRAIN + N_HELD_OUT]]


def load_documents(*least_tokens: int) -> list[Tensor]:
    """Token ids [n, SEQUENCE_LENGTH] of sets that share no document: one of each size, and then the rest."""
    tokenizer, seen, documents = transformers.AutoTokenizer.from_pretrained(MODEL), set(), []
    for topic in sorted(topics.values(), key=len):  # long topics repeat short ones, which keep the text
        paragraphs = [" ".join(part.split()) for part in topic.split("\n\n")]
        fresh = [paragraph for paragraph in dict.fromkeys(paragraphs) if paragraph not in seen]
        seen.update(fresh)
        documents.append(tokenizer("".join(f"{part}\n\n" for part in fresh), verbose=False).input_ids)
    sets: list[list[int]] = [[]]
    for index in torch.randperm(len(documents), generator=torch.Generator().manual_seed(0)):
        if len(sets) <= len(least_tokens) and len(sets[-1]) >= least_tokens[len(sets) - 1]:
            sets.append([])
        sets[-1] += documents[index]
    return [torch.tensor(tokens).unfold(0, SEQUENCE_LENGTH, SEQUENCE_LENGTH) for tokens in sets]


def unexplained_variance(reconstruct: Callable[[Tensor], Tensor], rows: Tensor) -> float:
    with torch.no_grad():
        return float((reconstruct(rows).float() - rows).square().sum() / (rows - rows.mean(0)).square().sum())


def pca(rows: Tensor, n_components: int) -> Callable[[Tensor], Tensor]:
    """The projection on the leading principal components of `rows`."""
    mean = rows.mean(0)
    basis = torch.linalg.eigh(rows.T.cov()).eigenvectors[:, -n_components:]
    return lambda x: (x - mean) @ basis @ basis.T + mean


def bfloat16(layer: fastatlas.AtlasAutoencoder) -> Callable[[Tensor], Tensor]:
    """A copy of `layer` whose weights, input and output are bfloat16."""
    narrow = copy.deepcopy(layer).bfloat16()
    return lambda x: narrow(x.bfloat16())


class Experiment:
    """The model, with activations of `MODULE` as [rows, 768] in `train` and `held_out`.

    Position 0 is left out: its activations are some 25 times the size of the others.
    """

    def __init__(self, tokens: tuple[Tensor, Tensor] | None = None) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
        self.train_tokens, self.held_out_tokens = tokens or load_sequences()

    def activations(self, tokens: Tensor) -> Tensor:
        stream = fastatlas.collect(
            self.model, MODULE, tokens.split(BATCH_SIZE), mask=fastatlas.after_first_token
        )
        return torch.cat(list(stream))

    @functools.cached_property
    def train(self) -> Tensor:
        return self.activations(self.train_tokens)

    @functools.cached_property
    def held_out(self) -> Tensor:
        return self.activations(self.held_out_tokens)

    @torch.no_grad()
    def loss(self, reconstruct: Callable[[Tensor], Tensor] | None = None) -> float:
        """The next-token loss on the held-out text, with `reconstruct` spliced in if given."""
        with contextlib.ExitStack() as stack:
            if reconstruct is not None:
                frame = fastatlas.AtlasAutoencoder(self.model.config.n_embd, 1, 1)  # gives the rows' width
                mask = fastatlas.after_first_token
                stack.enter_context(
                    fastatlas.attach(self.model, MODULE, frame, mode="edit", edit=reconstruct, mask=mask)
                )
            losses = [
                nn.functional.cross_entropy(
                    self.model(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()
                )
                for ids in self.held_out_tokens.split(BATCH_SIZE)
            ]
        return float(torch.stack(losses).mean())

    @functools.cached_property
    def clean_loss(self) -> float:
        return self.loss()

    @functools.cached_property
    def ablated_loss(self) -> float:
        """The loss with every activation replaced by the mean."""
        return self.loss(self.train.mean(0).expand_as)

    def recovered(self, spliced_loss: float) -> float:
        """How much of the way from the mean-ablated loss to the clean one `spliced_loss` lies."""
        return (self.ablated_loss - spliced_loss) / (self.ablated_loss - self.clean_loss)

"""The overlap matrix in the best plain PyTorch that we can write. The mix's peers ship with the library."""

import torch
from torch import Tensor
from torch.nn import functional

from fastatlas.checking.peers import chunk_elements


def broadcast(alpha: Tensor) -> Tensor:
    return torch.minimum(alpha[:, :, None], alpha[:, None, :]).mean(0)


def rows_last(alpha: Tensor) -> Tensor:
    alpha = alpha.T.contiguous()
    return torch.minimum(alpha[:, None], alpha[None]).mean(2)


def chunked(alpha: Tensor) -> Tensor:
    chunks = alpha.split(max(1, chunk_elements(alpha) // alpha.shape[1] ** 2))
    return torch.stack([torch.minimum(c[:, :, None], c[:, None, :]).sum(0) for c in chunks]).sum(0) / len(
        alpha
    )


def looped(alpha: Tensor) -> Tensor:
    """The upper triangle alone, a row of W at a time."""
    alpha = alpha.T.contiguous()
    rows = [functional.pad(torch.minimum(own, alpha[i:]).mean(1), (i, 0)) for i, own in enumerate(alpha)]
    upper = torch.stack(rows)
    return upper + upper.triu(1).T

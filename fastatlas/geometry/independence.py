"""Whether columns depend on each other at all. Independent columns fill a box, which has no loop or void."""

import math

import numpy as np
import torch
from torch import Tensor

from fastatlas.geometry.blocks import nearest

_NEIGHBOURS = 4  # more would steady each row's distance, and blur small holes
# Rows must be nearer to each other than to shuffled rows by this many standard errors. Chance gives about 1.
_SURE_SCORE = 4.5


def columns_depend(rows: Tensor, rng: np.random.Generator) -> bool:
    """Whether `rows` [n, D], in random order, lie nearer to each other than to column-shuffled rows."""
    probes, others = rows.tensor_split([len(rows) // 3])
    shuffled = torch.from_numpy(rng.permuted(others.cpu().numpy(), axis=0)).to(rows)
    to_real, to_shuffled = (
        nearest(probes, reference, _NEIGHBOURS)[0].mean(1).clamp(min=torch.finfo(rows.dtype).tiny).log()
        for reference in (others, shuffled)
    )
    gains = to_shuffled - to_real
    return bool(gains.mean() > _SURE_SCORE * gains.std() / math.sqrt(len(gains)))

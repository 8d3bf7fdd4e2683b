"""What the DINOv2 examples share: the model, and its input from the turning photograph."""

import torch
from torch import Tensor, nn
from transformers import AutoModel

from examples import photograph

MODEL = "facebook/dinov2-small"
SIDE = 112  # a quarter of the usual work
GRID = SIDE // 14  # patches along a side; the class token comes before them
_BATCH = 24
_IMAGENET_MEAN, _IMAGENET_STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def load_model() -> nn.Module:
    model: nn.Module = AutoModel.from_pretrained(MODEL)
    return model.eval()


def batches() -> list[Tensor]:
    """The photograph's views, as the model takes them: tensors [batch, 3, side, side]."""
    normalized = (photograph.pixels(photograph.ANGLES, SIDE) - _IMAGENET_MEAN) / _IMAGENET_STD
    return list(normalized.permute(0, 3, 1, 2).split(_BATCH))

"""What the DINOv2 examples share: the model, and a photograph turned through a full circle.

The photograph is china.jpg, one of scikit-learn's sample images: by danielbuechele on Flickr, licensed
CC BY 2.0 (https://creativecommons.org/licenses/by/2.0/), and here cropped, shrunk and rotated.
"""

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from torch import Tensor, nn
from transformers import AutoModel

MODEL = "facebook/dinov2-small"
CREDIT = "Photograph: danielbuechele, CC BY 2.0; cropped and rotated"
ANGLES = np.linspace(0, 360, 720, endpoint=False)
_SIDE = 112  # a quarter of the usual work
GRID = _SIDE // 14  # patches along a side; the class token comes before them
_BATCH = 24
_IMAGENET_MEAN, _IMAGENET_STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
_PHOTOGRAPH = Image.fromarray(load_sample_image("china.jpg"))


def load_model() -> nn.Module:
    model: nn.Module = AutoModel.from_pretrained(MODEL)
    return model.eval()


def view(angle: float) -> Image.Image:
    """The photograph's middle, turned by `angle` degrees. It is small enough that no blank corner shows."""
    half = min(_PHOTOGRAPH.size) / 8**0.5 - 2
    x, y = _PHOTOGRAPH.width / 2, _PHOTOGRAPH.height / 2
    turned = _PHOTOGRAPH.rotate(angle, Image.Resampling.BICUBIC)
    return turned.resize(
        (_SIDE, _SIDE), Image.Resampling.LANCZOS, box=(x - half, y - half, x + half, y + half)
    )


def batches() -> list[Tensor]:
    """The view at each of ANGLES, as the model takes it: tensors [batch, 3, side, side]."""
    pixels = torch.from_numpy(np.stack([np.asarray(view(angle)) for angle in ANGLES])) / 255
    return list(((pixels - _IMAGENET_MEAN) / _IMAGENET_STD).permute(0, 3, 1, 2).split(_BATCH))

"""A photograph that turns through a full circle.

It is china.jpg, one of scikit-learn's sample images: by danielbuechele on Flickr, licensed CC BY 2.0
(https://creativecommons.org/licenses/by/2.0/), and here cropped, shrunk and rotated.
"""

from collections.abc import Iterable

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from torch import Tensor

CREDIT = "Photograph: danielbuechele, CC BY 2.0; cropped and rotated"
ANGLES = np.linspace(0, 360, 720, endpoint=False)
_PHOTOGRAPH = Image.fromarray(load_sample_image("china.jpg"))


def view(angle: float, side: int) -> Image.Image:
    """The photograph's middle, turned by `angle` degrees. It is small enough that no blank corner shows."""
    half = min(_PHOTOGRAPH.size) / 8**0.5 - 2
    x, y = _PHOTOGRAPH.width / 2, _PHOTOGRAPH.height / 2
    turned = _PHOTOGRAPH.rotate(angle, Image.Resampling.BICUBIC)
    return turned.resize((side, side), Image.Resampling.LANCZOS, box=(x - half, y - half, x + half, y + half))


def pixels(angles: Iterable[float], side: int) -> Tensor:
    """The view at each of n `angles`: [n, side, side, 3], from 0 to 1."""
    return torch.from_numpy(np.stack([np.asarray(view(angle, side)) for angle in angles])) / 255

"""The two papers' augmentations. Each network normalises its own input."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from eyelib.data.boxes import mirrored, turned

BRIGHTNESS = 0.15


def to_tensor(images: np.ndarray, device: str = "cpu") -> Tensor:
    """uint8 images (batch, 3, H, W) as floats between 0 and 1."""
    return torch.from_numpy(np.array(images)).to(device).float().div_(255)


def augment(images: Tensor, degrees: float) -> Tensor:
    """Paper 1: mirror each image half the time, and turn it by up to `degrees` either way."""
    mirror = torch.rand(len(images)) < 0.5
    return mirror_and_turn(images, mirror, degrees * (2 * torch.rand(len(images)) - 1))


def mirror_and_turn(images: Tensor, mirror: Tensor, degrees: Tensor) -> Tensor:
    """torchvision's flip, then its bilinear turn, with a choice for each image, all in one call."""
    cos, sin, sign = degrees.deg2rad().cos(), degrees.deg2rad().sin(), 1 - 2 * mirror.float()
    tall, zero = images.shape[-2] / images.shape[-1], torch.zeros(len(images))
    matrices = torch.stack([sign * cos, -sign * sin * tall, zero, sin / tall, cos, zero], dim=1)
    # In mixed precision, rounded coordinates would scramble thin layers.
    with torch.autocast(images.device.type, enabled=False):
        sources = affine_grid(matrices.view(-1, 2, 3).to(images.device), list(images.shape), False)
        return grid_sample(images, sources, align_corners=False)


def augment_view(image: Tensor, boxes: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """Paper 2: a random mirroring, quarter turns and brightness, for one image and its boxes."""
    if torch.rand(()) < 0.5:
        image, boxes = image.flip(-1), mirrored(boxes)
    for _ in range(int(torch.randint(4, ()))):
        image, boxes = image.rot90(1, (-2, -1)), turned(boxes)
    return (image * (1 + BRIGHTNESS * (2 * torch.rand(()) - 1))).clamp(0, 1), boxes

"""Each paper's augmentation, and the improved recipe's. Each network normalises its own input."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, avg_pool2d, grid_sample

from eyelib.data.boxes import mirrored, turned, warped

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


@dataclass(frozen=True)
class Jitter:
    """What another visit or another device might make of one image (3, H, W), and of its boxes."""

    strength: float = 1
    degrees: float = 0  # the largest turn
    relights: bool = True  # after local contrast, an image's brightness no longer varies
    boxed: bool = False  # a box can't follow a shear, or any but a quarter turn

    def __call__(self, image: Tensor, boxes: np.ndarray) -> tuple[Tensor, np.ndarray]:
        matrix = self._pose(tall=image.shape[-2] / image.shape[-1])
        with torch.autocast(image.device.type, enabled=False):
            sources = affine_grid(matrix[None].to(image.device), [1, *image.shape], False)
            mode = "nearest" if self.boxed else "bilinear"  # blending would fade the least lesions
            moved = grid_sample(image[None], sources, mode, "border", align_corners=False)[0]
        return self._exposed(moved).clamp(0, 1), warped(boxes, matrix.numpy())

    def _pose(self, tall: float) -> Tensor:
        """The map (2, 3) from a place in the result to its source, both from -1 to 1."""
        angle, shear = math.radians(self.degrees) * _either_way(1), self._up_to(0.15)
        if self.boxed:
            angle, shear = round(angle / (math.pi / 2)) * math.pi / 2, 0
        cos, sin, mirror = math.cos(angle), math.sin(angle), math.copysign(1, _either_way(1))
        turn = torch.tensor([[cos, -sin * tall], [sin / tall, cos]])
        zoom = torch.tensor([[mirror * (1 + self._up_to(0.1)), 0], [shear, 1 + self._up_to(0.1)]])
        return torch.cat([turn @ zoom, torch.tensor([[self._up_to(0.06)], [self._up_to(0.06)]])], 1)

    def _exposed(self, image: Tensor) -> Tensor:
        if self.relights:
            image = image ** math.exp(self._up_to(0.35)) * (1 + self._up_to(0.2))
        image = image.lerp(image.mean(), self._up_to(0.2))  # contrast
        if self.boxed:  # noise or blur would hide the smallest lesions, but leave their boxes
            return image
        if (grain := self._up_to(1)) > 0.7:  # now and then noisier
            return image + 0.2 * (grain - 0.7) * torch.randn(image.shape[1:]).to(image.device)
        if grain < -0.7:  # or softer
            return image.lerp(avg_pool2d(image, 3, 1, 1, count_include_pad=False), min(1, -grain))
        return image

    def _up_to(self, most: float) -> float:
        return _either_way(most * self.strength)


def _either_way(most: float) -> float:
    return most * (2 * float(torch.rand(())) - 1)

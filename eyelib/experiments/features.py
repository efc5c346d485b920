"""What a frozen network makes of each unaugmented image, computed once and cached."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from eyelib.cache import cached_array
from eyelib.data.transforms import to_tensor
from eyelib.devices import mixed_precision
from eyelib.storage import digest

# Each piece is a file of its own, so an interrupted pass loses only a few seconds.
IMAGES_PER_PIECE = 16
# Part of the cache key: raise it whenever a network's features change under the same settings.
FEATURES_VERSION = "1"


def cached_features(
    images: np.ndarray,
    build: Callable[[], Callable[[Tensor], Tensor]],
    description: str,
    device: str,
    precision: str,
    rows: np.ndarray | None = None,
    owner: str = "",
) -> Tensor:
    """Features of uint8 `images`, or of their `rows`, by the network that `build` makes.

    `description` is the network's cache key, so it must hold all that shapes its weights.
    """
    network = cache(build)

    def describe(piece: np.ndarray) -> np.ndarray:
        built = network()  # outside mixed precision, which would round its weights
        with torch.no_grad(), mixed_precision(device, precision):
            return built(to_tensor(piece, device)).float().cpu().numpy()

    pieces = []
    rows = np.arange(len(images)) if rows is None else rows
    for start in tqdm(range(0, len(rows), IMAGES_PER_PIECE), "Features", leave=False, delay=2):
        piece = images[rows[start : start + IMAGES_PER_PIECE]]
        how = (FEATURES_VERSION, description, device, precision, str(piece.shape))
        key = digest(*how, piece.tobytes())
        pieces.append(cached_array("features", key, partial(describe, piece), owner))
    return torch.from_numpy(np.concatenate(pieces))

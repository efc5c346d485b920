"""Three tests of a heat map, and the blind maps that it has to beat. Maps come in batches."""

import copy

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from scipy.stats import spearmanr
from torch import Tensor

from eyelib.explain.heat import is_constant, spread
from eyelib.explain.watching import Model, as_input, watching
from eyelib.models.outputs import predict_logits

BLOB_WIDTH = 0.2  # a standard deviation, as a share of the side
RANDOM_CELLS = 8  # along a side: about as coarse as the models' own grids
DELETED = (0, 0.05, 0.1, 0.2, 0.4)  # shares of the pixels
BLUR = 1 / 12  # a standard deviation, as a share of the side: no lesion survives it
RANKED_PIXELS = 32  # along a side
HEADS = ("heads", "grade_head", "head")  # what each model calls its last layer


def centred_blob(shape: tuple[int, ...]) -> np.ndarray:
    """Maps that say "the middle", whatever the image. Of an eye, that is the macula's view."""
    y, x = ((np.arange(side) + 0.5) / side - 0.5 for side in shape[-2:])
    blob = np.exp(-(y[:, None] ** 2 + x**2) / (2 * BLOB_WIDTH**2))
    return np.broadcast_to(np.stack([blob, 0 * blob]) if len(shape) == 4 else blob, shape)


def random_maps(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Maps of smooth noise."""
    return spread(random.random((*shape[:-2], RANDOM_CELLS, RANDOM_CELLS)), shape[-2:])


def peak_on(maps: np.ndarray, lesions: np.ndarray) -> np.ndarray:
    """1 for each map whose hottest pixel is on a lesion. Pixels that tie share the credit."""
    flat = maps.reshape(len(maps), -1)
    return mass_on(flat == flat.max(axis=1, keepdims=True), lesions)


def mass_on(maps: np.ndarray, lesions: np.ndarray) -> np.ndarray:
    """The share of each map's sum that is on lesions. A blank map counts as an even one."""
    heat, lesions = (array.reshape(len(maps), -1) for array in (maps, lesions))
    heat = np.where(heat.any(axis=1, keepdims=True), heat, 1.0)
    return (heat * lesions).sum(axis=1) / heat.sum(axis=1)


def delete(images: Tensor, maps: np.ndarray, share: float) -> Tensor:
    """`images`, with the hottest `share` of each map's pixels blurred away."""
    flat = maps.reshape(len(maps), -1)
    # Ties fall in a fixed random order: in reading order, a cold map would lose its top rows.
    order = np.random.default_rng(0).permutation(flat.shape[1])
    hottest = order[np.argsort(-flat[:, order], axis=1, kind="stable")]
    gone = np.zeros(flat.shape, dtype=bool)
    np.put_along_axis(gone, hottest[:, : round(share * flat.shape[1])], True, axis=1)
    blurred = gaussian_filter(images.cpu().numpy(), BLUR * images.shape[-1], axes=(-2, -1))
    where = torch.from_numpy(gone.reshape(maps.shape)).unsqueeze(-3)
    return torch.where(where, torch.from_numpy(blurred).clamp(0, 1), images.cpu())


def deletion_curves(
    model: Model, images: Tensor, maps: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """By map, the probability (B, steps) of the unblurred answer as `DELETED` pixels go."""
    with watching(model), torch.no_grad():

        def probabilities(batch: Tensor) -> Tensor:
            return predict_logits(model, as_input(model, batch)).softmax(dim=1).cpu()

        whole, answers = probabilities(images).max(dim=1, keepdim=True)
        curves = {}
        for name, heat in maps.items():
            rest = [
                probabilities(delete(images, heat, part)).gather(1, answers) for part in DELETED[1:]
            ]
            curves[name] = torch.cat([whole, *rest], dim=1).numpy()
    return curves


def shuffled(model: Model, head_only: bool, seed: int) -> Model:
    """A copy of `model` that knows nothing: each tensor keeps its numbers, in a random order."""
    other, random = copy.deepcopy(model), torch.Generator().manual_seed(int(seed))
    head = next(layer for name, layer in other.named_children() if name in HEADS)
    for weights in (head if head_only else other).parameters():
        order = torch.randperm(weights.numel(), generator=random).to(weights.device)
        weights.data = weights.data.flatten()[order].view(weights.shape)
    return other


def likeness(maps: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Each pair's rank correlation: 1 for the same map, near 0 for unrelated ones or a blank."""
    step = max(1, maps.shape[-1] // RANKED_PIXELS)
    maps, others = (heat[..., ::step, ::step].reshape(len(heat), -1) for heat in (maps, others))
    blank = is_constant(maps) | is_constant(others)
    pairs = zip(maps, others, blank, strict=True)
    return np.array(
        [0.0 if skip else spearmanr(one, other).statistic for one, other, skip in pairs]
    )

"""M4: after each round of Adam, a swarm sets the two mixing weights on eyes that Adam never saw."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from eyelib.data.transforms import to_tensor
from eyelib.data.views import Views
from eyelib.devices import seeded
from eyelib.errors import EyelibError
from eyelib.experiments.lower_cache import encoding
from eyelib.experiments.two_view_settings import TwoViewSettings
from eyelib.experiments.two_view_task import composite_loss
from eyelib.models.mvcavit import CrossAttention, MVCAViT
from eyelib.models.view_encoder import Features
from eyelib.swarm import swarm_search
from eyelib.training import Learner, Task, Weights

HELD_OUT_ONE_IN = 6
EYES_PER_BATCH = 16


class Fitness:
    """The composite loss on some eyes, by mixing weights (Eq. 4). The encoders run only once."""

    def __init__(
        self, task: Task, views: Views, rows: np.ndarray, settings: TwoViewSettings
    ) -> None:
        self.model, self.settings = cast(MVCAViT, task.model).eval(), settings
        self.labels = torch.from_numpy(task.labels[rows]).to(settings.device)
        self.lesions = [view for row in rows for view in views.lesions[row]]
        batches = np.split(rows, range(EYES_PER_BATCH, len(rows), EYES_PER_BATCH))
        encode = encoding(self.model, settings, owner=views.owner)
        with torch.no_grad():
            seen = [encode(to_tensor(views.images[batch])) for batch in batches]
        self.features = Features(*(torch.cat(part) for part in zip(*seen, strict=True)))
        self.tokens = tokens_by_weight(self.model, self.features)

    def terms(self, mix: Tensor) -> Tensor:
        """Eq. 16's three terms, when the macula's weight and the CNN's are `mix`."""
        mix = mix.to(self.settings.device, torch.float32)
        outputs = self.model.decode(self.features, mix, self.tokens(mix[1]))
        return composite_loss(self.model, outputs, self.labels, self.lesions, self.settings)

    @torch.no_grad()
    def __call__(self, mix: np.ndarray) -> float:
        return float(self.terms(torch.tensor(mix, dtype=torch.float32)).sum())


@torch.no_grad()
def tokens_by_weight(model: MVCAViT, features: Features) -> Callable[[Tensor], list[Tensor]]:
    """`model.tokens` of fixed `features`, as a function of the CNN's weight.

    Queries, keys and values are linear in that weight, so each is projected only at 0 and at 1.
    """
    if not model.cross:
        return partial(model.tokens, features)

    def projected(views: Tensor, view: int) -> Tensor:
        layer, own, other = (
            cast(CrossAttention, model.cross[view]),
            views[:, view],
            views[:, 1 - view],
        )
        return torch.stack([own, layer.query(own), layer.key(other), layer.value(other)])[
            :, :, None
        ]

    ends = [(projected(features.vit, view), projected(features.cnn, view)) for view in (0, 1)]

    def tokens(cnn_weight: Tensor) -> list[Tensor]:
        mixed = (torch.lerp(vit, cnn, cnn_weight) for vit, cnn in ends)
        return [(own + scaled_dot_product_attention(q, k, v))[:, 0] for own, q, k, v in mixed]

    return tokens


def held_out_rows(rows: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """The part of some training `rows` that is kept for the swarm: a sixth of their groups."""
    own = np.unique(groups[rows])
    if len(own) < 2:
        raise EyelibError("m4 needs two training groups or more at each site. Lower `clients`.")
    chosen = np.random.default_rng(seed).permutation(own)[::HELD_OUT_ONE_IN]
    return rows[np.isin(groups[rows], chosen)]


@dataclass(frozen=True, kw_only=True)
class SwarmLearner(Learner):
    """A learner that ends each round with a search. In a federation, each site has its own."""

    views: Views
    settings: TwoViewSettings
    held_out: np.ndarray

    def train_round(
        self, round_: int, weights: Weights, state: Weights
    ) -> tuple[Weights, Weights, dict[str, float]]:
        weights, state, losses = super().train_round(round_, weights, state)
        fitness = Fitness(self.task, self.views, self.held_out, self.settings)
        with seeded(self.recipe.seed, self.number, round_, 1) as random:
            seed, now = int(random.integers(2**32)), weights["mix_logits"].sigmoid().numpy()
        search = swarm_search(fitness, self.settings.particles, self.settings.iterations, seed, now)
        return weights | {"mix_logits": torch.tensor(search.best).float().logit()}, state, losses


def without_held_out(learner: Learner, groups: np.ndarray, seed: int) -> Learner:
    """The same learner, less the training groups that a swarm would get."""
    held_out = held_out_rows(learner.training_rows, groups, seed)
    return replace(learner, training_rows=np.setdiff1d(learner.training_rows, held_out))


def with_swarm(
    learner: Learner, views: Views, groups: np.ndarray, settings: TwoViewSettings
) -> SwarmLearner:
    """The same learner, with some of its training groups given over to a swarm."""
    rest = without_held_out(learner, groups, settings.split_seed)
    held_out = np.setdiff1d(learner.training_rows, rest.training_rows)
    return SwarmLearner(**vars(rest), views=views, settings=settings, held_out=held_out)

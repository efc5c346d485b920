"""Two heads that have a closed form: one for classes, and one for grades in order.

Both are fitted from `Sums`, which sites can add up, so a federation gets the pooled fit exactly.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import huber_loss, one_hot

SOFTENING = 6  # a discriminant is far too sure, which would leave training no gradient


class Sums(NamedTuple):
    """All that a closed-form head needs to know of some features, in float64."""

    counts: Tensor  # (classes,): the images of each class
    totals: Tensor  # (classes, width): the sum of each class's features
    products: Tensor  # (width, width): the sum of every image's outer product with itself

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, classes: int) -> "Sums":
        """The sums of `features` (images, width), whose class indices are `labels`."""
        features, members = features.cpu().double(), one_hot(labels.cpu(), classes).double()
        return cls(members.sum(dim=0), members.T @ features, features.T @ features)


def added(parts: list[Sums]) -> Sums:
    """Several sites' sums, as those of all their images."""
    return Sums(*(torch.stack(same).sum(dim=0) for same in zip(*parts, strict=True)))


class LinearHead(nn.Module):
    """Features (B, width), standardised, to `outputs` numbers."""

    # Named as batch-norm's are, so that they travel and are saved with the weights
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))
        self.weight = nn.Parameter(torch.zeros(outputs, width))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def scores(self, features: Tensor) -> Tensor:
        """The linear map (B, outputs). A grade needs more digits than mixed precision keeps."""
        with torch.autocast(features.device.type, enabled=False):
            standard = (features.float() - self.running_mean) / self.running_var.sqrt()
            return standard @ self.weight.T + self.bias

    @torch.no_grad()
    def fit(self, sums: Sums, shrinkage: float) -> None:
        """Set every weight from `sums`. `shrinkage` is added to the covariance's diagonal."""
        shares, mean = sums.counts / sums.counts.sum(), sums.totals.sum(dim=0) / sums.counts.sum()
        covariance = sums.products / sums.counts.sum() - mean.outer(mean)
        variance = covariance.diagonal() + 1e-3 * covariance.diagonal().mean() + 1e-12
        class_means = sums.totals / sums.counts.clamp(min=1)[:, None] - mean
        spread = variance.sqrt()
        standard = shares, class_means / spread, covariance / spread.outer(spread)
        weight, bias = self.solve(*standard, shrinkage * torch.eye(len(mean)))
        fitted = {"running_mean": mean, "running_var": variance, "weight": weight, "bias": bias}
        self.load_state_dict(self.state_dict() | fitted)

    def solve(
        self, shares: Tensor, means: Tensor, covariance: Tensor, ridge: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The weight and bias, from the classes' shares and means and the features' covariance."""
        raise NotImplementedError


class DiscriminantHead(LinearHead):
    """Features to logits (B, classes). Its closed form is linear discriminant analysis."""

    def forward(self, features: Tensor) -> Tensor:
        return self.scores(features)

    def solve(
        self, shares: Tensor, means: Tensor, covariance: Tensor, ridge: Tensor
    ) -> tuple[Tensor, Tensor]:
        weight, bias = discriminant(shares, means, covariance, ridge)
        return weight / SOFTENING, bias / SOFTENING


class OrdinalHead(LinearHead):
    """Features to one severity, and that to logits (B, grades) that fall with the distance from it.

    So the likeliest grade is the rounded severity, and cross-entropy charges a mistake by its
    distance. Its closed form is ridge regression. `per_grade` adds a discriminant's logits, which
    settle between neighbouring grades, for a frozen trunk can't line those up along one direction.
    """

    def __init__(self, width: int, grades: int, per_grade: bool = False) -> None:
        super().__init__(width, 1 + grades * per_grade)
        self.grades, self.per_grade = grades, per_grade
        self.bias.data[0] = (grades - 1) / 2
        self.log_sharpness = nn.Parameter(torch.tensor(0.7))

    def forward(self, features: Tensor) -> Tensor:
        scores = self.scores(features)
        gaps = scores[:, :1] - torch.arange(self.grades, device=features.device)
        # Beyond two grades the cost grows only linearly, so one wrong label can't rule a batch.
        distances = huber_loss(gaps, torch.zeros_like(gaps), reduction="none", delta=2)
        logits = -self.log_sharpness.exp() * distances
        return logits + scores[:, 1:] if self.per_grade else logits

    def solve(
        self, shares: Tensor, means: Tensor, covariance: Tensor, ridge: Tensor
    ) -> tuple[Tensor, Tensor]:
        grades = torch.arange(self.grades).double()
        away = grades - shares @ grades
        weight = torch.linalg.solve(covariance + ridge, (shares * away) @ means)
        # Regression shrinks towards the middle grade, which would leave the extremes unsaid.
        stretch = (shares @ away**2 / (weight @ covariance @ weight).clamp(min=1e-12)).sqrt()
        weight, bias = stretch * weight[None], (shares @ grades)[None]
        if not self.per_grade:
            return weight, bias
        own_weight, own_bias = discriminant(shares, means, covariance, ridge)
        return torch.cat([weight, own_weight / 2]), torch.cat([bias, own_bias / 2])


def discriminant(
    shares: Tensor, means: Tensor, covariance: Tensor, ridge: Tensor
) -> tuple[Tensor, Tensor]:
    """Linear discriminant analysis, with `LinearHead.solve`'s arguments."""
    within = covariance - means.T @ (shares[:, None] * means)
    weight = torch.linalg.solve(within + ridge, means.T).T
    bias = shares.clamp(min=1e-12).log() - (weight * means).sum(dim=1) / 2
    return weight, bias - bias.max()

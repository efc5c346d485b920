"""Paper 1's losses (Eq. 15-20), and two that it doesn't use. Logits are (batch, classes)."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor
from torch.nn.functional import cross_entropy, log_softmax

Loss = Callable[[Tensor, Tensor], Tensor]  # logits and class indices (batch,) to one number


def distillation_loss(student_logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    """T² times the KL divergence between the softened distributions, averaged over the batch."""
    log_q = log_softmax(teacher_logits / temperature, dim=1)  # the log of Eq. 17
    log_p = log_softmax(student_logits / temperature, dim=1)  # Eq. 18
    return temperature**2 * (log_q.exp() * (log_q - log_p)).sum(dim=1).mean()  # Eq. 19


def student_loss(
    heads: tuple[Tensor, Tensor],
    labels: Tensor,
    teacher_logits: Tensor | None = None,
    alpha: float = 1.0,
    temperature: float = 1.0,
    smoothing: float = 0.0,
    label_loss: Loss | None = None,
) -> Tensor:
    """Eq. 20: the labels teach the class head, and the teacher the distillation head.

    `label_loss` takes the place of cross-entropy and its label `smoothing`.
    """
    class_logits, distillation_logits = (logits.float() for logits in heads)
    label_loss = label_loss or partial(cross_entropy, label_smoothing=smoothing)  # Eq. 15-16
    from_labels = label_loss(class_logits, labels)
    if teacher_logits is None:  # a prediction averages both heads, so both must learn
        return (from_labels + label_loss(distillation_logits, labels)) / 2
    from_teacher = distillation_loss(distillation_logits, teacher_logits, temperature)
    return alpha * from_labels + (1 - alpha) * from_teacher


def focal_loss(logits: Tensor, labels: Tensor, gamma: float = 2.0) -> Tensor:
    """Cross-entropy times (1 - p)^gamma, with p the true class's probability (Lin et al., 2017)."""
    each = cross_entropy(logits, labels, reduction="none")
    # At exactly 0, a gamma under 1 would have an infinite gradient.
    return ((1 - (-each).exp()).clamp(min=1e-12) ** gamma * each).mean()


def proximal_term(weights: Sequence[Tensor], start: Sequence[Tensor], mu: float) -> Tensor | float:
    """FedProx's mu / 2 times the squared distance of `weights` from `start` (Li et al., 2020)."""
    return (
        mu / 2 * sum((now - then).square().sum() for now, then in zip(weights, start, strict=True))
    )

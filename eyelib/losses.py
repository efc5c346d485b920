"""Paper 1's losses (Eq. 15-20). Logits have the shape (batch, classes)."""

from torch import Tensor
from torch.nn.functional import cross_entropy, log_softmax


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
) -> Tensor:
    """Eq. 20: the labels teach the class head, and the teacher the distillation head."""
    class_logits, distillation_logits = heads
    from_labels = cross_entropy(class_logits, labels, label_smoothing=smoothing)  # Eq. 15-16
    if teacher_logits is None:  # both heads vote, so both must learn
        second = cross_entropy(distillation_logits, labels, label_smoothing=smoothing)
        return (from_labels + second) / 2
    from_teacher = distillation_loss(distillation_logits, teacher_logits, temperature)
    return alpha * from_labels + (1 - alpha) * from_teacher

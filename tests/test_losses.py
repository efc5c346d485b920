from math import log

import pytest
import torch

from eyelib.losses import distillation_loss, focal_loss, student_loss

# At a temperature of 2, these soften to (1/2, 1/2) and (3/4, 1/4).
EVEN, NINE_TO_ONE = torch.zeros(1, 2), torch.tensor([[log(9), 0]])
KL = 0.75 * log(0.75 / 0.5) + 0.25 * log(0.25 / 0.5)
SECOND_CLASS = torch.tensor([1])


def test_equations_17_to_19_by_hand():
    assert distillation_loss(EVEN, NINE_TO_ONE, temperature=2).item() == pytest.approx(4 * KL, 1e-5)


def test_distillation_agrees_with_torchs_kl_on_a_batch():
    student, teacher = torch.randn(2, 5, 7, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.kl_div(
        (student / 3).log_softmax(dim=1), (teacher / 3).softmax(dim=1), reduction="batchmean"
    )
    torch.testing.assert_close(distillation_loss(student, teacher, 3), 9 * expected)


def test_equations_15_16_and_20_by_hand():
    loss = student_loss((NINE_TO_ONE, EVEN), SECOND_CLASS, NINE_TO_ONE, alpha=0.3, temperature=2)
    assert loss.item() == pytest.approx(0.3 * -log(0.1) + 0.7 * 4 * KL, 1e-5)


def test_without_a_teacher_both_heads_learn_the_labels():
    loss = student_loss((NINE_TO_ONE, EVEN), SECOND_CLASS)
    assert loss.item() == pytest.approx((-log(0.1) - log(0.5)) / 2)


def test_a_certain_teacher_gives_a_finite_loss():
    assert distillation_loss(EVEN, torch.tensor([[1e4, 0]]), 1).item() == pytest.approx(log(2))


def test_label_smoothing_by_hand():
    logits = torch.tensor([[3.0, 1.0]]).log()  # probabilities of 3/4 and 1/4
    loss = student_loss((logits, logits), torch.tensor([0]), smoothing=0.2)
    assert loss.item() == pytest.approx(-0.9 * log(0.75) - 0.1 * log(0.25))


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_focal_loss_by_hand_and_its_gradient_at_certainty(gamma):
    assert focal_loss(NINE_TO_ONE, SECOND_CLASS, gamma).item() == pytest.approx(
        -(0.9**gamma) * log(0.1)
    )
    certain = torch.tensor([[0, 1e4]], requires_grad=True)
    focal_loss(certain, SECOND_CLASS, gamma).backward()
    assert certain.grad.isfinite().all()

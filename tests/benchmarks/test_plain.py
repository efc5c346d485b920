"""The plain version must do the same arithmetic as eyelib, or the comparison is unfair."""

import torch

from benchmarks.plain_deit import PlainStudent
from eyelib.devices import seeded
from eyelib.experiments.federated_deit import FederatedDeiT


def test_the_plain_student_has_eyelibs_outputs_and_gradients(smoke):
    settings = smoke.but(blocks=None)
    ours = FederatedDeiT(settings).build_model(7)
    with seeded(settings.seed):
        plain = PlainStudent(settings, 7).eval()
        images = torch.rand(2, 3, 64, 64)
        mine, theirs = (
            [w for name, w in model.named_parameters() if "lora_" in name or "heads" in name]
            for model in (ours, plain)
        )
        for own, other in zip(mine, theirs, strict=True):
            other.data = torch.nn.init.normal_(own, std=0.1).data.clone()
    outputs = torch.cat(ours(images)), torch.cat(plain(ours.normalise(images)))
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(
        torch.autograd.grad(outputs[0].square().sum(), [*mine, ours.scales[1].kernel]),
        torch.autograd.grad(outputs[1].square().sum(), [*theirs, plain.coarse.weight]),
        atol=1e-4,
        rtol=1e-4,
    )

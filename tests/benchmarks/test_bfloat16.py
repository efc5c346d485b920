import torch

from benchmarks.bfloat16 import WideProducts
from eyelib.devices import mixed_precision
from eyelib.experiments.federated_deit import FederatedDeiT


def test_imitated_bfloat16_is_nearer_to_pytorchs_own_than_float32_is(smoke):
    model = FederatedDeiT(smoke).build_model(7)
    images = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))

    def tokens_and_gradient(precision):
        with mixed_precision("cpu", precision):
            tokens = model.encode(images).float()
        (gradient,) = torch.autograd.grad(tokens[..., 0].sum(), model.scales[1].kernel)
        return tokens, gradient

    native, exact = tokens_and_gradient("bfloat16"), tokens_and_gradient("float32")
    with WideProducts():
        imitated = tokens_and_gradient("bfloat16")
    assert (imitated[0] - native[0]).norm() < (exact[0] - native[0]).norm()
    assert (imitated[1] - native[1]).norm() < 0.02 * native[1].norm()

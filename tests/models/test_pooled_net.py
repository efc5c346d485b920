from functools import partial

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge

from eyelib.errors import EyelibError
from eyelib.explain.contributions import contributions
from eyelib.models.box_head import Proposals, cell_centres
from eyelib.models.linear_heads import SOFTENING, DiscriminantHead, OrdinalHead, Sums, added
from eyelib.models.pooled_net import PooledNet
from eyelib.models.pretrained import load_network, load_vit


def points(seed, count=300):
    random = np.random.default_rng(seed)
    labels = random.choice(4, count, p=[0.5, 0.25, 0.15, 0.1])
    features = random.normal(size=(4, 6))[labels] + random.normal(size=(count, 6)) + 5
    return torch.tensor(features).float(), torch.tensor(labels)


def test_the_discriminant_is_scikit_learns():
    features, labels = points(0)
    (head := DiscriminantHead(6, 4)).fit(Sums.of(features, labels, 4), shrinkage=1e-9)
    theirs = LinearDiscriminantAnalysis(solver="lsqr").fit(features.double(), labels)
    ours = (SOFTENING * head(features)).softmax(dim=1).detach()
    np.testing.assert_allclose(ours, theirs.predict_proba(features.double()), atol=1e-4)


def test_the_severity_is_scikit_learns_ridge_with_the_labels_spread():
    features, labels = points(1)
    (head := OrdinalHead(6, 4)).fit(Sums.of(features, labels, 4), shrinkage=0.7)
    standard = (features - features.mean(dim=0)) / features.std(dim=0, correction=0)
    theirs = Ridge(alpha=0.7 * len(labels)).fit(standard, labels).predict(standard)
    theirs = theirs.mean() + (theirs - theirs.mean()) * labels.numpy().std() / theirs.std()
    severity = head.scores(features)[:, 0].detach()
    np.testing.assert_allclose(severity, theirs, atol=2e-3)
    assert head(features).argmax(dim=1).equal(severity.round().clamp(0, 3).long())


def test_a_mistake_costs_more_the_further_it_is():
    logits = OrdinalHead(1, 5)(torch.zeros(1, 1))  # its severity starts at the middle grade
    costs = -logits.log_softmax(dim=1)[0]
    assert costs[2] < costs[3] < costs[4]
    assert costs[1] == costs[3]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "kind", [DiscriminantHead, OrdinalHead, partial(OrdinalHead, per_grade=True)]
)
def test_any_sites_sums_give_the_pooled_fit_though_they_lack_classes(kind, seed):
    features, labels = points(seed)
    cuts = np.sort(np.random.default_rng(seed).choice(range(1, 300), 4, replace=False))
    sites = np.split(labels.argsort().numpy(), cuts)
    pooled, federated = kind(6, 4), kind(6, 4)
    pooled.fit(Sums.of(features, labels, 4), 0.3)
    federated.fit(added([Sums.of(features[own], labels[own], 4) for own in sites]), 0.3)
    torch.testing.assert_close(federated.state_dict(), pooled.state_dict())


def test_it_pools_timms_own_blocks():
    vit, images = load_vit("test_vit", (32, 64), pretrained=False), torch.rand(2, 3, 32, 64)
    model = PooledNet(vit, [2], [3, 32, 64], lambda width: DiscriminantHead(width, 3))
    tokens = vit.blocks(vit._pos_embed(vit.patch_embed(model.normalise(images))))[:, 1:]
    tokens = torch.nn.functional.layer_norm(tokens, tokens.shape[-1:])
    assert len(vit.blocks) == 2
    expected = torch.cat([tokens.mean(dim=1), tokens.std(dim=1, correction=0)], dim=1)
    torch.testing.assert_close(model.encode(images)[0], expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(EyelibError, match=r"`layers` \(40,\)"):
        PooledNet(vit, [40], [3, 32, 64], lambda width: DiscriminantHead(width, 3))


def test_contributions_add_up_to_what_the_cells_differences_add_to_the_score():
    trunk = load_network("test_resnet", pretrained=False)
    model = PooledNet(trunk, [3, 4], [3, 64, 64], lambda width: OrdinalHead(width, 5))
    torch.nn.init.normal_(model.head.weight)
    images = torch.rand(2, 3, 64, 64)
    even = [g.mean(dim=(2, 3), keepdim=True).expand_as(g) for g in model.grids(images)]
    gain = model.head.scores(model.encode(images)[0]) - model.head.scores(model.pool(even))
    shares = contributions(model, images, torch.zeros(2, 5)).sum(axis=(1, 2))
    np.testing.assert_allclose(shares, gain[:, 0].detach(), rtol=0.02, atol=0.02)


def test_flipped_proposals_are_those_of_the_flipped_image():
    centres = cell_centres(16, torch.device("cpu"))
    plain = Proposals(torch.arange(16.0)[:, None], torch.cat([centres - 0.1, centres + 0.2], dim=1))
    flipped = plain.flip((-1,))
    assert flipped.logits[:4, 0].tolist() == [3, 2, 1, 0]
    np.testing.assert_allclose(flipped.boxes[0], [-0.075, 0.025, 0.225, 0.325], atol=1e-6)
    assert plain.flip((-2,)).logits[:4, 0].tolist() == [12, 13, 14, 15]

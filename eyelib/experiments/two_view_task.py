"""Paper 2's learning task: build a variant of the model, and give it the composite loss."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from eyelib.box_losses import Truth, box_loss
from eyelib.data.boxes import KINDS
from eyelib.data.public.grade_tables import GRADES
from eyelib.data.transforms import augment_view, to_tensor
from eyelib.data.views import Lesions, Views
from eyelib.devices import seeded
from eyelib.experiments.lower_cache import encoding
from eyelib.experiments.two_view_settings import TwoViewSettings
from eyelib.models.box_head import Proposals
from eyelib.models.lora import add_lora
from eyelib.models.mvcavit import MVCAViT, Outputs
from eyelib.models.pretrained import load_resnet, load_vit
from eyelib.models.view_encoder import ViewEncoder
from eyelib.training import Task

TERMS = ("grading", "localisation", "penalty")
MIX_RATE = 20  # two lone numbers need longer steps than a layer's weights, or they barely move


def build_model(
    settings: TwoViewSettings, boxes: bool, classes: int = len(GRADES), kinds: int = len(KINDS)
) -> MVCAViT:
    """The untrained model, on the CPU. The same settings give the same weights."""
    mixed = "attention" if settings.cross_attention else "sum"
    fusion = {"m1": "macula", "m2": "concatenation"}.get(settings.variant, mixed)
    count = 1 if settings.share_encoders or fusion == "macula" else 2
    with seeded(settings.seed):
        encoders = [_build_encoder(settings, boxes) for _ in range(count)]
        model = MVCAViT(encoders, fusion, classes, kinds * boxes, settings.image_size)
    model.only_network = settings.only_network
    return model.eval()


def _build_encoder(settings: TwoViewSettings, boxes: bool) -> ViewEncoder:
    cnn = load_resnet(settings.cnn, settings.pretrained)
    side = settings.image_size // 2 if settings.halve_for_vit else settings.image_size
    vit = load_vit(settings.vit, side, settings.pretrained)
    for network in (cnn, vit):
        network.requires_grad_(settings.trained_layers == "all")
    if settings.trained_layers == "upper":
        for stage in (cnn.layer3, cnn.layer4):
            stage.requires_grad_(True)
    if settings.lora_rank:
        add_lora(vit, settings.lora_rank)
    return ViewEncoder(cnn, vit, settings.cnn_stages, boxes)


def composite_loss(
    model: MVCAViT,
    outputs: Outputs,
    labels: Tensor,
    lesions: list[Lesions | None],
    settings: TwoViewSettings,
) -> Tensor:
    """Eq. 16's three weighted terms. `lesions` lists the views of each eye in turn."""
    grading = cross_entropy(outputs.grades.float(), labels)  # Eq. 13
    localisation = grading.new_zeros(())
    if outputs.proposals:
        by_view = Proposals(*(part.flatten(0, 1) for part in outputs.proposals))
        localisation = box_loss(by_view, [_truth(view, labels.device) for view in lesions])
    penalty = sum(w.square().sum() for w in model.parameters() if w.requires_grad)  # Eq. 15
    weights = settings.grade_weight, settings.box_weight, settings.penalty_weight
    terms = zip(weights, (grading, localisation, penalty), strict=True)
    return torch.stack([torch.as_tensor(weight * term) for weight, term in terms])


def two_view_task(
    model: MVCAViT, views: Views, labels: np.ndarray, settings: TwoViewSettings
) -> Task:
    """Train `model` on augmented views, from grades and from whatever boxes there are."""
    device = settings.device
    encode = encoding(model.to(device), settings, owner=views.owner)

    def outputs(eyes: Tensor) -> Outputs:
        return model.decode(encode(eyes), model.mix)

    def loss(rows: np.ndarray) -> Tensor:
        images = to_tensor(views.images[rows, : model.views])
        lesions: list[Lesions | None] = []
        for eye, row in zip(images, rows, strict=True):
            for view, own in enumerate(views.lesions[row][: model.views]):
                boxes = own.boxes if own else np.empty((0, 4))
                eye[view], boxes = _some_copy(eye[view], boxes, (row, view), settings)
                lesions.append(own and Lesions(boxes, own.kinds))
        grades = torch.from_numpy(labels[rows]).to(device)
        return composite_loss(model, outputs(images), grades, lesions, settings)

    def logits(rows: np.ndarray) -> Tensor:
        return outputs(to_tensor(views.images[rows])).grades

    def rate_factor(name: str) -> float:
        if name == "mix_logits":  # in m4 the swarm sets them
            return 0 if settings.fixed_weights or settings.variant == "m4" else MIX_RATE
        pretrained = (".cnn." in name or ".vit." in name) and "lora_" not in name
        return settings.encoder_rate if pretrained else 1

    return Task(model, labels, loss, logits, rate_factor, TERMS)


def _some_copy(
    image: Tensor, boxes: np.ndarray, place: tuple[int, int], settings: TwoViewSettings
) -> tuple[Tensor, np.ndarray]:
    """A fresh augmentation, or for the cache's sake one of a few fixed ones, the first plain."""
    if not (settings.copies and settings.caches_lower_layers):
        return augment_view(image, boxes)
    if not (copy := int(torch.randint(settings.copies, ()))):
        return image, boxes
    with seeded(*place, copy):  # without the run's seed, so that all runs share the cache
        return augment_view(image, boxes)


def _truth(lesions: Lesions | None, device: torch.device) -> Truth | None:
    if lesions is None:
        return None
    return torch.tensor(lesions.boxes).float().to(device), torch.tensor(lesions.kinds).to(device)

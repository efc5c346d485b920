"""Paper 1's student and its training, as someone competent would write them without eyelib.

It shares eyelib's split, schedule and rates, so that only the engineering differs.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd
import timm
import torch
from peft import LoraConfig, get_peft_model
from sklearn.metrics import f1_score
from timm.layers import resample_abs_pos_embed, resample_patch_embed
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Subset, WeightedRandomSampler
from torchvision import transforms
from torchvision.datasets import ImageFolder

from eyelib.devices import mixed_precision
from eyelib.experiments.settings import Settings
from eyelib.losses import distillation_loss
from eyelib.models.pretrained import load_vit
from eyelib.training import schedule

GPU_WORKERS = 4  # on a CPU, workers would only take cores from the model


class ThreeLinears(nn.Module):
    """timm's fused `qkv`, split so that peft can adapt the query and the key."""

    def __init__(self, fused: nn.Linear) -> None:
        super().__init__()
        for third, name in enumerate(("query", "key", "value")):
            layer = nn.Linear(fused.in_features, fused.in_features)
            layer.load_state_dict({k: w.chunk(3)[third] for k, w in fused.state_dict().items()})
            self.add_module(name, layer)

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.cat([layer(tokens) for layer in self.children()], dim=-1)


class PlainStudent(nn.Module):
    """Normalised images to the two heads' logits, by 16 and 32 px patches."""

    def __init__(self, settings: Settings, classes: int) -> None:
        super().__init__()
        self.vit = vit = load_vit(settings.student, settings.image_size, settings.pretrained)
        for block in vit.blocks:
            block.attn.qkv = ThreeLinears(block.attn.qkv)
        get_peft_model(
            vit,
            LoraConfig(r=settings.rank, lora_alpha=settings.rank, target_modules=["query", "key"]),
        )
        self.coarse = nn.Conv2d(3, vit.embed_dim, 32, stride=32)
        self.coarse.weight.data = resample_patch_embed(
            vit.patch_embed.proj.weight, [32, 32]
        ).clone()
        self.coarse.bias.data = vit.patch_embed.proj.bias.clone()
        grid = [settings.image_size // 32] * 2
        self.positions = nn.Parameter(resample_abs_pos_embed(vit.pos_embed, grid).clone())
        self.tokens = nn.Parameter(vit.cls_token.repeat(2, 2, 1))
        self.heads = nn.ModuleList(nn.Linear(vit.embed_dim, classes) for _ in range(2))
        for weights in self.heads.parameters():
            nn.init.zeros_(weights)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        grids = self.vit.patch_embed.proj(images), self.coarse(images)
        patches = [grid.flatten(2).transpose(1, 2) for grid in grids]
        parts = []
        for tokens, own, positions in zip(
            self.tokens, patches, (self.vit.pos_embed, self.positions), strict=True
        ):
            parts += [tokens.expand(len(own), -1, -1) + positions[:, :1], own + positions[:, 1:]]
        encoded = self.vit.norm(self.vit.blocks(torch.cat(parts, dim=1)))
        second = 2 + patches[0].shape[1]
        special = (encoded[:, :2] + encoded[:, second : second + 2]) / 2
        return self.heads[0](special[:, 0]), self.heads[1](special[:, 1])


class PlainTraining:
    """The loaders, the model and its optimiser. `cohort` says which files train and validate."""

    def __init__(self, root: Path, cohort: pd.DataFrame, settings: Settings) -> None:
        torch.manual_seed(settings.seed)
        self.settings, self.device = settings, settings.device
        self.model = PlainStudent(settings, cohort["label"].nunique()).to(self.device)
        self.training = _loader(root, cohort.query("part == 'train'"), settings, True)
        self.validation = _loader(root, cohort.query("part == 'validation'"), settings, False)
        self.weights = {n: w for n, w in self.model.named_parameters() if w.requires_grad}
        slow = [name for name in self.weights if name.startswith(("coarse", "positions", "tokens"))]
        groups = [
            {"params": [w for name, w in self.weights.items() if name not in slow]},
            {
                "params": [self.weights[name] for name in slow],
                "lr": settings.peak_rate * settings.embedding_rate,
            },
        ]
        self.optimiser = torch.optim.AdamW(
            groups, settings.peak_rate, weight_decay=settings.weight_decay
        )
        steps = settings.rounds * len(self.training)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimiser, lambda step: schedule((step + 0.5) / steps)
        )

    def epoch(self, teacher: nn.Module | None = None) -> float:
        """One pass of weighted draws, asking `teacher` about each batch. It returns the loss."""
        settings, total = self.settings, torch.zeros((), device=self.device)
        self.model.train()
        for images, labels in self._on_device(self.training):
            with mixed_precision(self.device, settings.precision):
                first, second = self.model(images)
                if teacher:
                    with torch.no_grad():
                        advice = teacher(images)
                    taught = distillation_loss(second, advice, settings.temperature)
                    loss = (
                        settings.alpha * cross_entropy(first, labels)
                        + (1 - settings.alpha) * taught
                    )
                else:
                    loss = (cross_entropy(first, labels) + cross_entropy(second, labels)) / 2
            self.optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
            self.optimiser.step()
            self.scheduler.step()
            total += loss.detach()
        return total.item() / len(self.training)

    @torch.no_grad()
    def describe(self, teacher: nn.Module) -> list[Tensor]:
        """One pass of `teacher` over an epoch's images, as fitting its head would need."""
        with mixed_precision(self.device, self.settings.precision):
            return [teacher(images).cpu() for images, _ in self._on_device(self.training)]

    @torch.no_grad()
    def macro_f1(self) -> float:
        """On the validation images."""
        self.model.eval()
        truth, answers = [], []
        for images, labels in self._on_device(self.validation):
            truth += labels.tolist()
            answers += sum(self.model(images)).argmax(dim=1).tolist()
        return float(f1_score(truth, answers, average="macro"))

    def _on_device(self, loader: DataLoader) -> Iterable[Sequence[Tensor]]:
        return ([part.to(self.device, non_blocking=True) for part in batch] for batch in loader)


def _loader(root: Path, rows: pd.DataFrame, settings: Settings, training: bool) -> DataLoader:
    pretraining = timm.models.get_pretrained_cfg(settings.student)
    turn = transforms.RandomRotation(settings.rotation, transforms.InterpolationMode.BILINEAR)
    steps = [
        transforms.Resize((settings.image_size,) * 2, transforms.InterpolationMode.BICUBIC),
        *([transforms.RandomHorizontalFlip(), turn] if training else []),
        transforms.ToTensor(),
        transforms.Normalize(pretraining.mean, pretraining.std),
    ]
    folder = ImageFolder(root, transforms.Compose(steps))
    place = {Path(path): number for number, (path, _) in enumerate(folder.samples)}
    sampler = None
    if training:
        weights = 1 / rows["label"].map(rows["label"].value_counts())
        sampler = WeightedRandomSampler(weights.tolist(), settings.images_per_epoch or len(rows))
    # With one thread, several trainings are sharing the machine, and no core is spare.
    workers = GPU_WORKERS if settings.device == "cuda" and torch.get_num_threads() > 1 else 0
    return DataLoader(
        Subset(folder, [place[root / name] for name in rows["id"]]),
        settings.batch_size if training else 32,
        sampler=sampler,
        num_workers=workers,
        persistent_workers=workers > 0,
        multiprocessing_context="fork" if workers else None,
        pin_memory=workers > 0,
    )

"""A grader of two views, as someone competent would write it with timm and torchvision alone.

Run as a program, it is the plain script that `eyelib predict` is timed against.
"""

import sys
from pathlib import Path

import pandas as pd
import timm
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

SIDE, EPOCHS, RATE = 256, 6, 5e-4


class Eyes(Dataset):
    """A table's `macula` and `disc` files as tensors (2, 3, SIDE, SIDE), and any `label`."""

    def __init__(self, root: Path, table: pd.DataFrame, training: bool = False) -> None:
        varied = [
            transforms.RandomHorizontalFlip(),
            transforms.RandomRotation(180, transforms.InterpolationMode.BILINEAR),
            transforms.ColorJitter(0.2, 0.2),
        ]
        steps = [transforms.Resize((SIDE, SIDE)), *(varied if training else [])]
        scaled = transforms.Normalize(
            timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
        )
        self.prepare = transforms.Compose([*steps, transforms.ToTensor(), scaled])
        self.root, self.rows = root, table.to_dict("records")

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> tuple[Tensor, int]:
        row = self.rows[number]
        views = (Image.open(self.root / row[view]).convert("RGB") for view in ("macula", "disc"))
        return torch.stack([*map(self.prepare, views)]), int(row.get("label", 0))


class PlainGrading:
    """A whole ResNet-18, fine-tuned to regress the grade. An eye's is the mean of its views'."""

    def __init__(
        self, root: Path, table: pd.DataFrame, seed: int, device: str, mixed: bool
    ) -> None:
        torch.manual_seed(seed)
        self.device, self.mixed = device, mixed
        self.model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=1)
        self.model.to(device, memory_format=torch.channels_last)
        self.training = DataLoader(
            Eyes(root, table.query("part == 'train'"), True), 8, shuffle=True
        )
        self.validation = DataLoader(Eyes(root, table.query("part == 'validation'")), 8)
        self.optimiser = torch.optim.AdamW(self.model.parameters())
        steps = EPOCHS * len(self.training)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(
            self.optimiser, RATE, steps, pct_start=0.1
        )

    def epoch(self) -> None:
        self.model.train()
        for eyes, grades in self.training:
            loss = torch.nn.functional.smooth_l1_loss(self._grades(eyes), grades.float())
            self.optimiser.zero_grad()
            loss.backward()
            self.optimiser.step()
            self.scheduler.step()

    @torch.no_grad()
    def kappa(self) -> float:
        """On the validation eyes."""
        from sklearn.metrics import cohen_kappa_score  # which the program below has no use for

        self.model.eval()
        pairs = [
            (grades, self._grades(eyes).round().clamp(0, 4)) for eyes, grades in self.validation
        ]
        truth, answers = (torch.cat(part).int() for part in zip(*pairs, strict=True))
        return float(cohen_kappa_score(truth, answers, weights="quadratic"))

    def _grades(self, eyes: Tensor) -> Tensor:
        with torch.autocast(self.device, torch.bfloat16, self.mixed):
            return (
                self.model(eyes.flatten(0, 1).to(self.device)).float().view(-1, 2).mean(dim=1).cpu()
            )


@torch.no_grad()
def describe(table: Path, trunk: str, stage: int, device: str) -> None:
    """Pool one stage of `trunk` for each eye, which is all but the last step of a prediction."""
    model = (
        timm.create_model(trunk, True, features_only=True, out_indices=[stage]).eval().to(device)
    )
    loader = DataLoader(Eyes(table.parent, pd.read_csv(table)), 4, num_workers=2)
    grids = (model(eyes.flatten(0, 1).to(device))[0] for eyes, _ in loader)
    print(torch.cat([grid.mean(dim=(2, 3)).cpu() for grid in grids]).shape)


if __name__ == "__main__":
    describe(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4])

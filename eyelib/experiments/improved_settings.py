"""Every choice that shapes a run of the improved recipe. What is left unsaid follows the data."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from eyelib.data.boxes import Merging
from eyelib.data.framing import Framing
from eyelib.data.fundus import Enhancement
from eyelib.data.manifest import Manifest
from eyelib.data.survey import modality_of
from eyelib.errors import EyelibError, suggest
from eyelib.experiments.common_settings import (
    VIT,
    CommonSettings,
    Count,
    Listed,
    Positive,
    checked,
)

RECIPES = ("published", "improved")
FLIPS = [(), (-1,), (-2,), (-1, -2)]  # none, left to right, upside down, and both


class ImprovedSettings(CommonSettings):
    """Make them with `settings_for` or `two_view_settings`, and `recipe="improved"`."""

    epsilon: ClassVar[None] = None  # the sums for the closed form have no noise
    has_teacher: ClassVar[bool] = False
    merging: ClassVar[Merging] = Merging(candidates=1000, overlap=0.4, votes=True)
    single_view: ClassVar[str] = "whole"  # a photograph is never cut into two views
    recipe: Literal["improved"] = "improved"  # type: ignore[assignment]
    eyes: bool = False  # a row is an eye, as `two_view_settings` makes it
    views: int = Field(2, ge=1, le=2)  # how many of an eye's photographs are read

    image_size: Count = Field(160, le=1024, multiple_of=16)  # the input's height, in pixels
    aspect: Positive = Field(1.0, le=8)  # its width over its height
    band: bool = False  # cut out an OCT scan's band of retina, and flatten it
    enhance: Enhancement = "none"  # of a fundus photograph

    trunk: str = VIT.format("tiny")  # a timm network
    # The ViT's blocks or the CNN's stages that are read, from 1. Later ones are cut off.
    layers: Annotated[tuple[Count, ...], Listed] = Field((4, 6), min_length=1)
    frozen: float = Field(0.0, ge=0, le=1)  # the share of its weights, from the input on, that stay
    rank: int = Field(0, ge=0, le=1024)  # above 0, LoRA trains in place of a ViT's own weights
    deviation: bool = True  # pool each channel's deviation beside its mean
    ordinal: bool = False  # grade by one severity
    per_grade: bool = False  # add a score for each grade to that
    closed_form: bool = True  # start the head from the training images' sums
    shrinkage: Positive = 0.3  # what that fit adds to the covariance's diagonal

    rounds: Count = 20  # the rounds to run; the last is kept
    epoch_share: float = Field(0.5, gt=0, le=1)  # an epoch's draws for each training image
    learning_rate: Positive | None = None  # the trunk's peak rate; None follows the sites
    head_rate: Positive = 2.5  # the heads' rate, as a multiple of that
    label_smoothing: float = Field(0.1, ge=0, lt=1)  # spreads this share of each label
    box_weight: float = Field(1.0, ge=0)  # the boxes' loss, beside the grade's
    rotation: float = Field(0.0, ge=0, le=180)  # the largest random turn, in degrees
    jitter: float = Field(1.0, ge=0, le=2)  # how far scale, light, blur and noise vary
    copies: Count | None = None  # fixed versions of each image; None augments afresh
    flips: int = Field(2, ge=1, le=4)  # a prediction is the mean over so many flipped copies

    @property
    def method(self) -> str:
        return "improved"

    @property
    def by_eye(self) -> bool:
        return self.eyes

    @property
    def peak_rate(self) -> float:
        """`learning_rate`, where None is higher for LoRA, and where sites' steps are averaged."""
        usual = 4e-4 if self.federated and self.clients > 1 else 1e-4
        return self.learning_rate or usual * (10 if self.rank else 1)

    @property
    def framing(self) -> Framing:
        width = 16 * max(1, round(self.image_size * self.aspect / 16))
        # The fundus or the band fills only a part of the picture.
        return Framing(self.image_size, width, self.band, self.enhance, draft=width * 5 // 4)

    @property
    def sampling(self) -> dict[str, float]:
        # Full balance would show a rare class's few images so often that they are learnt by heart.
        return {"balance": 0.5, "epoch_share": self.epoch_share}

    def but(self, **changes: object) -> Self:
        return super().but(**changes)._stating(self.model_fields_set | set(changes))

    def for_data(self, manifest: Manifest) -> Self:
        if self.band and manifest.fundus and "band" in self.model_fields_set:
            raise EyelibError("`band` is for OCT scans, and these are fundus photographs.")
        if self.box_weight != 1 and not manifest.boxed_kinds:
            raise EyelibError("`box_weight` has no effect unless the data has boxes.")
        kind = "boxes" if self.eyes and manifest.boxed_kinds else modality_of(manifest)
        twice = self.eyes and manifest.table["macula"].equals(manifest.table["disc"])
        return self.for_kind(kind, bool(manifest.grades), views=1 if twice else 2)

    def for_kind(self, kind: str, graded: bool, views: int = 2) -> Self:
        """These settings, with all that wasn't stated as suits one of the kinds in `USUAL`."""
        stated = self.model_dump(exclude_unset=True)
        if stated.get("ordinal") and not graded:
            raise EyelibError("`ordinal` needs classes in order. State them as `grades`.")
        if stated.get("enhance", "none") != "none" and kind not in ("fundus", "boxes"):
            raise EyelibError("`enhance` is for fundus photographs. Leave it out.")
        if kind == "boxes" and 0 < stated.get("rotation", 0) <= 45:
            raise EyelibError("Boxes get only quarter turns, so `rotation` must be 0 or over 45.")
        return _usual(type(self), kind, stated, ordinal=graded, views=views)

    def needs(self) -> list[tuple[str, object, str]]:
        return super().needs() + [
            ("rank", self.frozen < 1, "`frozen` is under 1"),
            ("jitter rotation", self.copies != 1, "`copies` isn't 1"),
            ("label_smoothing", self.loss == "cross_entropy", "`loss` is cross_entropy"),
            ("per_grade", self.ordinal, "`ordinal` is True"),
            ("lora_alpha", self.rank, "`rank` is above 0"),
            ("shrinkage", self.closed_form, "`closed_form` is True"),
            ("views box_weight", self.eyes, "the data has two views or boxes"),
        ]

    def conflicts(self) -> dict[str, str]:
        found = super().conflicts()
        if self.label_smoothing and "label_smoothing" in self.model_fields_set:
            found["loss"] = "`label_smoothing` is an option of the cross-entropy that it replaces"
        return found

    def _stating(self, names: set[str]) -> Self:
        return self.model_construct(names, **dict(self))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if list(self.layers) != sorted(set(self.layers)):
            raise ValueError("`layers` must rise, as in 4,6")
        if self.eyes and self.aspect != 1:
            raise ValueError("An eye's views are square, so leave `aspect` out")
        return self


FUNDUS: dict[str, Any] = {
    "image_size": 256,
    "enhance": "local",
    "trunk": "convnext_tiny.fb_in22k_ft_in1k",
    "layers": (3,),
    "frozen": 1.0,
    "per_grade": True,
    "learning_rate": 2e-4,
    "shrinkage": 1.5,
    "copies": 2,
    "flips": 1,
    "rounds": 3,
    "epoch_share": 1.0,
    "weighted_sampling": False,
    "label_smoothing": 0.0,
    "rotation": 180.0,
}
BOXES = FUNDUS | {
    "image_size": 512,
    "trunk": "resnet18.a1_in1k",
    "layers": (3, 4),
    "frozen": 0.06,
    "copies": None,
    "flips": 2,
    "per_grade": False,
    "closed_form": False,
    "rounds": 10,
    "batch_size": 4,
    "learning_rate": 6e-4,
    "head_rate": 5.0,
}
# By the kind of data, how the size `full` differs from the class's own defaults
USUAL: dict[str, dict[str, Any]] = {
    "other": {},
    "oct": {"band": True, "image_size": 112, "aspect": 2.0},
    "fundus": FUNDUS,
    "boxes": BOXES,
}
SMOKE = {"pretrained": False, "image_size": 32, "rounds": 2, "images_per_epoch": 24}
QUICK_SCANS = {"rounds": 4, "images_per_epoch": 240}
QUICK_EYES = {"image_size": 192, "rounds": 3, "images_per_epoch": 160}
TINY_VIT = SMOKE | {"trunk": "test_vit", "layers": (1, 2)}
TINY_CNN = SMOKE | {"trunk": "test_resnet", "layers": (3, 4), "image_size": 64}
SIZES: dict[str, dict[str, dict[str, Any]]] = {
    "smoke": {"other": TINY_VIT, "oct": TINY_VIT, "fundus": TINY_CNN, "boxes": TINY_CNN},
    "quick": {"other": QUICK_SCANS, "oct": QUICK_SCANS, "fundus": QUICK_EYES, "boxes": QUICK_EYES},
    "full": {},
    "paper": {},  # it has no paper, but a build may give that size to every chapter
}


def is_improved(changes: dict[str, object]) -> bool:
    """Whether some changes to a size's settings ask for this recipe."""
    if (recipe := changes.get("recipe") or RECIPES[0]) not in RECIPES:
        raise EyelibError(f"`recipe` can't be {recipe!r}. {suggest(str(recipe), RECIPES)}")
    return recipe == "improved"


def improved_settings(size: str, kind: str, changes: dict[str, object]) -> ImprovedSettings:
    """The settings of a named size, with `changes`. They suit `kind` until they meet their data."""
    if not isinstance(size, str) or size not in SIZES:
        raise EyelibError(f"`size` can't be {size!r}. {suggest(str(size), SIZES)}")
    stated = {name: value for name, value in changes.items() if value is not None}
    if "epsilon" in stated:
        raise EyelibError("`epsilon` needs the published `recipe`: this one sends sums unnoised.")
    eyes = {"eyes": True, "federated": False} if kind != "oct" else {}
    return _usual(ImprovedSettings, kind, {"size": size} | eyes | stated, ordinal=bool(eyes))


def _usual(cls: Any, kind: str, stated: dict[str, Any], **of_data: object) -> Any:  # noqa: ANN401
    usual = USUAL[kind] | SIZES[stated["size"]].get(kind, {}) | of_data
    settings = checked(cls, usual | stated)
    return settings.refusing_idle(stated.keys() - {"clients"}, stated)._stating(set(stated))

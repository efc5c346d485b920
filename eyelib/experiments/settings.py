"""Every choice that shapes a run of paper 1, and the four named sizes."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from eyelib.experiments.common_settings import VIT, CommonSettings, Count, Listed, Positive, sized
from eyelib.experiments.improved_settings import improved_settings, is_improved

# What differential privacy needs of the other settings, and why.
PRIVACY_NEEDS: dict[str, tuple[object, str]] = {
    "alpha": (1, "the teacher's head is fitted without noise"),
    "weighted_sampling": (False, "class weights are counted from private labels"),
    "images_per_epoch": (None, "each image must be drawn by a coin of its own"),
    "rotation": (0, "private training doesn't augment"),
    "baseline": (None, "only the paper's model keeps each image's gradient apart"),
    "federated": (True, "pooled rounds are chosen by validation; one site is `clients=1`"),
    "init": (None, "those weights may have learnt from the same images without noise"),
}


class Settings(CommonSettings):
    """Paper 1's settings. Make them with `settings_for`."""

    student: str = VIT.format("tiny")  # a timm ViT or DeiT
    baseline: str | None = None  # a rival in its place, or any timm network
    blocks: Count | None = None  # keep only this many transformer blocks
    # One token grid for each
    patch_sizes: Annotated[tuple[Count, ...], Listed] = Field((16, 32), min_length=1)
    # LoRA and the new layers; the heads alone; or all, with no LoRA
    trains: Literal["adapters", "heads", "all"] = "adapters"
    rank: int = Field(8, ge=0, le=1024)  # LoRA's rank; 0 leaves the encoder frozen
    # The projections that LoRA adapts
    targets: Annotated[tuple[Literal["query", "key", "value"], ...], Listed] = Field(
        ("query", "key"), min_length=1
    )
    freeze_a: bool = False  # train only B, which makes averaging exact

    teacher: str = VIT.format("large")  # a timm ViT, kept frozen
    alpha: float = Field(0.8, ge=0, le=1)  # the labels' weight; 1 means no teacher
    temperature: Positive = 2.0  # softens both sides of the distillation loss
    label_smoothing: float = Field(0.0, ge=0, lt=1)  # spreads this share of each label
    teacher_image_size: Count = Field(224, le=1024)  # the teacher's input, in pixels
    cache_teacher: bool = True  # ask the teacher once about each plain image
    teacher_rounds: Count = 20  # rounds that fit the teacher's head

    patience: Count = 10  # stop after this many rounds without a gain
    embedding_rate: Positive = 0.005  # the patch embeddings' share of that rate
    encoder_rate: Positive = 0.05  # fine-tuned weights' share of that rate
    rotation: float = Field(10.0, ge=0, le=180)  # the largest random turn, in degrees

    epsilon: Positive | None = None  # differential privacy, for one image
    delta: float = Field(1e-5, gt=0, le=1e-3)  # the guarantee's delta
    sampling_rate: float = Field(0.25, gt=0, le=1)  # an image's chance in a private step
    clip: Positive = 1.0  # the longest that an image's gradient may be

    @property
    def budget(self) -> dict[str, Any]:
        """All that the guarantee depends on."""
        names = ("epsilon", "delta", "sampling_rate", "clip", "rounds", "local_epochs")
        return {name: getattr(self, name) for name in names}

    @property
    def method(self) -> str:
        return "private" if self.epsilon else "federated_deit"

    @property
    def has_teacher(self) -> bool:
        return self.alpha < 1

    def needs(self) -> list[tuple[str, object, str]]:
        teacher = "teacher temperature teacher_image_size cache_teacher teacher_rounds"
        lora = self.rank and self.trains == "adapters"
        return super().needs() + [
            (teacher, self.has_teacher, "`alpha` is under 1"),
            ("student blocks patch_sizes embedding_rate", not self.baseline, "`baseline` is None"),
            ("lora_alpha targets freeze_a", lora, "`rank` is above 0, and `trains` is adapters"),
            ("delta sampling_rate clip", self.epsilon, "`epsilon` is set"),
        ]

    def conflicts(self) -> dict[str, str]:
        found = super().conflicts()
        if self.alpha == 0:
            found["loss"] = "`alpha` is 0, so the labels count for nothing"
        if self.label_smoothing:
            found["loss"] = "`label_smoothing` is an option of the cross-entropy that it replaces"
        if self.epsilon:
            reason = "`epsilon` needs each image's gradient kept apart, which can't be checked"
            found |= {"model": reason, "loss": reason}
        return found

    @model_validator(mode="after")
    def _nothing_voids_the_guarantee(self) -> Self:
        for name, (needed, why) in PRIVACY_NEEDS.items() if self.epsilon else []:
            if getattr(self, name) != needed:
                raise ValueError(f"`epsilon` needs `{name}` to be {needed}, because {why}")
        if self.epsilon and self.strategy == "fedprox":
            raise ValueError("`epsilon` needs a `strategy` other than fedprox")
        if self.epsilon and self.trains == "all":
            raise ValueError("`epsilon` needs `trains` to be heads or adapters")
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.baseline and any(self.image_size % patch for patch in self.patch_sizes):
            raise ValueError(
                f"`image_size` ({self.image_size}) must be a multiple of each of "
                f"`patch_sizes` {self.patch_sizes}"
            )
        if self.label_smoothing and self.loss != "cross_entropy":
            raise ValueError("`label_smoothing` needs `loss` to be cross_entropy")
        return self


SIZES: dict[str, dict[str, Any]] = {
    "smoke": {
        "student": "test_vit",
        "teacher": "test_vit",
        "pretrained": False,
        "blocks": 2,
        "image_size": 64,
        "teacher_image_size": 32,
        "teacher_rounds": 2,
        "rounds": 2,
        "images_per_epoch": 40,
        "learning_rate": 5e-3,
    },
    "quick": {
        "teacher": VIT.format("small"),
        "image_size": 128,
        "teacher_image_size": 128,
        "rounds": 4,
        "images_per_epoch": 240,
        "learning_rate": 5e-3,  # so few steps can bear it, pooled or not
    },
    "full": {},
    "paper": {
        "rounds": 60,
        "precision": "float32",
        "cache_teacher": False,
    },
}
# Chosen on OCTDL's validation images.
FOR_PRIVACY: dict[str, Any] = {"trains": "heads", "local_epochs": 8, "learning_rate": 0.05}


def settings_for(size: str = "quick", **changes: object) -> Any:  # noqa: ANN401
    """The settings of a named size, with `changes`. A change of None keeps the size's own value.

    With `epsilon`, the size first takes on what privacy needs, and a recipe that suits the noise.
    They are `Settings`, or with `recipe="improved"`, `ImprovedSettings`.
    """
    if is_improved(changes):
        return improved_settings(size, "oct", changes)
    private = {name: needed for name, (needed, _) in PRIVACY_NEEDS.items()} | FOR_PRIVACY
    sizes = {name: own | private for name, own in SIZES.items()}
    return sized(Settings, sizes if changes.get("epsilon") else SIZES, size, **changes)

"""Every choice that shapes a run of paper 1, and the four named sizes."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from eyelib.experiments.common_settings import VIT, CommonSettings, Count, Listed, Positive, sized

BaselineName = Literal[
    "vit", "resnet", "dinov2", "deit", "vit_mae", "regnet", "convnext_v2", "swin",
    "efficientformer", "cvt", "segformer",
]  # fmt: skip
BASELINE_NAMES: tuple[str, ...] = get_args(BaselineName)
# What differential privacy needs of the other settings, and why.
PRIVACY_NEEDS: dict[str, tuple[object, str]] = {
    "alpha": (1, "the teacher's head is fitted without noise"),
    "weighted_sampling": (False, "class weights are counted from private labels"),
    "images_per_epoch": (None, "each image must be drawn by a coin of its own"),
    "rotation": (0, "private training doesn't augment"),
    "baseline": (None, "only the paper's model keeps each image's gradient apart"),
    "federated": (True, "pooled rounds are chosen by validation; one site is `clients=1`"),
}


class Settings(CommonSettings):
    """Make one with `settings_for`."""

    student: str = Field(VIT.format("tiny"), description="A timm ViT or DeiT")
    baseline: BaselineName | None = Field(None, description="An ordinary network in its place")
    pretrained: bool = Field(True, description="Start from published weights")
    blocks: Count | None = Field(None, description="Keep only this many transformer blocks")
    image_size: Count = Field(224, le=1024, description="The side of the square input, in pixels")
    patch_sizes: Annotated[tuple[Count, ...], Listed] = Field(
        (16, 32), min_length=1, description="One token grid for each"
    )
    trains: Literal["adapters", "heads", "all"] = Field(
        "adapters", description="LoRA and the new layers; the heads alone; or all, with no LoRA"
    )
    rank: int = Field(8, ge=0, le=1024, description="LoRA's rank; 0 leaves the encoder frozen")
    targets: Annotated[tuple[Literal["query", "key", "value"], ...], Listed] = Field(
        ("query", "key"), min_length=1, description="The projections that LoRA adapts"
    )
    freeze_a: bool = Field(False, description="Train only B, which makes averaging exact")

    teacher: str = Field(VIT.format("large"), description="A timm ViT, kept frozen")
    alpha: float = Field(0.8, ge=0, le=1, description="The labels' weight; 1 means no teacher")
    temperature: Positive = Field(2.0, description="Softens both sides of the distillation loss")
    label_smoothing: float = Field(0.0, ge=0, lt=1, description="Spreads this share of each label")
    teacher_image_size: Count = Field(224, le=1024, description="The teacher's input, in pixels")
    cache_teacher: bool = Field(True, description="Ask the teacher once about each plain image")
    teacher_rounds: Count = Field(20, description="Rounds that fit the teacher's head")

    patience: Count = Field(10, description="Stop after this many rounds without a gain")
    embedding_rate: Positive = Field(0.005, description="The patch embeddings' share of that rate")
    encoder_rate: Positive = Field(0.05, description="Fine-tuned weights' share of that rate")
    rotation: float = Field(10.0, ge=0, le=180, description="The largest random turn, in degrees")

    epsilon: Positive | None = Field(None, description="Differential privacy, for one image")
    delta: float = Field(1e-5, gt=0, le=1e-3, description="The guarantee's delta")
    sampling_rate: float = Field(
        0.25, gt=0, le=1, description="An image's chance in a private step"
    )
    clip: Positive = Field(1.0, description="The longest that an image's gradient may be")

    @property
    def budget(self) -> dict[str, Any]:
        """All that the guarantee depends on."""
        names = ("epsilon", "delta", "sampling_rate", "clip", "rounds", "local_epochs")
        return {name: getattr(self, name) for name in names}

    @model_validator(mode="after")
    def _nothing_voids_the_guarantee(self) -> Self:
        for name, (needed, why) in PRIVACY_NEEDS.items() if self.epsilon else []:
            if getattr(self, name) != needed:
                raise ValueError(f"`epsilon` needs `{name}` to be {needed}, because {why}")
        if self.epsilon and self.trains == "all":
            raise ValueError("`epsilon` needs `trains` to be heads or adapters")
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if any(self.image_size % patch for patch in self.patch_sizes):
            raise ValueError(
                f"`image_size` ({self.image_size}) must be a multiple of each of "
                f"`patch_sizes` {self.patch_sizes}"
            )
        if self.baseline and (self.trains != "adapters" or self.freeze_a):
            raise ValueError("`trains` and `freeze_a` don't apply to a `baseline`")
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


def settings_for(size: str = "quick", **changes: object) -> Settings:
    """The settings of a named size, with `changes`. A change of None keeps the size's own value.

    With `epsilon`, the size first takes on what privacy needs, and a recipe that suits the noise.
    """
    private = {name: needed for name, (needed, _) in PRIVACY_NEEDS.items()} | FOR_PRIVACY
    sizes = {name: own | private for name, own in SIZES.items()}
    return sized(Settings, sizes if changes.get("epsilon") else SIZES, size, **changes)

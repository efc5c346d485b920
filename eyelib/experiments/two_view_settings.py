"""Every choice that shapes a run of paper 2, and the four named sizes."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from eyelib.data.fundus import Enhancement
from eyelib.experiments.common_settings import VIT, CommonSettings, Count, Positive, sized


class TwoViewSettings(CommonSettings):
    """Make one with `two_view_settings`."""

    federated: bool = Field(False, description="Train at several sites, through Flower")
    variant: Literal["m1", "m2", "m3", "m4"] = Field(
        "m3", description="Macula only, concatenation, cross-attention, or that with PSO"
    )
    single_view: Literal["macula", "disc", "whole"] = Field(
        "macula", description="What m1 reads; whole is IDRiD's uncropped photograph"
    )
    only_network: Literal["cnn", "vit"] | None = Field(
        None, description="Take the tokens from this network alone"
    )
    cross_attention: bool = Field(True, description="Off leaves m3 and m4 the plain sum of Eq. 3")
    fixed_weights: bool = Field(False, description="Hold both mixing weights at one half")
    hold_out: bool = Field(False, description="Leave out the eyes that m4 gives to its swarm")
    cnn: str = Field("resnet18.a1_in1k", description="A timm ResNet")
    cnn_stages: int = Field(3, ge=3, le=4, description="How many of its four stages are used")
    vit: str = Field(VIT.format("tiny"), description="A timm ViT with 16 px patches")
    pretrained: bool = Field(True, description="Start from published weights")
    share_encoders: bool = Field(True, description="Both views use one CNN and one ViT")
    trains: Literal["heads", "upper", "all"] | None = Field(
        None, description="heads: new layers; upper: the CNN's upper half too; or all"
    )
    rank: int | None = Field(
        None, ge=0, le=1024, description="LoRA's rank on the ViT; 0 is no LoRA"
    )
    image_size: Count = Field(384, le=1024, multiple_of=32, description="A view's side, in pixels")
    halve_for_vit: bool = Field(True, description="The ViT sees each view at half that size")
    enhance: Enhancement = Field(
        "local", description="local contrast, equalise as the paper does, or none"
    )
    copies: Count | None = Field(3, description="Versions of each view; None augments afresh")

    grade_weight: float = Field(1.0, ge=0, description="Eq. 16's alpha")
    box_weight: float = Field(0.7, ge=0, description="Eq. 16's beta")
    penalty_weight: float = Field(1e-6, ge=0, description="Eq. 16's gamma, times Eq. 15's lambda")
    rounds: Count = Field(8, description="The rounds to run; the last is kept")
    learning_rate: Positive = Field(1e-3, description="Adam's peak rate")
    encoder_rate: Positive = Field(0.5, description="The pretrained weights' share of that rate")
    weight_decay: float = Field(0.0, ge=0, description="AdamW's decay, on top of Eq. 15")
    weighted_sampling: bool = Field(False, description="Draw eyes by paper 1's Eq. 3")
    particles: int = Field(6, ge=2, description="The size of m4's swarm")
    iterations: Count = Field(6, description="The swarm's steps in each search")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.single_view != "macula" and self.variant != "m1":
            raise ValueError("`single_view` needs `variant` to be m1")
        if self.only_network and self.variant == "m4":
            raise ValueError("`only_network` fixes a weight that m4 would search. Use m3")
        return self

    @property
    def trained_layers(self) -> str:
        """`trains`, where None keeps a federation's messages small."""
        return self.trains or ("heads" if self.federated else "upper")

    @property
    def lora_rank(self) -> int:
        """`rank`, where None means LoRA in a federation only."""
        return (8 if self.federated else 0) if self.rank is None else self.rank

    @property
    def caches_lower_layers(self) -> bool:
        """Only frozen layers can be cached, and only pictures that return are worth it."""
        return self.copies is not None and self.trained_layers != "all" and not self.lora_rank


SIZES: dict[str, dict[str, Any]] = {
    "smoke": {
        "cnn": "test_resnet",
        "vit": "test_vit",
        "pretrained": False,
        "image_size": 64,
        "rounds": 2,
        "images_per_epoch": 24,
        "particles": 3,
        "iterations": 3,
    },
    "quick": {
        "image_size": 160,
        "copies": 1,
        "rounds": 4,
        "images_per_epoch": 240,
        "batch_size": 4,
        "learning_rate": 5e-4,
    },
    "full": {},
    "paper": {
        "image_size": 224,
        "enhance": "equalise",
        "copies": None,
        "cnn_stages": 4,
        "halve_for_vit": False,
        "share_encoders": False,
        "trains": "all",
        "rounds": 50,
        "batch_size": 16,
        "learning_rate": 1e-4,
        "encoder_rate": 1.0,
        "precision": "float32",
    },
}
# Boxes take more or longer steps to learn than grades do, so their chapters start from these.
FOR_BOXES: dict[str, dict[str, Any]] = {
    "quick": {"rounds": 3, "batch_size": 8, "learning_rate": 2e-3},
    "full": {"rounds": 12, "batch_size": 4},
}


def two_view_settings(
    size: str = "quick", for_boxes: bool = False, **changes: object
) -> TwoViewSettings:
    """The settings of a named size, with `changes`. A change of None keeps the size's own value."""
    sizes = {name: own | FOR_BOXES.get(name, {}) for name, own in SIZES.items()}
    return sized(TwoViewSettings, sizes if for_boxes else SIZES, size, **changes)

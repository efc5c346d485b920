"""Every choice that shapes a run of paper 2, and the four named sizes."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from eyelib.data.framing import Framing
from eyelib.data.fundus import Enhancement
from eyelib.experiments.common_settings import VIT, CommonSettings, Count, Positive, sized
from eyelib.experiments.improved_settings import improved_settings, is_improved


class TwoViewSettings(CommonSettings):
    """Paper 2's settings. Make them with `two_view_settings`."""

    federated: bool = False  # train at several sites, through Flower
    # Macula only, concatenation, cross-attention, or that with PSO
    variant: Literal["m1", "m2", "m3", "m4"] = "m3"
    # What m1 reads; whole is IDRiD's uncropped photograph
    single_view: Literal["macula", "disc", "whole"] = "macula"
    only_network: Literal["cnn", "vit"] | None = None  # take the tokens from this network alone
    cross_attention: bool = True  # off leaves m3 and m4 the plain sum of Eq. 3
    fixed_weights: bool = False  # hold both mixing weights at one half
    hold_out: bool = False  # leave out the eyes that m4 gives to its swarm
    cnn: str = "resnet18.a1_in1k"  # a timm CNN
    cnn_stages: int = Field(3, ge=3, le=4)  # how many of its four stages are used
    vit: str = VIT.format("tiny")  # a timm ViT with 16 px patches
    share_encoders: bool = True  # both views use one CNN and one ViT
    # Heads: new layers; upper: the CNN's upper half too; or all
    trains: Literal["heads", "upper", "all"] | None = None
    rank: int | None = Field(None, ge=0, le=1024)  # LoRA's rank on the ViT; 0 is no LoRA
    image_size: Count = Field(384, le=1024, multiple_of=32)  # a view's side, in pixels
    halve_for_vit: bool = True  # the ViT sees each view at half that size
    enhance: Enhancement = "local"  # local contrast, equalise as the paper does, or none
    copies: Count | None = 3  # versions of each view; None augments afresh

    grade_weight: float = Field(1.0, ge=0)  # Eq. 16's alpha
    box_weight: float = Field(0.7, ge=0)  # Eq. 16's beta
    penalty_weight: float = Field(1e-6, ge=0)  # Eq. 16's gamma, times Eq. 15's lambda
    rounds: Count = 8  # the rounds to run; the last is kept
    learning_rate: Positive = 1e-3  # Adam's peak rate
    encoder_rate: Positive = 0.5  # the pretrained weights' share of that rate
    weight_decay: float = Field(0.0, ge=0)  # AdamW's decay, on top of Eq. 15
    weighted_sampling: bool = False  # draw eyes by paper 1's Eq. 3
    particles: int = Field(6, ge=2)  # the size of m4's swarm
    iterations: Count = 6  # the swarm's steps in each search

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.single_view != "macula" and self.variant != "m1":
            raise ValueError("`single_view` needs `variant` to be m1")
        if self.only_network and self.variant == "m4":
            raise ValueError("`only_network` fixes a weight that m4 would search. Use m3")
        return self

    @property
    def method(self) -> str:
        return "two_view"

    @property
    def by_eye(self) -> bool:
        return True

    @property
    def framing(self) -> Framing:
        return Framing(self.image_size, self.image_size, enhance=self.enhance)

    @property
    def views(self) -> int:
        """How many of an eye's views the model reads."""
        return 1 if self.variant == "m1" else 2

    def needs(self) -> list[tuple[str, object, str]]:
        return super().needs() + [
            ("particles iterations", self.variant == "m4", "`variant` is m4"),
            ("cross_attention", self.variant in ("m3", "m4"), "`variant` is m3 or m4"),
            ("lora_alpha", self.lora_rank, "`rank` is above 0"),
            ("copies", self.caches_lower_layers, "`rank` is 0, and `trains` isn't all"),
        ]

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


def two_view_settings(size: str = "quick", for_boxes: bool = False, **changes: object) -> Any:  # noqa: ANN401
    """The settings of a named size, with `changes`. A change of None keeps the size's own value.

    They are `TwoViewSettings`, or with `recipe="improved"`, `ImprovedSettings`.
    """
    if is_improved(changes):
        return improved_settings(size, "boxes" if for_boxes else "fundus", changes)
    sizes = {name: own | FOR_BOXES.get(name, {}) for name, own in SIZES.items()}
    return sized(TwoViewSettings, sizes if for_boxes else SIZES, size, **changes)

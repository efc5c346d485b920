"""The settings that both papers' runs have, and how any settings are checked."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from eyelib.data.own.description import clean
from eyelib.errors import EyelibError, bullet_list, suggest

VIT = "vit_{}_patch16_224.augreg_in21k_ft_in1k"


def _split_text(value: object) -> object:
    """papermill's `-p` gives "16,32" or "[16, 32]" as text, and a lone 16 as a number."""
    if isinstance(value, str | int):
        return [item.strip(" '\"") for item in str(value).strip("[]()").split(",") if item.strip()]
    return value


def _as_name(value: object) -> object:
    """papermill's `-p` turns the site 2 into a number."""
    return clean(str(value)) if type(value) in (int, str) else value


Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Precision = Literal["auto", "float32", "bfloat16", "float16"]
Listed = BeforeValidator(_split_text)


class CommonSettings(BaseModel):
    """The defaults are the `full` size. Vary them with `but`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    size: str = Field("full", description="The size that these settings started from")
    seed: Seed = Field(0, description="Seeds the new weights, the sampling and the augmentation")
    device: Literal["auto", "cpu", "cuda", "mps"] = Field("auto", description="Where to train")
    precision: Precision = Field(
        "auto", description="The arithmetic; auto is mixed where the hardware has it"
    )

    fold: int = Field(0, ge=0, le=4, description="The test fold, 0 to 4")
    split_seed: Seed = Field(0, description="Fixes the folds and the sites")
    split_by: Literal["group", "image"] = Field(
        "group", description="What stays on one side of a split; image leaks"
    )
    federated: bool = Field(True, description="Train by Algorithm 1, or else on pooled images")
    clients: Count = Field(5, description="The number of sites")
    partition: Literal["iid", "dirichlet"] = Field("iid", description="How sites get classes")
    concentration: Positive = Field(0.5, description="Dirichlet's parameter; lower is more skewed")
    only_site: Count | None = Field(None, description="Train on this site's images alone")
    holdout_site: Annotated[str | None, BeforeValidator(_as_name)] = Field(
        None, description="A site of your table, kept for external validation"
    )

    rounds: Count = Field(16, description="The most rounds to run")
    local_epochs: Count = Field(1, description="Epochs at each site in a round")
    images_per_epoch: Count | None = Field(
        None, description="The most draws in an epoch, over all sites"
    )
    batch_size: Count = Field(8, description="The most images in a step")
    learning_rate: Positive | None = Field(
        None, description="AdamW's peak rate; None is 0.001 for each site, up to 0.005"
    )
    weight_decay: float = Field(0.01, ge=0, description="AdamW's decay")
    weighted_sampling: bool = Field(True, description="Draw images by Eq. 3")

    @property
    def peak_rate(self) -> float:
        """`learning_rate`, where None follows the number of sites whose steps are averaged.

        Averaging steadies the steps. Without it, a long run at five sites' rate collapses.
        """
        return self.learning_rate or min(self.clients if self.federated else 1, 5) / 1000

    def but(self, **changes: object) -> Self:
        """A checked copy with some settings changed."""
        return _checked(type(self), self.model_dump() | changes)

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_value_for_a_number(cls, value: object, info: ValidationInfo) -> object:
        if (
            isinstance(value, bool)
            and cls.model_fields[str(info.field_name)].annotation is not bool
        ):
            raise ValueError("True and False don't apply to it")
        return value

    @model_validator(mode="after")
    def _one_site_of_several(self) -> Self:
        if self.only_site and (self.federated or self.only_site > self.clients):
            raise ValueError("`only_site` needs `federated` off, and must be at most `clients`")
        return self


Kind = TypeVar("Kind", bound=CommonSettings)


def sized(kind: type[Kind], sizes: dict[str, dict[str, Any]], size: str, **changes: object) -> Kind:
    """The settings of a named size, with `changes`. A change of None keeps the size's own value."""
    if not isinstance(size, str) or size not in sizes:
        raise EyelibError(f"`size` can't be {size!r}. {suggest(str(size), sizes)}")
    given = {name: value for name, value in changes.items() if value is not None}
    return _checked(kind, {"size": size, **sizes[size], **given})


def _checked(kind: type[Kind], values: dict[str, Any]) -> Kind:
    try:
        return kind(**values)
    except ValidationError as error:
        problems = []
        for found in error.errors():
            reason = found["msg"].removeprefix("Value error, ")
            if not found["loc"]:
                problems.append(reason)
            elif (name := str(found["loc"][0])) not in kind.model_fields:
                problems.append(f"There is no `{name}`. {suggest(name, kind.model_fields)}")
            elif found["type"] != "too_short" or not problems:  # a bad item also shortens its list
                problems.append(f"`{name}` can't be {found['input']!r}. {reason}.")
        raise EyelibError(f"Bad settings:{bullet_list(problems)}") from None

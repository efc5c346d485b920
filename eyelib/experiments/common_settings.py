"""The settings that both papers' runs have, and how any settings are checked."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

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

from eyelib.data.boxes import PLAIN, Merging
from eyelib.data.framing import Framing
from eyelib.data.manifest import Manifest
from eyelib.data.own.description import clean
from eyelib.errors import EyelibError, bullet_list, suggest
from eyelib.storage import run_folder_of

VIT = "vit_{}_patch16_224.augreg_in21k_ft_in1k"
# Settings that are refused wherever they would have no effect. A chapter refuses all that are so.
STRICT = ("focal_gamma", "strategy", "proximal_mu", "server_rate", "lora_alpha")


def _split_text(value: object) -> object:
    """papermill's `-p` gives "16,32" or "[16, 32]" as text, and a lone 16 as a number."""
    if isinstance(value, str | int):
        return [item.strip(" '\"") for item in str(value).strip("[]()").split(",") if item.strip()]
    return value


def _as_name(value: object) -> object:
    """papermill's `-p` turns the site 2 into a number."""
    return clean(str(value)) if type(value) in (int, str) else value


def _whole_path(value: object) -> object:
    """A run may be reopened from another working directory."""
    return str(run_folder_of(value).absolute()) if isinstance(value, str | Path) else value


Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Precision = Literal["auto", "float32", "bfloat16", "float16"]
Listed = BeforeValidator(_split_text)
File = Annotated[str | None, BeforeValidator(_whole_path)]


class CommonSettings(BaseModel):
    """The settings that both papers have, at the size `full`. Vary them with `but`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    merging: ClassVar[Merging] = PLAIN

    size: str = "full"  # the size that these settings started from
    recipe: Literal["published"] = "published"  # the paper's own method, or chapter 16's
    seed: Seed = 0  # seeds the new weights, the sampling and the augmentation
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"  # where to train
    precision: Precision = "auto"  # the arithmetic; auto is mixed where the hardware has it

    fold: int = Field(0, ge=0, le=4)  # the test fold, 0 to 4
    split_seed: Seed = 0  # fixes the folds and the sites
    split_by: Literal["group", "image"] = "group"  # what stays on one side of a split; image leaks
    federated: bool = True  # train by Algorithm 1, or else on pooled images
    clients: Count = 5  # the number of sites
    partition: Literal["iid", "dirichlet"] = "iid"  # how sites get classes
    concentration: Positive = 0.5  # Dirichlet's parameter; lower is more skewed
    only_site: Count | None = None  # train on this site's images alone
    # A site of your table, kept for external validation
    holdout_site: Annotated[str | None, BeforeValidator(_as_name)] = None

    image_size: Count = Field(224, le=1024)  # the side of the square input, in pixels
    pretrained: bool = True  # start from published weights
    checkpoint: File = None  # a file of weights for the trunk, in their place
    init: File = None  # a run folder whose trained weights this run starts from
    lora_alpha: Count | None = None  # LoRA's update is times this over `rank`
    loss: Literal["cross_entropy", "focal"] = "cross_entropy"  # for the labels
    focal_gamma: float = Field(2.0, ge=0)  # how far focal loss discounts easy images
    # How the server joins the sites' weights
    strategy: Literal["fedavg", "fedprox", "fedadam", "exact_lora"] = "fedavg"
    proximal_mu: Positive = 0.01  # FedProx's pull towards the server's weights
    server_rate: Positive = 0.01  # FedAdam's rate

    rounds: Count = 16  # the most rounds to run
    local_epochs: Count = 1  # epochs at each site in a round
    images_per_epoch: Count | None = None  # the most draws in an epoch, over all sites
    batch_size: Count = 8  # the most images in a step
    # AdamW's peak rate; None is 0.001 for each site, up to 0.005
    learning_rate: Positive | None = None
    weight_decay: float = Field(0.01, ge=0)  # AdamW's decay
    weighted_sampling: bool = True  # draw images by Eq. 3

    @property
    def peak_rate(self) -> float:
        """`learning_rate`, where None follows the number of sites whose steps are averaged.

        Averaging steadies the steps. Without it, a long run at five sites' rate collapses.
        """
        return self.learning_rate or min(self.clients if self.federated else 1, 5) / 1000

    def but(self, **changes: object) -> Self:
        """A checked copy with some settings changed."""
        if changes.get("recipe", self.recipe) != self.recipe:
            raise EyelibError(
                "`recipe` decides which other settings there are, so give it to `settings_for` or "
                "`two_view_settings`."
            )
        return checked(type(self), self.model_dump() | changes).refusing_idle(STRICT, changes)

    @property
    def method(self) -> str:
        """The name of the method that these settings describe."""
        raise NotImplementedError

    @property
    def by_eye(self) -> bool:
        """Whether the model takes an eye's two views, and not one image."""
        return False

    @property
    def framing(self) -> Framing:
        """How one picture becomes the model's input."""
        return Framing(self.image_size, self.image_size)

    @property
    def shape(self) -> list[int]:
        """That of one input."""
        image = [3, self.framing.height, self.framing.width]
        return [2, *image] if self.by_eye else image

    @property
    def sampling(self) -> dict[str, float]:
        """`Recipe`'s `balance`, and the most that its `epoch_share` may be."""
        return {"balance": 1.0, "epoch_share": 1.0}

    def for_data(self, manifest: Manifest) -> Self:
        """These settings, with whatever follows from the data."""
        return self

    def needs(self) -> list[tuple[str, object, str]]:
        """Names of settings, whether they have any effect here, and what that takes."""
        return [
            ("clients partition", self.federated or self.only_site, "`federated` is True"),
            ("concentration", self.partition == "dirichlet", "`partition` is dirichlet"),
            ("strategy", self.federated, "`federated` is True"),
            ("proximal_mu", self.strategy == "fedprox", "`strategy` is fedprox"),
            ("server_rate", self.strategy == "fedadam", "`strategy` is fedadam"),
            ("focal_gamma", self.loss == "focal", "`loss` is focal"),
        ]

    def refusing_idle(self, names: Iterable[str], given: dict[str, object]) -> Self:
        """These settings, unless one of `names` was `given` a value that has no effect."""
        for group, effective, remedy in self.needs():
            for name in set(group.split()) & set(names) & set(given):
                if not effective and getattr(self, name) != type(self).model_fields[name].default:
                    raise EyelibError(f"`{name}` has no effect unless {remedy}.")
        return self

    def conflicts(self) -> dict[str, str]:
        """Which of a reader's own `model`, `loss` and `strategy` can't be used here, and why."""
        found = {}
        if self.init:
            found["model"] = "`init` is set. Start from `open_run(...).model` in its place"
        if self.loss != "cross_entropy":
            found["loss"] = f"the setting `loss` is {self.loss}"
        if self.strategy != "fedavg":
            found["strategy"] = f"the setting `strategy` is {self.strategy}"
        return found if self.federated else found | {"strategy": "`federated` is False"}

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
    return checked(kind, {"size": size, **sizes[size], **given}).refusing_idle(STRICT, given)


def checked(kind: type[Kind], values: dict[str, Any]) -> Kind:
    """Settings of that `kind`, or one error that lists all that is wrong with `values`."""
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

"""What a coordinator and its sites have agreed: the classes, and how to train."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from eyelib.data.own.description import Names, read_stated
from eyelib.errors import EyelibError
from eyelib.experiments.improved_settings import ImprovedSettings
from eyelib.experiments.settings import settings_for

STUDY, CA, SITES = "study.yml", "ca.crt", "sites"
NOT_AGREED = (
    "clients",
    "federated",
    "only_site",
    "holdout_site",
    "partition",
    "split_by",
    "device",
    "checkpoint",
    "init",
    "eyes",
)
TEMPLATE = """\
address: {address}
classes: [healthy, diseased]  # every label that a site may have; or `grades`, from mild to severe
modality: oct  # oct, fundus or other
size: full
settings:  # any of that recipe's
  recipe: improved  # or published, for paper 1's method
"""


class Study(BaseModel):
    """The manual's page on deployment explains each key."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    address: str = Field(pattern=r"^[A-Za-z0-9.-]+:\d{1,5}$")
    classes: Names = []
    grades: Names = []
    modality: Literal["oct", "fundus", "other"]
    size: str = "full"
    settings: Annotated[dict[str, str | list[str]], BeforeValidator(lambda given: given or {})] = {}
    join_minutes: float = Field(default=30, gt=0)
    round_minutes: float = Field(default=120, gt=0, le=600)  # Flower's messages last 12 hours

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.classes and self.grades) or len(self.labels) < 2:
            raise ValueError("It needs `classes` or `grades`, but not both, with two names or more")
        if "size" in self.settings:
            raise ValueError("`size` stands by itself, and not among the settings")
        if fixed := [name for name in NOT_AGREED if name in self.settings]:
            raise ValueError(f"`{fixed[0]}` doesn't apply to real sites. Remove it")
        return self

    @property
    def labels(self) -> list[str]:
        """In the order of the model's outputs."""
        return self.grades or sorted(self.classes)

    def settings_of(self, sites: int) -> Any:  # noqa: ANN401
        """The run's settings, of either recipe. Each site puts in its own device."""
        settings = settings_for(self.size, clients=sites, **self.settings)
        if isinstance(settings, ImprovedSettings):
            settings = settings.for_kind(self.modality, bool(self.grades))
        return settings.but(learning_rate=settings.peak_rate)


def read_study(folder: Path) -> Study:
    """The study in a coordinator's folder."""
    if not (folder / STUDY).is_file():
        raise EyelibError(f"{folder} has no {STUDY}. Make it with `eyelib deploy init`.")
    return read_stated(folder / STUDY, Study)

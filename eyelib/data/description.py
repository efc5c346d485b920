"""The facts about a user's data that its files can't give: a small YAML file beside them."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from eyelib.errors import EyelibError, bullet_list, suggest

SUFFIXES = (".yml", ".yaml")
Column = Literal["image", "macula", "disc", "label", "patient", "site", "split", "boxes"]
Stated = TypeVar("Stated", bound=BaseModel)


def clean(text: str) -> str:
    """Text without stray spaces or invisible marks, and with each accent written in one way."""
    text = re.sub("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]", "", text)
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _listed(value: object) -> object:
    return [name for name in value.split(",") if name.strip()] if isinstance(value, str) else value


def _distinct(names: Sequence[str]) -> list[str]:
    if len(cleaned := list(dict.fromkeys(map(clean, names)))) < len(names):
        raise ValueError("It gives a name twice")
    return cleaned


Names = Annotated[list[str], BeforeValidator(_listed), AfterValidator(_distinct)]


class Description(BaseModel):
    """The manual's page on a user's own data explains each key."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    data: str | None = None
    modality: Literal["oct", "fundus", "other"] | None = None
    grades: Names = []
    leave_out: Names = []
    shared_ids: Literal["same person", "different people"] | None = None
    lesions: Names = []
    bits: int = Field(default=16, ge=8, le=16)
    sheet: str | None = None
    columns: dict[Column, str] = {}

    @model_validator(mode="after")
    def _kept_or_left_out(self) -> Self:
        if both := set(self.grades) & set(self.leave_out):
            raise ValueError(f"'{min(both)}' is in both `grades` and `leave_out`")
        return self


def described(path: Path) -> tuple[Path, Description]:
    """The table or folder that `path` stands for, and what is stated about it."""
    if path.suffix.lower() in SUFFIXES and path.is_file():
        stated = read_stated(path, Description)
        data = path.parent / Path((stated.data or "").replace("\\", "/")).expanduser()
        if not stated.data or not data.exists():
            raise EyelibError(
                f"{path} needs a line such as `data: scans.csv`, naming a table or a folder that "
                "exists. Or name the table itself, if this file lies beside it under the same name."
            )
        return data.resolve(), stated
    beside = [file for file in description_files(path) if file.is_file()]
    if len(beside) > 1:
        raise EyelibError(f"Both {beside[0]} and {beside[1].name} describe {path}. Remove one.")
    return path, read_stated(beside[0], Description) if beside else Description()


def description_files(data: Path) -> list[Path]:
    """Where a description of `data` is looked for."""
    return [data.parent / f"{data.name if data.is_dir() else data.stem}{end}" for end in SUFFIXES]


def read_stated(path: Path, kind: type[Stated]) -> Stated:
    """A small YAML file, checked."""
    try:
        keys = re.findall(rb"(?m)^(\w+) *:", path.read_bytes())
        if twice := [key.decode() for key in keys if keys.count(key) > 1]:
            raise EyelibError(f"{path} gives `{twice[0]}` twice. Join them in one line.")
        # This loader keeps every value as text: NO isn't False, and 007 isn't 7.
        return kind.model_validate(yaml.load(path.read_bytes(), yaml.BaseLoader) or {})
    except (OSError, yaml.YAMLError) as error:
        raise EyelibError(f"Can't read {path} as UTF-8 lines of `key: value`: {error}") from error
    except ValidationError as error:
        faults = []
        for found in error.errors():
            key, reason = ": ".join(map(str, found["loc"])), found["msg"]
            if found["type"] == "extra_forbidden":
                reason = f"There is no such key. {suggest(key, kind.model_fields)}"
            elif found["type"] == "model_type":
                reason = "It needs lines of `key: value`, with a space after the colon"
            faults.append(f"`{key}`: " * bool(key) + reason.removeprefix("Value error, "))
        raise EyelibError(f"Mend {path}:{bullet_list(faults)}") from None

"""The facts about a user's data that its files can't give: a small YAML file beside them."""

import json
import re
import unicodedata
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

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

from eyelib.data.own.patterns import compile_pattern
from eyelib.data.problems import Problem
from eyelib.errors import EyelibError, bullet_list, suggest

SUFFIXES = (".yml", ".yaml")
YAML = re.compile(r"(?i)\.ya?ml\b")
KEY = rb"(?m)^(?:\xef\xbb\xbf)?(\w+) *:"
Column = Literal["image", "macula", "disc", "label", "patient", "site", "split", "boxes"]
Stated = TypeVar("Stated", bound=BaseModel)


def clean(text: str) -> str:
    """Text without stray spaces or invisible marks, and with each accent written in one way."""
    text = re.sub("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]", "", text)
    return unicodedata.normalize("NFC", " ".join(text.split()))


def as_yaml(text: str) -> str:
    """`text` as a user can paste it into a description: in quotes, unless it is plain words."""
    return text if re.fullmatch(r"\w[\w -]*", text) else json.dumps(text, ensure_ascii=False)


def _listed(value: object) -> object:
    return [name for name in value.split(",") if name.strip()] if isinstance(value, str) else value


def _distinct(names: Sequence[str]) -> list[str]:
    if len(cleaned := list(dict.fromkeys(map(clean, names)))) < len(names):
        raise ValueError("It gives a name twice")
    return cleaned


def _one_or_more(value: object) -> object:
    return ([value] if value else []) if isinstance(value, str) else value


def _usable_pattern(pattern: str) -> str:
    compile_pattern(pattern)
    return pattern


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"'{name}' isn't an encoding. Try cp1252, utf-16 or gb18030") from None
    return name


Names = Annotated[list[str], BeforeValidator(_listed), AfterValidator(_distinct)]
Headers = Annotated[list[str], BeforeValidator(_one_or_more)]
OneOrTwo = Literal["same person", "different people"]


class Description(BaseModel):
    """The manual's page on a user's own data explains each key."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    data: str | None = None
    modality: Literal["oct", "fundus", "other"] | None = None
    grades: Names = []
    classes: Names = []
    leave_out: Names = []
    pattern: Annotated[str, AfterValidator(_usable_pattern)] | None = None
    shared_ids: OneOrTwo | None = None
    similar_ids: OneOrTwo | None = None
    lesions: Names = []
    bits: int = Field(default=16, ge=8, le=16)
    sheet: str | None = None
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    images: str | None = None
    columns: dict[Column, Headers] = {}
    one_hot: Names = []
    ignore: Headers = []
    surround: Literal["any"] | None = None
    views: Literal["checked"] | None = None

    @model_validator(mode="after")
    def _kept_or_left_out(self) -> Self:
        if both := set(self.grades) & set(self.leave_out):
            raise ValueError(f"'{min(both)}' is in both `grades` and `leave_out`")
        if self.grades and self.classes:
            raise ValueError("Give `grades` if the classes have an order, and otherwise `classes`")
        if self.one_hot and self.columns.get("label"):
            raise ValueError("Both `one_hot` and `columns` give the label. Remove one")
        eyes = {len(self.columns.get(view, [])) for view in ("image", "macula", "disc")} - {0}
        if len(eyes) > 1:
            raise ValueError("`macula` and `disc` need as many columns as each other")
        for name, headers in self.columns.items():
            if len(headers) > 1 and {len(headers)} != eyes:
                raise ValueError(
                    f"`{name}` needs one column, or one for each column of images. For a column "
                    "of 0 and 1 for each class, write `one_hot: [healthy, ill]`"
                )
        return self

    def to_remember(self) -> dict[str, Any]:
        """What a run keeps, to read a new table of the same form. None of it is a path."""
        return self.model_dump(include={"columns", "one_hot", "surround"}, exclude_defaults=True)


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
        return _applicable(path, data.resolve(), stated)
    beside = [file for file in description_files(path) if file.is_file()]
    if len(beside) > 1:
        raise EyelibError(f"Both {beside[0]} and {beside[1].name} describe {path}. Remove one.")
    if not beside:
        return path, Description()
    return _applicable(beside[0], path, read_stated(beside[0], Description))


def _applicable(path: Path, data: Path, stated: Description) -> tuple[Path, Description]:
    """`data` and `stated`, unless the description at `path` has a key that could do nothing."""
    idle = {"encoding"} if data.suffix.lower().startswith(".xls") else set()
    if data.is_dir():
        idle = {"encoding", "images", "one_hot", "ignore"}
    if given := sorted(idle & stated.model_fields_set):
        raise EyelibError(
            f"{path} gives `{given[0]}`, which doesn't apply to {data.name}. Remove it."
        )
    return data, stated


def description_files(data: Path) -> list[Path]:
    """Where a description of `data` is looked for."""
    return [data.parent / f"{data.name if data.is_dir() else data.stem}{end}" for end in SUFFIXES]


def nearly_named(data: Path) -> list[Problem]:
    """Files that seem meant to describe `data`, which has no description, but are misnamed."""
    right = description_files(data)
    if any(file.is_file() for file in right):
        return []
    beside = [file for file in data.parent.glob("*") if not file.name.startswith(".")]
    others = {at.name if at.is_dir() else at.stem for at in beside if not YAML.search(at.name)}
    kind = (
        "A description must lie beside its data, with the data's name and the extension .yml, and "
        "Windows may hide a further .txt. These seem meant as one. Rename or move them."
    )
    found = []
    for file in beside + (list(data.glob("*.y*ml*")) if data.is_dir() else []):
        stem = file.name.split(".")[0]
        near = SequenceMatcher(None, stem.lower(), right[0].stem.lower()).ratio() > 0.7
        anothers = file.suffix in SUFFIXES and file.stem in others - {right[0].stem}
        if file == data or anothers or not (near or YAML.search(file.name)) or not file.is_file():
            continue
        keys = _keys_in(file) if file.stat().st_size < 20_000 else set()
        ours = keys & set(Description.model_fields)
        if ours and (near or ours == keys) and "data" not in keys:  # with `data`, any name will do
            found.append(Problem(kind, detail=f"{file.name}, for {right[0].name}"))
    return found


def _keys_in(file: Path) -> set[str]:
    try:
        return {key.decode() for key in re.findall(KEY, file.read_bytes())}
    except OSError:
        return set()


def read_stated(path: Path, kind: type[Stated]) -> Stated:
    """A small YAML file, checked."""
    try:
        keys = re.findall(KEY, path.read_bytes())
        if twice := [key.decode() for key in keys if keys.count(key) > 1]:
            raise EyelibError(f"{path} gives `{twice[0]}` twice. Join them in one line.")
        # This loader keeps every value as text: NO isn't False, and 007 isn't 7.
        return kind.model_validate(yaml.load(path.read_bytes(), yaml.BaseLoader) or {})
    except (OSError, yaml.YAMLError) as error:
        raise EyelibError(
            f"Can't read {path} as UTF-8 lines of `key: value`. A value with {{, * or # in it "
            f"needs quotes around it. {error}"
        ) from error
    except ValidationError as error:
        faults = []
        for found in error.errors():
            key, reason = ": ".join(map(str, found["loc"])), found["msg"]
            if found["type"] == "extra_forbidden":
                reason = f"There is no such key. {suggest(key, kind.model_fields)}"
            elif key == "pattern" and found["type"] == "string_type":
                reason = 'It needs quotes around it, as in "{patient}_{n}"'
            elif found["type"] == "model_type":
                reason = "It needs lines of `key: value`, with a space after the colon"
            faults.append((f"`{key}`: " if key else "") + reason.removeprefix("Value error, "))
        raise EyelibError(f"Mend {path}:{bullet_list(faults)}") from None

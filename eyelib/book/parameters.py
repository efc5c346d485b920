"""Find a notebook's parameters: the names in its parameters cell, and those that papermill set."""

import ast
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from eyelib.data.own.description import Description
from eyelib.errors import EyelibError, suggest

INJECTED_CELL = "# Parameters\n"  # how papermill begins the cell that it adds
# A build may give these to every chapter, even one that has no use for some of them.
SHARED = ("dataset", "size", "seed", "fold", "device", "show_images")
PLAIN = str | int | float | Path | list | tuple | None


def read_parameters(
    namespace: dict[str, Any], options: Collection[str], settings: Collection[str] = ()
) -> dict[str, Any]:
    """A notebook's parameters, from its `globals()`. papermill would only warn of a misspelt one.

    Any of `settings` may be given, and those of `options` that its parameters cell has.
    """
    declared = injected = set[str]()
    for cell in namespace.get("In", []):
        if cell.startswith(INJECTED_CELL):
            injected = _assigned(cell)
        elif {"dataset", "size"} <= (names := _assigned(cell)) or names == {"results"}:
            declared = names
    if "In" not in namespace:  # a chapter that was exported as a script
        declared = {n for n, v in namespace.items() if n[0] != "_" and isinstance(v, PLAIN)}
    known = list(dict.fromkeys([*SHARED, *sorted(declared & set(options)), *settings]))
    given = {name: namespace[name] for name in sorted(declared | injected)}
    for name in [name for name in given if name not in known]:
        hint = suggest(name, known)
        if name in Description.model_fields:
            hint = f"State it in a .yml file beside your data: `{name}: ...`. {hint}"
        raise EyelibError(f"This chapter has no parameter `{name}`. {hint}")
    return given


def as_path(name: str, value: object) -> str | Path:
    """`value`, unless papermill has turned the parameter `name` into a number."""
    if not isinstance(value, str | Path) or not value:
        raise EyelibError(
            f"`{name}` can't be {value!r}: it must be a name or a path. If a folder's name looks "
            f"like a number, pass it as text with `-r {name} NAME`."
        )
    return value


def _assigned(cell: str) -> set[str]:
    with suppress(SyntaxError):  # the history holds cells that never ran, too
        lines = [line for line in ast.parse(cell).body if isinstance(line, ast.Assign)]
        return {ast.unparse(target) for line in lines for target in line.targets}
    return set()

"""Read fields from files' paths by the description's `pattern`, such as "{patient}_{eye}"."""

import re
from collections.abc import Sequence

import pandas as pd

from eyelib.errors import suggest

EYE = r"(?:left|right)(?:[ _-]?eye)?|o[dsu]|[lr]e"
KEPT = ("patient", "label", "site", "split")
PASSED = {"eye": f"{EYE}|[lr]", "n": r"\d+", "date": r"\d[\dT_.-]+\d"}
WILDCARDS = {"*": "[^/]*?", "**": ".*"}


def compile_pattern(pattern: str) -> tuple[re.Pattern[str], list[str]]:
    """A regular expression for the end of a path, and the field that each of its groups gives."""
    pieces, fields = [], []
    for piece in re.split(r"(\{\w*\}|\*\*?)", pattern.replace("\\", "/")):
        name = piece[1:-1] if re.fullmatch(r"\{\w*\}", piece) else None
        if name in KEPT:
            pieces.append("([^/]+?)")
            fields.append(name)
        elif name in PASSED:
            pieces.append(f"(?:{PASSED[name]})")
        elif name is not None:
            raise ValueError(f"It has no field {piece}. {suggest(name, [*KEPT, *PASSED])}")
        else:
            pieces.append(WILDCARDS.get(piece) or re.escape(piece))
    if not fields:
        raise ValueError('It needs a field, as in "{patient}_{n}" or "{site}/{label}/*"')
    extension = r"(?:\.[a-z]\w{1,4})?"
    return re.compile(f"(?:^|/){''.join(pieces)}{extension}$", re.IGNORECASE), fields


def fields_of(files: Sequence[str], pattern: str) -> pd.DataFrame:
    """A column for each of the pattern's fields, and a row for each file: "" if it doesn't match.

    A field that stands twice is joined, so "{patient}/{patient}/*" takes two folders as one id.
    """
    expression, fields = compile_pattern(pattern)
    blank = ("",) * len(fields)
    found = [match.groups() if (match := expression.search(file)) else blank for file in files]
    return pd.DataFrame(
        {
            name: [
                " ".join(v for f, v in zip(fields, row, strict=True) if f == name) for row in found
            ]
            for name in dict.fromkeys(fields)
        },
        dtype=str,
    ).map(str.strip)

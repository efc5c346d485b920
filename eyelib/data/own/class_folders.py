"""Read a user's folder of class folders, and make sure that its top folders are classes."""

import re
from pathlib import Path

import pandas as pd

from eyelib.data.folders import images_under, subfolders
from eyelib.data.own.description import Description, clean
from eyelib.data.problems import DataError, Problem
from eyelib.data.splits import part_named

# A folder's name may be a patient's, so only names made of such words are classes on trust.
FINDING = re.compile(
    r"(?i).*(normal|health|disease|patholog|control|positive|negative|benign|malignant|prolif"
    r"|referr?able|grad(e|able)|retin|macul|glauc|cataract|drusen|edema|myop|diabet|hypertens"
    r"|occlusion|membrane|atroph|neovasc|emorrh|exudat|papill|pteryg|detach|pathy|itis$).*"
    r"|sick|ill|well|none|mild|mod(erate)?|severe|advanced|early|late|intermediate|others?|hole|scar"
    r"|wet|dry|good|bad|poor|yes|no|na|pos|neg|cases?|suspect|(stage|class|level)\d?|(ar|[nd])?amd"
    r"|armd|dme|cnv|erm|cscr?|csr|n?pdr|n?dr|[bc]?r[av]o|vid|vmt|mh|ga|ped|pcv|rop|rp|[nr]?rg"
)
QUALIFIER = re.compile(
    r"(?i)[a-z]|[rm]?\d{1,3}|non?|not|with|without|and|or|age|related|degeneration|central|serous"
    r"|branch|vein|artery|optic|disc|choroidal|geographic|pigmentosa|interface|eyes?|colou?r|fundus"
)
PLAIN_WORD = re.compile(
    r"(?!.*(site|clinic|hospital|cent|fold|hold|ternal|dev|eval|left|right))[a-z]{3,}"
)
MOST_CODES = 6  # classes that are named only by a letter or a number
REMEDY = (
    "If they are the classes, list them in the description, as in `classes: [healthy, ill]`. If "
    'not, state the layout, as in `pattern: "{site}/{label}/*"`, with `{split}` or `{patient}` '
    "where those stand. If they are patients, and no folder gives the class, write a table."
)


def read_class_folders(
    root: Path, stated: Description
) -> tuple[pd.DataFrame, list[Problem], list[Problem]]:
    """The rows of `root/[<part>/]<class>/**/<image>`, what is wrong, and what was passed over.

    If the description's `pattern` has a label, that gives the layout, and the rows have none yet.
    """
    images, passed_over, problems = images_under(root, root)
    rows = pd.DataFrame({"image": images, "where": ""}, dtype=str)
    if "{label}" in (stated.pattern or ""):
        return rows, problems, passed_over
    parts = [folder for folder in subfolders(root) if part_named(folder.name)]
    if parts and (others := [at.name for at in subfolders(root) if at not in parts]):
        kind = "It has folders of a split, and others. Move these into a part, or away."
        raise DataError(root, [Problem(kind, detail=name) for name in others])
    paths, depth = rows["image"].str.split("/"), 1 if parts else 0
    outside = paths.str.len() < depth + 2
    kind = (
        "These images are outside any class. Move each into its class's folder or away, or state "
        'in the description where names give the class, as in `pattern: "{label}_{patient}_{n}"`.'
    )
    problems += [Problem(kind, detail=name) for name in rows["image"][outside]]
    rows, paths = rows[~outside], paths[~outside]
    filled = {tuple(path[: depth + 1]) for path in paths}
    for folder in [folder for parent in parts or [root] for folder in subfolders(parent)]:
        if (place := folder.relative_to(root)).parts not in filled:
            kind = "These folders hold no images. Fill them, or move them away."
            problems.append(Problem(kind, detail=place.as_posix()))
    rows["label"] = [clean(path[depth]) for path in paths]
    parted = [path[0] for path in paths] if parts else []
    below = [path[depth + 1 :] for path in paths]
    if not parts and below and all(own[1:] and part_named(own[0]) for own in below):
        parted, below = [own[0] for own in below], [own[1:] for own in below]
    if parted and stated.columns.get("split") != []:
        rows["split"] = parted
    vouched = stated.classes or stated.grades
    if len(rows) and not vouched and (doubts := _doubts(rows["label"], [own[0] for own in below])):
        raise DataError(root, [*doubts, *problems])
    return rows, problems, passed_over


def _doubts(labels: pd.Series, inside: list[str]) -> list[Problem]:
    """Signs that the top folders are clinics, parts of a split or patients.

    `inside` holds the name of the folder or file just under each image's top folder.
    """
    names = sorted(set(labels))
    own = {word.casefold() for name in names for word in _words(name)}
    # A relabelled scan keeps its old name, so the classes' own words don't count.
    findings = pd.Series(
        [
            " ".join(w for w in _words(name) if FINDING.fullmatch(w) and w.casefold() not in own)
            for name in inside
        ],
        labels.index,
    )
    spread = labels[findings != ""].groupby(findings).nunique()
    codes = [name for name in names if not any(map(FINDING.fullmatch, _words(name)))]
    numbered = [name for name in codes if re.search(r"\d\d", name)]
    strange = [
        name
        for name in names
        if not all(FINDING.fullmatch(word) or QUALIFIER.fullmatch(word) for word in _words(name))
    ]
    if len(names) <= 3 and all(map(PLAIN_WORD.fullmatch, strange)):
        strange = []  # too few to be patients, and not written as names are
    if len(spread) > 1 and spread.max() > 1:
        reason, shown = "findings recur inside them, which may be the classes", list(spread.index)
    elif shown := strange or (codes if len(codes) > MOST_CODES or numbered[1:] else []):
        reason = "eyelib doesn't know these names as findings or grades"
    else:
        return []
    kind = f"The top folders may not be classes: {reason}. {REMEDY}"
    return [Problem(kind, detail=name) for name in shown]


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name)

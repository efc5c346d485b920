"""Read a user's folder of class folders, and make sure that its top folders are classes."""

import re
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from eyelib.data.description import Description, clean
from eyelib.data.folders import images_under, subfolders
from eyelib.data.patients import ALONE, DATE, PATIENT_PREFIX, VIEW
from eyelib.data.patterns import EYE
from eyelib.data.problems import DataError, Problem
from eyelib.data.splits import PART_OF_NAME, part_named

# A folder's name may be a patient's, so names count as classes only if some look like these.
FINDING = re.compile(
    r"(?i)normal|health|sick|\bill\b|disease|patholog|control|positive|negative|benign|malignant"
    r"|none|mild|moderate|severe|prolif|advanced|early|intermediate|refer|grad|stage|class|level"
    r"|retin|macul|glauc|cataract|drusen|edema|myop|diabet|hypertens|occlusion|membrane|atroph"
    r"|neovasc|ha?emorrh|exudat|papill|pteryg|detach|pathy|itis\b|osis\b|oma\b|other"
    r"|\b(no|yes|wet|dry|good|bad|poor|hole|scar|disc|amd|armd|dme|cnv|erm|csr|csc|n?pdr|dr)\b"
)
CODE = re.compile(r"[A-Z]{1,4}|[a-z]{1,2}|[A-Za-z]?\d{1,2}|[\W\d]+")  # such as RVO, b or R2
NO_CLASS = re.compile(
    r"(?i)\d{4}|\^|\b(clinic|hospital|site|cent(re|er)|fold|split|part|batch|holdout|external"
    rf"|internal|train\w*|test\w*|val|valid\w*|dev|eval)(\b|\d)|^({EYE})$"
)
MOST_CLASSES = 20  # that are taken on trust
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
    if parts and stated.columns.get("split") != []:
        rows["split"] = [path[0] for path in paths]
    if len(rows) and not (stated.classes or stated.grades):
        below = pd.Series([path[depth + 1 :] for path in paths], rows.index)
        if doubts := list(_doubts(rows["label"], below, bool(stated.pattern))):
            raise DataError(root, [*doubts, *problems])
    return rows, problems, passed_over


def _doubts(labels: pd.Series, below: pd.Series, patterned: bool) -> Iterator[Problem]:
    """Signs that the top folders are clinics, parts of a split or patients."""
    names = sorted(set(labels))
    spaced = [re.sub(r"[_.-]", " ", name) for name in names]
    odd = [
        name
        for name, words in zip(names, spaced, strict=True)
        if NO_CLASS.search(words) or PATIENT_PREFIX.match(name)
    ]
    if len(numbered := [name for name in names if re.search(r"\d{3}", name)]) > 1:
        odd = numbered
    known = sum(bool(FINDING.search(words) or CODE.fullmatch(words)) for words in spaced)
    coded = sum(bool(CODE.fullmatch(words)) for words in spaced)
    reason, shown = "", names
    if odd:
        reason, shown = "they are named like patients, clinics, eyes or parts of a split", odd
    elif not patterned and (shared := _shared_words(labels, below)):
        reason, shown = "the same names recur inside them, which may be the classes", shared
    elif known < len(names) / 2 or len(names) > MOST_CLASSES or coded > MOST_CLASSES / 2:
        reason = "their names don't look like findings or grades, or are too many"
    kind = f"The top folders may not be classes: {reason}. {REMEDY}"
    yield from (Problem(kind, detail=name) for name in shown if reason)


def _shared_words(labels: pd.Series, below: pd.Series) -> list[str]:
    """A few names of subfolders, or findings in files' names, that cut across the top folders."""
    first = below.str[0].astype(str)
    leading = first.str.extract(r"^([^\W\d_]+)[\W_]")[0].fillna("")
    findings = leading.where([bool(FINDING.search(word) or word.isupper()) for word in leading], "")
    words = first.where(below.str.len() > 1, findings.replace(["IMG", "DSC", "OCT"], ""))
    expected = ALONE.format(f"{EYE}|[lr]|{VIEW}|images?") + f"|{DATE}"
    words = words[[bool(word) and not re.search(expected, word) for word in words]]
    own = {label.casefold() for label in labels} - set(PART_OF_NAME)
    words = words[~words.str.casefold().isin(own)]  # a relabelled scan keeps its old name
    spread = labels.groupby(words).nunique()
    return sorted(spread.index) if 1 < len(spread) <= 10 and spread.max() > 1 else []

"""Read each file's patient from its folders or its name, or say why the reading is in doubt.

A name is taken apart into *fields*, such as `7000` and `3` in `CNV-7000-OD-3.jpeg`, once all that
is known not to be an id has been removed: the class, the part of a split, the eye and any date.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import pandas as pd

from eyelib.data.own.description import clean
from eyelib.data.own.export_names import source_name, without_extension
from eyelib.data.own.patterns import EYE
from eyelib.data.problems import Problem
from eyelib.data.splits import PART_OF_NAME

_YEAR, _MONTH, _DAY = r"(?:19|20)\d\d", "(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
DATE = (
    rf"(?<!\d)(?:{_YEAR}[-_.]?{_MONTH}[-_.]?{_DAY}|{_DAY}[-_.]?{_DAY}[-_.]?{_YEAR})"
    r"(?=\D|$|\d{6}(?!\d))"
)
TIME = r"[T_ -]?(?:[01]\d|2[0-3])[-_.]?[0-5]\d[-_.]?[0-5]\d(?:\d{3})?(?!\d)"
ALONE = r"(?i)(?<![^\W\d_])(?:{})(?![^\W\d_])"  # not within a longer word
VIEW = "macula|fovea|disc|disk|onh"
PATIENT_PREFIX = re.compile(r"(?i)(?:p|pt|pat|patient|pid|id|sub|subj|subject|case|mrn)[ _#-]*\d")
HASH = re.compile(r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|\d+(?:\.\d+){5,}")
REMEDY = (
    'In the description, state how paths give the patient, as in `pattern: "{patient}_*"`, '
    '`"*-{patient}-{n}"` or `"{patient}/*"`, or say that they don\'t with `columns: {patient: ""}`.'
)


class Doubt(Exception):
    """Why a reading of the patients can't be trusted, and which rows show it."""

    def __init__(self, reason: str, rows: pd.Series) -> None:
        self.reason, self.rows = reason, rows


def read_patients(rows: pd.DataFrame, view: str) -> tuple[pd.Series | None, list[Problem]]:
    """Each row's patient, from the path in `view`. None if there is no sign of any, or a doubt."""
    paths = [clean(file).split("/") for file in rows[view]]
    stems = pd.Series([source_name(without_extension(path[-1])) for path in paths], rows.index)
    deepest = max(map(len, paths))
    folders = pd.DataFrame([path[:-1] + [""] * (deepest - len(path)) for path in paths], rows.index)
    try:
        by_folder = _from_folders(folders, stems, rows)
        return (_from_names(stems, folders, rows) if by_folder is None else by_folder), []
    except Doubt as doubt:
        kind = f"The paths may name patients, but {doubt.reason}. {REMEDY}"
        return None, [Problem(kind, detail=name) for name in rows[view][doubt.rows]]


def eye_marks(texts: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Each text without its mark of an eye, and that eye: "left", "right" or ""."""
    texts = texts.str.replace(r"(?<=[a-z])(?=O[DS]|Left|Right)", " ", regex=True)  # SmithOD
    lone = texts.str.extract(ALONE.format("([lr])"))[0].str.lower()
    # A lone letter is an eye only as a habit of the whole set: R017 may be a record's number.
    habit = lone.notna().mean() >= 0.5 and lone.nunique() == 2
    pattern = ALONE.format(f"({EYE}|[lr])" if habit else f"({EYE})")
    mark = texts.str.extract(pattern)[0].fillna("").str.lower()
    eyes = mark.str.replace(r"^(l.*|os)$", "left", regex=True).replace("ou", "")
    eyes = eyes.str.replace(r"^(r.*|od)$", "right", regex=True)
    return texts.str.replace(pattern, " ", regex=True), eyes


def _from_folders(folders: pd.DataFrame, stems: pd.Series, rows: pd.DataFrame) -> pd.Series | None:
    """The first level of folders that looks like one for each patient."""
    crowded = None
    for ids, eyes in _unexplained_levels(folders, rows):
        if _is_crowded(ids):
            crowded = ids
            continue
        if (ids == "").any():
            raise Doubt("only some files lie in such folders", ids == "")
        _refuse_visits(ids)
        if not (ids.duplicated().any() or ids.str.match(PATIENT_PREFIX).all()):
            continue
        _refuse_restarts(ids + eyes + eye_marks(stems)[1], rows)
        named = None
        with suppress(Doubt):  # the folders have settled what the names leave open
            named = _from_names(stems, folders, rows) if stems.is_unique else None
        if named is not None and (spread := ids.groupby(named).transform("nunique") > 1).any():
            raise Doubt("the files' names put one patient in several folders", spread)
        return ids
    if crowded is not None and _from_names(stems, folders, rows) is None:
        raise Doubt(
            "so few folders hold so many images that they may be batches", ~crowded.duplicated()
        )
    return None


def _unexplained_levels(
    folders: pd.DataFrame, rows: pd.DataFrame
) -> Iterator[tuple[pd.Series, pd.Series]]:
    """The names and eyes at each level of folders that isn't a class, site, part, eye or date."""
    known = rows.filter(["label", "site", "split"])
    names = {*map(str.casefold, known.to_numpy().ravel()), *PART_OF_NAME}
    for level in folders:
        texts, eyes = eye_marks(_without_dates(folders[level].astype(str))[0])
        ids = texts.map(lambda text: "-".join(re.findall(r"[^\W_]+", text)))
        few = folders[level].nunique() <= 2 * known.nunique().max()
        mirrors = any(
            len(set(zip(ids, known[name], strict=True))) == ids.nunique() == known[name].nunique()
            for name in known
        )
        ids = ids.mask(folders[level].str.casefold().isin(names) & few, "")
        words = ids[ids != ""].nunique() < 4 and not ids.str.contains(r"\d").any()
        if ids.nunique() > 1 and not (words or mirrors):
            yield ids, eyes


def _from_names(stems: pd.Series, folders: pd.DataFrame, rows: pd.DataFrame) -> pd.Series | None:
    """The first field of each name, where an eye, a date or a counter shows it to be a patient."""
    texts, classed = _without_classes(stems, rows)
    texts, dated = _without_dates(texts)
    texts, eyes = eye_marks(texts)
    folder = pd.Series(["/".join(path) for path in folders.to_numpy()], rows.index, dtype=str)
    eyes = eyes.mask(eyes == "", eye_marks(folder)[1])
    marked = dated | (eyes != "") | texts.str.contains(ALONE.format(VIEW))
    marked |= texts.str.strip(" _-").str.match(PATIENT_PREFIX)
    words, fields = _fields(texts, keep_numbers=bool(classed.all()))
    first, counts = fields.map(lambda own: "".join(own[:1])).astype(str), fields.map(len)
    marked |= counts > 1
    documented = bool((classed & (counts == 2)).all())  # <class>_<patient>_<n>
    # An exporter's copies of one source share a stem, and are no sign of a patient.
    sources = folder + "/" + stems
    again = (sources.groupby(_plain(first)).transform("nunique") > 1) & (first != "")
    if not marked.any():
        _refuse_namesakes(first, stems, folders, rows)
        return None
    _refuse_later_ids(fields)
    if not (again & marked).any() and not documented:
        if (classed & (counts == 2)).mean() > 0.5:
            raise Doubt("these aren't named like the others", ~classed | (counts != 2))
        return None
    if (odd := ~marked | (first == "")).any():
        raise Doubt(
            "these aren't named like the others", odd if odd.mean() <= 0.5 else again & marked
        )
    if (counter := dated & (counts == 1) & texts.str.match(r"\D*\0\D*\d{1,3}\D*$")).any():
        raise Doubt("the number after the date may only count that day's images", counter)
    if _is_crowded(first):
        raise Doubt("a few of the ids would hold most of the images", ~first.duplicated())
    if (shared := (words.groupby(first).transform("nunique") > 1)).any():
        raise Doubt(
            "one number follows different words, which may or may not be one person", shared
        )
    # A few ids with one more letter are people who were registered twice, or mere chance.
    for ending, allowed in ((r"(?<=\d)\D$", 0.25), (r"(?<=\d)\D{2,}$", 0)):
        alike = first.groupby(first.str.replace(ending, "", regex=True)).transform("nunique") > 1
        if alike.mean() > allowed:
            raise Doubt(
                "ids differ only in their last letters, which may be an eye or a visit", alike
            )
    _refuse_restarts(first + " " + eyes, rows)
    return first


def _without_classes(stems: pd.Series, rows: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Each stem without names of classes, sites and parts, and whether it began with a class.

    Any class of the data set may stand first: a relabelled scan keeps its old name.
    """

    def any_of(names: set[str]) -> str:
        return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"

    labels = set(rows["label"]) - {""}
    numbers = {label for label in labels if label.isdigit()}
    pairs = zip(stems, rows["label"], strict=True)
    if not all(re.match(rf"{re.escape(label)}[\W_]", stem) for stem, label in pairs):
        labels -= numbers  # otherwise patient 1 would be taken for grade 1
    leading = rf"(?i)^(?:{any_of(labels)})(?=[\W_])"
    others = {*(labels - numbers), *rows.get("site", []), *PART_OF_NAME}
    anywhere = rf"(?i)(?<![^\W_])(?:{any_of({n for n in others if n[1:] and not n.isdigit()})})"
    bare = stems.str.replace(leading, " ", regex=True)
    return bare.str.replace(rf"{anywhere}(?![^\W_])", " ", regex=True), bare != stems


def _without_dates(texts: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Each text with a NUL for any date and time, and whether it had one.

    One id of eight digits may look like a date by chance, so most texts must have one.
    """
    dated = texts.map(lambda text: bool(re.search(DATE, text))).astype(bool)
    if dated.mean() < 0.3:
        return texts, dated & False
    timed = all(re.search(DATE + TIME, text) for text in texts[dated])
    return texts.map(lambda text: re.sub(DATE + TIME if timed else DATE, "\0", text)), dated


def _fields(texts: pd.Series, keep_numbers: bool) -> tuple[pd.Series, pd.Series]:
    """The common words that stand before each text's first field, and its list of fields."""
    texts = texts.map(lambda text: HASH.sub(lambda found: re.sub(r"\W", "", found[0]), text))
    texts = texts.str.replace(ALONE.format(VIEW), " ", regex=True)
    glued = r"(?i)(?<![^\W_])(?![0-9a-f]{8})([a-z]*\d+)([a-z]+\d+|[a-z]$)(?![^\W_])"  # P17S2 or 17a
    if texts.map(lambda text: bool(re.search(glued, text))).mean() >= 0.8:
        texts = texts.map(lambda text: re.sub(glued, r"\1 0\2", text))
    tokens = [re.findall(r"[^\W_]+", text) for text in texts]
    seen = Counter(chain.from_iterable({token.casefold() for token in own} for own in tokens))
    alphabetic = [token for token in seen if token.isalpha()]
    common = {t for t in alphabetic if len(alphabetic) <= 6 or seen[t] > 0.15 * len(texts)}
    for end in (0, -1):  # a year in front, or a view's number behind, that every name has
        edge = {own[end] if len(own) > 1 else "" for own in tokens}
        if len(edge) == 1 and "" not in edge and not (keep_numbers and end):
            tokens = [own[1:] if end == 0 else own[:-1] for own in tokens]
    words, fields = [], []
    for own in tokens:
        kept = [token for token in own if token.casefold() not in common]
        words.append(" ".join(own[: own.index(kept[0])] if kept else []).casefold())
        names = next((n for n, token in enumerate(kept) if not token.isalpha()), len(kept))
        fields.append(["-".join(kept[:names]), *kept[names:]] if names else kept)
    return pd.Series(words, texts.index), pd.Series(fields, texts.index, dtype=object)


def _plain(ids: pd.Series) -> pd.Series:
    return ids.str.casefold().str.replace(r"(?<!\d)0+(?=\d)", "", regex=True)


def _refuse_later_ids(fields: pd.Series) -> None:
    """After the patient, a field must be a counter or a serial number, and not another id."""
    for place in range(1, fields.str.len().max()):
        later = fields.str[place].dropna().astype(str)
        numbers = later.str.extract(r"(\d+)")[0].astype(float)
        counts = numbers.min() <= 2 and numbers.max() < 1000
        if later.str.match(PATIENT_PREFIX).any() or not (counts or later.is_unique):
            rows = later.duplicated(keep=False).reindex(fields.index, fill_value=False)
            if rows.any():
                raise Doubt("more than one of their fields could be the id", rows)


def _refuse_visits(ids: pd.Series) -> None:
    """Folders such as `7000-v2` or `230101-7000` would be one person's if a field were dropped."""
    distinct = ids.drop_duplicates()
    for kept in (r"^(\D*\d+)\D", r"^(.+)-[^-]+$", r"^[^-]+-(.+)$"):
        keys = distinct.str.extract(kept)[0].fillna(distinct)
        shared = keys.duplicated(keep=False)
        # Some people share a surname, and all may share a prefix.
        telling = shared.mean() > 0.25 or keys[shared].str.contains(r"\d").any()
        if telling and keys.nunique() > max(2, len(keys) / 20):
            reason = "several folders share an id, as one person's visits would"
            raise Doubt(reason, ids.isin(distinct[shared]))


def _refuse_namesakes(
    first: pd.Series, stems: pd.Series, folders: pd.DataFrame, rows: pd.DataFrame
) -> None:
    """Names of one field are serial numbers, unless a number or a word in them recurs."""
    known = rows.filter(["label", "site", "split"]).agg("/".join, axis=1)
    parts = stems.str.extract(ALONE.format(f"({'|'.join(PART_OF_NAME)})"))[0].fillna("")
    paths = pd.Series(["/".join(path) for path in folders.to_numpy()], rows.index) + "/" + stems
    named = first != ""
    if (alike := (paths.groupby([known, parts, first]).transform("nunique") > 1) & named).any():
        raise Doubt("one number recurs under words or folders that may be names or visits", alike)
    letters, digits = (first.str.extract(r"^(\D*)(\d*)")[group] for group in (0, 1))
    # Each class or part may count from 1. Numbers that start elsewhere, and recur, are ids.
    counted = (pd.to_numeric(digits, errors="coerce") <= 1).any()
    if not counted and (again := (paths.groupby(stems).transform("nunique") > 1) & named).any():
        raise Doubt("one file name is in several folders", again)
    surnames = letters[(letters.str.len() > 2) & first.str.fullmatch(r"\D+\d{1,2}")]
    if surnames.nunique() > 6 and surnames.duplicated().any():
        raise Doubt(
            "many words come with a small number, as surnames would", letters.isin(surnames)
        )


def _is_crowded(ids: pd.Series) -> bool:
    """Whether ids hold so many images each that they are likelier to be devices or batches."""
    sizes = ids[ids != ""].value_counts()
    lopsided = len(ids) >= 12 and sizes.max() > len(ids) / 3
    return bool(lopsided or sizes.median() > (10 if len(sizes) < 10 else 300))


def _refuse_restarts(eyes: pd.Series, rows: pd.DataFrame) -> None:
    several = rows["label"].groupby(eyes).transform("nunique") > 1
    if eyes.nunique() >= 4 and several.mean() > 0.75:
        raise Doubt("most ids are in several classes, as if each class counted from 1", several)

"""Find copies of an image, and join the patients who share one into a group."""

import numpy as np
import pandas as pd

from eyelib.cache import cached_array
from eyelib.data.copies import SAME_PICTURE, chained, copy_pairs, grain, linked
from eyelib.data.images import as_square, decoding_key, picture
from eyelib.data.manifest import Manifest
from eyelib.data.own.export_names import export_sources
from eyelib.data.survey import glance, survey

THUMBNAIL_SIZE = 64
# Strangers' photographs from one camera share its rim and its dust, and reach 0.63 in DeepDRiD.
SAME_WHOLE_FUNDUS = 0.8


def fine_detail(thumbnails: np.ndarray) -> np.ndarray:
    """One unit vector for each uint8 thumbnail, so that a dot product is a correlation.

    All retinas share an outline, so `grain` takes the outline away. What remains is particular to
    one exposure, and survives resizing, compression and a change of brightness.
    """
    greys = thumbnails.mean(axis=1, dtype=np.float32)
    detail = np.stack([grain(grey).ravel() for grey in greys])
    detail -= detail.mean(axis=1, keepdims=True)
    return detail / np.maximum(np.linalg.norm(detail, axis=1, keepdims=True), 1e-6)


def copy_threshold(manifest: Manifest) -> float:
    """The correlation of `fine_detail` from which two images, as they lie, are one picture."""
    return SAME_WHOLE_FUNDUS if manifest.fundus else SAME_PICTURE


def duplicate_pairs(manifest: Manifest) -> pd.DataFrame:
    """Rows `first` < `second` that show the same picture, and whether the files are `identical`.

    Many copies of one picture get enough pairs to link them all, and not every possible pair.
    """
    files = pd.factorize(pd.Series(manifest.checksums))[0]

    def search() -> np.ndarray:
        seen, distinct = survey(manifest), np.unique(files, return_index=True)[1]
        return copy_pairs(seen["grey"], seen["aspect"], distinct)

    key = decoding_key(manifest, glance, copy_pairs)
    found = [cached_array("duplicates", key, search, manifest.owner), chained(files)]
    if manifest.own:
        found.append(chained(export_sources(manifest.ids, manifest.table["label"])))
    first, second = np.unique(np.concatenate(found), axis=0).T
    return pd.DataFrame(
        {"first": first, "second": second, "identical": files[first] == files[second]}
    )


def find_groups(manifest: Manifest, altered: bool = True) -> np.ndarray:
    """A group number for each row: a patient, and every patient linked to them by a copy.

    Without `altered`, copies that were mirrored, turned or cropped link nobody.
    """
    files = manifest.photographs
    found = duplicate_pairs(files)
    pairs = found[["first", "second"]].to_numpy()
    if not altered:
        pairs = pairs[found["identical"] | _match_as_they_lie(files, pairs)]
    if files is not manifest:
        pairs = files.table["eye"].to_numpy()[pairs]
    return linked(len(manifest), np.concatenate([pairs, chained(patient_numbers(manifest))]))


def patient_numbers(manifest: Manifest) -> np.ndarray:
    """A number for each row's patient. Without patient ids, each eye or image stands for one."""
    known = (name for name in ("patient", "eye", *manifest.views) if name in manifest.table)
    return pd.factorize(manifest.table[next(known)])[0]


def _match_as_they_lie(manifest: Manifest, pairs: np.ndarray) -> np.ndarray:
    def correlation(pair: np.ndarray) -> float:
        thumbnails = np.stack([as_square(picture(manifest, row), THUMBNAIL_SIZE) for row in pair])
        return float(np.dot(*fine_detail(thumbnails)))

    key = decoding_key(manifest, as_square, fine_detail, pairs)
    found = cached_array(
        "duplicates", key, lambda: np.array([*map(correlation, pairs)]), manifest.owner
    )
    return found >= copy_threshold(manifest)

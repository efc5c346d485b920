"""How often the checks of pictures are right, on real images that were altered on purpose."""

import io
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from scipy import ndimage

from benchmarks.harness import Result
from eyelib.book.project import results_folder
from eyelib.data.catalogue import load_dataset
from eyelib.data.copies import copy_pairs, linked
from eyelib.data.fundus import isolate_fundus
from eyelib.data.groups import duplicate_pairs, find_groups
from eyelib.data.images import open_image
from eyelib.data.manifest import Manifest
from eyelib.data.own.kinds import kind_of
from eyelib.data.own.view_pairs import view_fault
from eyelib.data.survey import glance, survey
from eyelib.experiments.cohort import cohort_table
from eyelib.experiments.settings import settings_for
from eyelib.metrics import labels_and_chances, score
from eyelib.runs import load_run

Change = Callable[[Image.Image], Image.Image]
SETS = {"octdl": "OCTDL", "deepdrid": "DeepDRiD", "idrid": "IDRiD"}
TRIALS = 100  # images, for each alteration and data set
SMOOTH = Image.Resampling.BICUBIC


def cropped(left: float, top: float, right: float, bottom: float) -> Change:
    """Take these shares off an image's sides."""
    shares = np.array([left, top, 1 - right, 1 - bottom])
    return lambda image: image.crop(tuple(shares * (image.size * 2)))


ALTERATIONS: dict[str, Change] = {
    "shrunk and brightened": lambda image: ImageEnhance.Brightness(
        ImageOps.scale(image, 0.6)
    ).enhance(1.15),
    "mirrored": ImageOps.mirror,
    "upside down": ImageOps.flip,
    "turned 2°": lambda image: image.rotate(2, SMOOTH),
    "turned 7°": lambda image: image.rotate(-7, SMOOTH),
    "turned 15°": lambda image: image.rotate(15, SMOOTH),
    "turned 5°, into a larger frame": lambda image: image.rotate(5, SMOOTH, expand=True),
    "3% cropped from each side": cropped(0.03, 0.03, 0.03, 0.03),
    "10% cropped from each side": cropped(0.1, 0.1, 0.1, 0.1),
    "10% cropped from one side": cropped(0.1, 0, 0, 0),
    "shifted 10% each way": cropped(-0.1, -0.1, 0.1, 0.1),
    "padded to a square": lambda image: ImageOps.pad(image, (640, 640)),
    "mirrored, turned 4° and cropped": lambda image: cropped(0.02, 0.04, 0.05, 0.03)(
        ImageOps.mirror(image).rotate(4, SMOOTH)
    ),
}


def speckled(scan: Image.Image) -> Image.Image:
    """A scan as one sweep gives it, before a device averages several."""
    levels = np.asarray(scan.convert("L")) + 40.0
    noisy = levels * np.random.default_rng(0).gamma(4, 1 / 4, levels.shape)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).convert("RGB")


OTHER_DEVICES: dict[str, Change] = {
    "with heavy speckle": speckled,
    "much brighter": lambda scan: scan.point(lambda level: 255 * (level / 255) ** 0.45),
    "in a frame three times as deep": lambda scan: ImageOps.expand(scan, (0, scan.height)),
    "turned 8°, with white corners": lambda scan: scan.rotate(8, fillcolor="white"),
}


def on_a_page(scan: Image.Image, number: int, paper: int, size: tuple[int, int]) -> Image.Image:
    """A scan in a device's report, which is the same for everyone but for a number."""
    page, ink = Image.new("L", (1000, 800), paper), 0 if paper > 127 else 255
    pen = ImageDraw.Draw(page)
    pen.rectangle((10, 10, 990, 790), outline=ink, width=3)
    pen.text((20, 20), f"Patient {number}\nLine raster, high definition", ink, font_size=28)
    for line in range(11):
        pen.text((20, 110 + 60 * line), f"Sector {line} is within limits.  " * 3, ink, font_size=22)
    page.paste(scan.resize(size), (116, 120))
    return page.convert("RGB")


def measure(device: str, jobs: int) -> Result:
    """The counts behind the manual's page on checks."""
    sets = {title: load_dataset(name) for name, title in SETS.items()}
    files = {title: manifest.photographs for title, manifest in sets.items()}
    return {
        "copies": {title: _copies(own) for title, own in files.items()},
        "recorded": {title: _recorded(own) for title, own in sets.items()},
        "pages": _pages(files["OCTDL"]),
        "crops": {title: _crops(files[title]) for title in ("DeepDRiD", "IDRiD")},
        "views": _views(sets["DeepDRiD"]),
        "kinds": _kinds(files),
    }


def _some(manifest: Manifest, count: int, seed: int) -> Iterator[tuple[int, Image.Image]]:
    for row in np.random.default_rng(seed).choice(len(manifest), count, replace=False):
        yield row, open_image(manifest.paths[row])


def _as_saved(image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return Image.open(file)


def _sets(seen: np.ndarray) -> np.ndarray:
    return linked(len(seen), copy_pairs(seen["grey"], seen["aspect"], np.arange(len(seen))))


def _copies(manifest: Manifest) -> Result:
    """Each alteration's copies are planted among all the images, which they must not join."""
    groups, found, false = find_groups(manifest), {}, 0
    for seed, (name, alter) in enumerate(ALTERATIONS.items(), 100):
        rows, images = zip(*_some(manifest, TRIALS, seed), strict=True)
        copies = [glance(_as_saved(alter(image)), manifest.fundus) for image in images]
        sets = _sets(np.concatenate([survey(manifest), copies]))
        found[name] = float(np.mean(sets[len(manifest) :] == sets[list(rows)]))
        truth = np.concatenate([groups, groups[list(rows)]])
        false += len(set(zip(sets, truth, strict=True))) - len(set(sets))
    return {"images": len(manifest), "found": found, "false": false}


def _recorded(manifest: Manifest) -> Result:
    """What the copies that a recorded run's folds overlooked mean for its test scores."""
    name = {"octdl": "octdl/federated", "deepdrid": "deepdrid/m3", "idrid": "lesions/m3"}
    run = load_run(results_folder() / name[manifest.name])
    table = run.predictions.set_index("id").loc[manifest.ids].reset_index()
    today = cohort_table(manifest, settings_for("full"))
    files, pairs = manifest.photographs, duplicate_pairs(manifest.photographs)
    rows = np.asarray(files.table.get("eye", files.table.index))
    first, second = rows[pairs["first"]], rows[pairs["second"]]
    apart = {
        key: table[key].to_numpy()[first] != table[key].to_numpy()[second]
        for key in ("group", "fold")
    }
    crossing = table["fold"].groupby(today["group"]).transform("nunique") > 1
    scores = [score(*labels_and_chances(own)) for own in (table, table[~crossing])]
    return {
        "new": int(apart["group"].sum()),
        "crossing": int(apart["fold"].sum()),
        "moved": int((today["fold"] != table["fold"]).sum()),
        "left_out": int(crossing.sum()),
        **{key: [round(own[key], 3) for own in scores] for key in ("accuracy", "macro_f1")},
    }


def _pages(manifest: Manifest) -> Result:
    rows = np.unique(find_groups(manifest), return_index=True)[1]
    scans, joins = [open_image(manifest.paths[row]) for row in rows], 0
    layouts = [(255, (768, 496)), (0, (500, 330)), (200, (330, 220))]
    for layout in layouts:
        pages = [glance(on_a_page(scan, n, *layout), False) for n, scan in enumerate(scans)]
        joins += len(pages) - len(set(_sets(np.stack(pages))))
    return {"scans": len(scans), "layouts": len(layouts), "false": joins}


def _crops(manifest: Manifest) -> Result:
    """The largest share of the lit retina that the crop blanks, in each framing."""
    lost: dict[str, list[float]] = {}
    for _, image in _some(manifest, TRIALS, 0):
        pixels = np.asarray(image).astype(int)
        lit = ndimage.binary_opening(np.abs(pixels - pixels[0, 0]).max(axis=2) > 20, iterations=4)
        mask = Image.fromarray(ndimage.binary_fill_holes(lit))
        left, top, right, bottom = mask.getbbox()
        middle, width = np.array([left + right, top + bottom] * 2) / 2, right - left
        framings = {
            "as published": (0, 0, *image.size),
            "padded to a square": middle + width * np.array([-0.5, -0.5, 0.5, 0.5]),
            "black in the corners only": middle + width * np.array([-0.42, -0.32, 0.42, 0.32]),
            "in a frame twice as wide": middle + width * np.array([-1, -1, 1, 1]),
        }
        black = Image.composite(image, Image.new("RGB", image.size), mask)
        for name, box in framings.items():
            framed = image if name == "as published" else black.crop(tuple(box))
            retina = np.asarray(mask.crop(tuple(box)))
            kept = np.asarray(isolate_fundus(framed)[0]).any(axis=2)
            lost.setdefault(name, []).append(1 - kept[retina].mean())
    return {name: float(max(shares)) for name, shares in lost.items()}


def _views(eyes: Manifest) -> Result:
    row_of = {name: row for row, name in eyes.photographs.ids.items()}
    macula, disc = (survey(eyes)["grey"][eyes.table[view].map(row_of)] for view in eyes.views)
    pairings = {
        "as published": (macula, disc),
        "swapped": (disc, macula),
        "the fellow eye's disc view": (macula, disc[np.arange(len(eyes)) ^ 1]),
        "a stranger's disc view": (macula, np.roll(disc, 6, axis=0)),
    }
    return {
        name: Counter(view_fault(*pair) or "nothing" for pair in zip(*views, strict=True))
        for name, views in pairings.items()
    }


def _kinds(files: dict[str, Manifest]) -> Result:
    counts = {title: Counter(survey(own)["kind"].tolist()) for title, own in files.items()}
    for name, change in OTHER_DEVICES.items():
        scans = _some(files["OCTDL"], 5 * TRIALS, 1)
        counts[f"OCTDL, {name}"] = Counter(kind_of(change(scan)) for _, scan in scans)
    greys = (one.convert("L").convert("RGB") for _, one in _some(files["DeepDRiD"], 5 * TRIALS, 1))
    return counts | {"DeepDRiD, in grey": Counter(map(kind_of, greys))}

"""A copy of the OCT phantom with a shortcut in it: a mark in the corner of one class's scans."""

import io
from functools import partial
from pathlib import Path

from PIL import Image, ImageDraw

from eyelib.cache import cached_drawings
from eyelib.data.images import open_image
from eyelib.data.manifest import Manifest
from eyelib.fingerprint import fingerprint

MARK = (0.02, 0.03, 0.11, 0.22)  # left, top, right and bottom, as shares of the scan


def with_mark(scan: Image.Image) -> Image.Image:
    """The scan with a bright tag in its top left corner, as one clinic's export might add."""
    marked = scan.copy()
    corners = [share * side for share, side in zip(MARK, scan.size * 2, strict=True)]
    ImageDraw.Draw(marked).rounded_rectangle(corners, radius=4, fill="white")
    return marked


def marked_phantom(phantom: Manifest, label: str) -> Manifest:
    """`phantom`, copied into the cache with the mark on every scan of the class `label`."""
    key = fingerprint(marked_phantom, phantom.fingerprint, label)
    drawings = {
        name: partial(_marked_file, path) if own == label else path.read_bytes
        for name, own, path in zip(phantom.ids, phantom.table["label"], phantom.paths, strict=True)
    }
    root = cached_drawings(key, drawings)
    return Manifest(phantom.name, root, phantom.table, outline=phantom.outline)


def _marked_file(path: Path) -> bytes:
    encoded = io.BytesIO()
    with_mark(open_image(path)).save(encoded, "PNG")  # without loss: only the mark differs
    return encoded.getvalue()

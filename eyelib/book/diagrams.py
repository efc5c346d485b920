"""Diagrams of the two models and of a federated round, drawn where any notebook can show them."""

from dataclasses import dataclass

import matplotlib.pyplot as plt
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch

from eyelib.plots import WIDTH

# Each kind has its own outline as well as its own colour.
KINDS: dict[str, dict[str, object]] = {
    "data": {"facecolor": "white", "edgecolor": "0.55", "linestyle": ":"},
    "frozen": {"facecolor": "#d6e8f5", "edgecolor": "#0173b2", "linestyle": "--"},
    "trained": {"facecolor": "#fbe6bf", "edgecolor": "#b26f00", "linewidth": 1.8},
    "no weights": {"facecolor": "0.94", "edgecolor": "0.45"},
}


@dataclass(frozen=True)
class _Box:
    x: float
    y: float
    patch: FancyBboxPatch


class _Sheet:
    """A page 100 units wide, with y running down."""

    def __init__(self, height: float, legend: bool = True) -> None:
        _, self.ax = plt.subplots(figsize=(WIDTH, WIDTH * height / 100))
        self.ax.set(xlim=(0, 100), ylim=(height, 0))
        self.ax.set_axis_off()
        for number, kind in enumerate(KINDS if legend else []):
            self.box(kind, 54 + 13 * number, height - 2.5, kind, 11, 3)

    def box(
        self, text: str, x: float, y: float, kind: str, width: float = 14, height: float = 8
    ) -> _Box:
        corner = x - width / 2, y - height / 2
        patch = FancyBboxPatch(corner, width, height, "round,pad=0,rounding_size=1")
        self.ax.add_patch(patch).set(**KINDS[kind])
        self.write(text, x, y)
        return _Box(x, y, patch)

    def write(self, text: str, x: float, y: float) -> None:
        self.ax.text(x, y, text, ha="center", va="center", fontsize=9, color="black")

    def chain(self, *boxes: _Box, bend: float = 0) -> None:
        for start, end in zip(boxes, boxes[1:], strict=False):
            arrow = FancyArrowPatch(
                (start.x, start.y),
                (end.x, end.y),
                patchA=start.patch,
                patchB=end.patch,
                arrowstyle="-|>",
                connectionstyle=f"arc3,rad={bend}",
                mutation_scale=11,
                color="0.25",
            )
            self.ax.add_patch(arrow)


def deit() -> None:
    """Paper 1's student and its teacher."""
    sheet = _Sheet(49)
    box = sheet.box
    scan, joined = box("a scan", 6, 15, "data", 10), box("one\nsequence", 39, 15, "no weights", 11)
    sheet.chain(scan, box("16 px patches", 22, 9, "frozen", height=6), joined)
    sheet.chain(scan, box("32 px patches", 22, 21, "trained", height=6), joined)
    encoder = box("transformer\nencoder", 55.5, 15, "frozen")
    sheet.chain(joined, encoder)
    sheet.chain(box("LoRA on Q and K", 55.5, 3.5, "trained", 17, 5), encoder)
    heads = [
        box("class\nhead", 74, 9, "trained", 12),
        box("distillation\nhead", 74, 21, "trained", 12),
    ]
    answer = box("their mean:\nthe answer", 92, 15, "data", 13)
    for head in heads:
        sheet.chain(encoder, head, answer)
    sheet.chain(box("the label", 92, 3.5, "data", 13, 5), heads[0])
    teacher = box("the teacher:\na large ViT", 22, 36, "frozen"), box("its head", 47, 36, "trained")
    sheet.chain(scan, teacher[0], bend=0.3)
    sheet.chain(*teacher, box("soft targets", 74, 36, "data", 12), heads[1])


def mvcavit() -> None:
    """Paper 2's model, as the variants M3 and M4 have it."""
    sheet = _Sheet(50)
    box = sheet.box
    fused = box("pool,\nweighted\nsum", 77, 21.5, "trained", 10, 10)
    mixed, crossed = [], []
    for y, view in ((10, "macula"), (33, "disc")):
        photograph = box(f"{view}\nview", 5.5, y, "data", 9)
        mixed.append(box("weighted\nsum", 39, y, "trained", 11))
        crossed.append(box("cross-\nattention", 59, y, "trained", 12))
        sheet.chain(photograph, box("CNN", 21, y - 4.5, "trained", 10, 6), mixed[-1], crossed[-1])
        sheet.chain(photograph, box("ViT", 21, y + 4.5, "frozen", 10, 6), mixed[-1])
        sheet.chain(crossed[-1], fused)
        drawn = box("boxes", 93, y, "trained", 11, 6)
        sheet.chain(crossed[-1], drawn)
        sheet.chain(fused, drawn)
    sheet.chain(mixed[0], crossed[1])
    sheet.chain(mixed[1], crossed[0])
    sheet.write("keys and\nvalues", 41, 21.5)
    sheet.chain(fused, box("grade", 93, 21.5, "trained", 11, 6))


def federated_round() -> None:
    """The three steps of FedAvg."""
    sheet = _Sheet(36, legend=False)
    before = sheet.box("the server's\nweights", 9, 21, "no weights", 15, 10)
    after = sheet.box("their\nweighted mean", 90, 21, "no weights", 16, 10)
    for number, y in enumerate((11, 21, 31), 1):
        site = sheet.box(
            f"site {number} trains on images\nthat never leave it", 50, y, "trained", 28
        )
        sheet.chain(before, site, after)
    for x, step in ((17, "1. Send the weights"), (50, "2. Train"), (83, "3. Average, and repeat")):
        sheet.write(step, x, 3)

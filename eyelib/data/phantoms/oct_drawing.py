"""Draw one OCT B-scan: layers, a foveal pit, a pathology, and a scanner's speckle.

Lengths are in pixels. `X` runs from -1 at the left edge to 1 at the right.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy.ndimage import gaussian_filter, gaussian_filter1d

HEIGHT, WIDTH = 160, 384
X = np.linspace(-1, 1, WIDTH, dtype=np.float32)
Y = np.arange(HEIGHT, dtype=np.float32)[:, None]

# From the vitreous down: each layer's thickness and how much light it reflects.
LAYERS = {
    "nerve fibre": (4.0, 0.75),
    "ganglion": (6.0, 0.33),
    "inner plexiform": (6.0, 0.48),
    "inner nuclear": (5.0, 0.24),
    "outer plexiform": (4.0, 0.46),
    "outer nuclear": (10.0, 0.15),
    "ellipsoid": (2.5, 0.78),
    "outer segments": (2.5, 0.35),
    "pigment epithelium": (4.5, 0.95),
    "deposit": (0.0, 0.38),
}
INNER = slice(0, 5)
OUTER_NUCLEAR, DEPOSIT = 5, 9
LESION_BLUR, LESION_SHARE = 4, 0.25  # a lesion is where the smoothed change nears its largest


@dataclass(frozen=True)
class Scanner:
    """What differs between devices."""

    gain: float
    floor: float
    speckle: float
    blur: float


@dataclass
class Retina:
    """One slice before it is imaged. A pathology edits it in place."""

    base: np.ndarray  # (WIDTH,) the depth of Bruch's membrane, on which the layers stand
    thickness: np.ndarray  # (layers, WIDTH)
    brightness: np.ndarray  # (layers, WIDTH)
    fovea: float
    # Ellipses painted over the layers: x, the layer they sit in, half-width, half-height, shade
    spots: list[tuple[float, int, float, float, float]] = field(default_factory=list)
    # A bright sheet in the vitreous: its height above the surface, and its brightness
    membrane: tuple[np.ndarray, np.ndarray] | None = None


def draw_scan(label: str, patient_seed: int, number: int, scanner: Scanner) -> np.ndarray:
    """A patient's scan `number` as uint8 (HEIGHT, WIDTH). Their scans share one anatomy."""
    return _expose(*_slice(label, patient_seed, number), scanner)


def lesion_mask(label: str, patient_seed: int, number: int) -> np.ndarray:
    """Where that scan (HEIGHT, WIDTH) differs clearly from the same slice drawn without disease."""
    sick, healthy = (_slice(name, patient_seed, number)[0] for name in (label, "NO"))
    change = gaussian_filter(np.abs(sick - healthy), LESION_BLUR)
    return change > change.max() * LESION_SHARE


def _slice(label: str, patient_seed: int, number: int) -> tuple[np.ndarray, np.random.Generator]:
    """What the retina reflects, and the source of this exposure's noise."""
    patient = np.random.default_rng(patient_seed)
    exposure = np.random.default_rng([patient_seed, number + 1])
    retina = _healthy_retina(patient, exposure)
    # Mild cases, and slices that only graze the lesion, are what make models err.
    severity = patient.uniform(0.25, 1.2) * exposure.uniform(0.55, 1.0)
    vessels = sum(_bump(at, 0.012) for at in patient.uniform(-1, 1, 5))
    retina.brightness[OUTER_NUCLEAR:] *= 1 - 0.5 * np.minimum(vessels, 1)
    PATHOLOGIES[label](retina, severity, patient)
    return _reflectance(retina, exposure), exposure


def _bump(centre: float, width: float) -> np.ndarray:
    return np.exp(-(((X - centre) / width) ** 2))


def _ripple(random: np.random.Generator, smoothness: float) -> np.ndarray:
    wave = gaussian_filter1d(random.normal(size=WIDTH), smoothness)
    return wave / wave.std()


def _healthy_retina(patient: np.random.Generator, exposure: np.random.Generator) -> Retina:
    fovea = patient.normal(0, 0.07) + exposure.normal(0, 0.02)
    base = patient.uniform(104, 128) + patient.normal(0, 7) * X - patient.uniform(-2, 14) * X**2
    base += 1.2 * _ripple(patient, 30) + exposure.normal(0, 1.2) + 0.4 * _ripple(exposure, 8)
    sizes, shades = np.array(list(LAYERS.values())).T
    sizes = sizes * patient.uniform(0.9, 1.15) * patient.uniform(0.9, 1.1, len(LAYERS))
    thickness = sizes[:, None] * (0.8 + 0.3 * _bump(fovea, 0.6))
    thickness[0] *= 1 + 0.7 * patient.choice([-1, 1]) * X  # fibres gather towards the optic disc
    pit = _bump(fovea, patient.uniform(0.12, 0.18)) * exposure.uniform(0.7, 0.95)
    thickness[INNER] *= 1 - pit
    thickness[OUTER_NUCLEAR] *= 1 + 0.5 * pit
    return Retina(base, thickness, np.repeat(shades[:, None], WIDTH, axis=1), fovea)


def _drusen(retina: Retina, severity: float, random: np.random.Generator) -> None:
    """AMD: deposits lift the pigment epithelium into humps."""
    for _ in range(random.integers(3, 8)):
        hump = _bump(retina.fovea + random.normal(0, 0.3), random.uniform(0.035, 0.11))
        lift = random.uniform(9, 24) * severity * hump
        retina.thickness[DEPOSIT] = np.maximum(retina.thickness[DEPOSIT], lift)
    retina.thickness[: OUTER_NUCLEAR + 1] *= 1 - retina.thickness[DEPOSIT] / 70


def _swell(retina: Retina, centre: float, severity: float, random: np.random.Generator) -> None:
    """Oedema: the retina thickens around dark cysts of fluid."""
    swelling = severity * _bump(centre, random.uniform(0.25, 0.4))
    retina.thickness[3] += 12 * swelling
    retina.thickness[OUTER_NUCLEAR] += 24 * swelling
    retina.brightness[OUTER_NUCLEAR] += 0.2 * swelling
    for at in centre + np.linspace(-0.22, 0.22, 6) + random.normal(0, 0.02, 6):
        size = severity * random.uniform(0.6, 1.2) * (1 - 2 * abs(at - centre))
        retina.spots.append((at, OUTER_NUCLEAR, 8 * size, 14 * size, 0.02))
        retina.spots.append((at + random.normal(0, 0.04), 3, 4 * size, 5 * size, 0.03))


def _diabetic_oedema(retina: Retina, severity: float, random: np.random.Generator) -> None:
    """DME: swelling at the fovea, with bright exudates."""
    _swell(retina, retina.fovea + random.normal(0, 0.06), severity, random)
    for at in retina.fovea + random.normal(0, 0.35, 9):
        retina.spots.append((at, int(random.integers(3, 6)), 3 * severity, 2.5 * severity, 1.0))


def _vein_occlusion(retina: Retina, severity: float, random: np.random.Generator) -> None:
    """RVO: swelling to one side, under blood that shades the outer layers."""
    centre = retina.fovea + random.choice([-1, 1]) * random.uniform(0.05, 0.45)
    _swell(retina, centre, severity, random)
    blood = min(severity, 1) * _bump(centre, 0.4)
    retina.brightness[:3] += 0.3 * blood
    retina.brightness[OUTER_NUCLEAR + 1 :] *= 1 - 0.7 * blood


def _artery_occlusion(retina: Retina, severity: float, random: np.random.Generator) -> None:
    """RAO: the starved inner layers turn thick and bright."""
    starved = min(severity, 1) * _bump(random.normal(0, 0.3), 1.5)
    retina.thickness[INNER] *= 1 + 0.5 * starved
    retina.brightness[INNER] += (0.9 - retina.brightness[INNER]) * starved
    retina.brightness[OUTER_NUCLEAR:] *= 1 - 0.6 * starved


def _epiretinal_membrane(retina: Retina, severity: float, random: np.random.Generator) -> None:
    """ERM: a taut sheet wrinkles the surface and pulls the pit flat."""
    reach = _bump(retina.fovea, random.uniform(0.5, 0.8))
    retina.thickness[1:5] += 6 * severity * _bump(retina.fovea, 0.25) + 1.5 * severity * reach
    wrinkles = 2.5 * severity * reach * np.abs(_ripple(random, 2.5))
    retina.thickness[1] += wrinkles
    retina.membrane = (1 + 6 * severity * reach - wrinkles, np.minimum(2 * severity * reach, 0.95))


def _macular_hole(retina: Retina, severity: float, random: np.random.Generator) -> None:
    """VID: the vitreous tugs at the fovea and opens a hole in it."""
    retina.thickness[OUTER_NUCLEAR] += 24 * severity * _bump(retina.fovea, 0.22)
    hole = np.exp(-(((X - retina.fovea) / (0.09 * severity)) ** 4))
    retina.brightness[:8] *= 1 - hole * min(2 * severity, 1) ** 2
    for side in (-1, 1):
        retina.spots.append((retina.fovea + side * 0.15 * severity, OUTER_NUCLEAR, 4, 7, 0.03))
    lift = 3 + random.uniform(25, 50) * (1 - _bump(retina.fovea, 0.4))
    retina.membrane = (lift, np.full(WIDTH, 0.45 * severity))


PATHOLOGIES: dict[str, Callable[[Retina, float, np.random.Generator], None]] = {
    "AMD": _drusen,
    "DME": _diabetic_oedema,
    "ERM": _epiretinal_membrane,
    "NO": lambda retina, severity, random: None,
    "RAO": _artery_occlusion,
    "RVO": _vein_occlusion,
    "VID": _macular_hole,
}


def _reflectance(retina: Retina, random: np.random.Generator) -> np.ndarray:
    tops = (retina.base - np.cumsum(retina.thickness[::-1], axis=0)[::-1]).astype(np.float32)
    vessels = gaussian_filter(random.normal(size=(HEIGHT, WIDTH)), (1.5, 3))
    choroid = 0.42 * np.exp(-np.maximum(Y - retina.base, 0) / 20) * (1 + 3 * vessels)
    image = np.zeros((HEIGHT, WIDTH), dtype=np.float32)
    for top, shade in zip([*tops, retina.base], [*retina.brightness, choroid], strict=True):
        image += np.clip(Y - top, 0, 1) * (shade - image)
    for at, layer, half_width, half_height, shade in retina.spots:
        depth = np.interp(at, X, (tops[layer] + tops[layer + 1]) / 2)
        across = (X - at) * WIDTH / 2 / half_width
        image[across**2 + ((Y - depth) / half_height) ** 2 < 1] = shade
    if retina.membrane:
        height, brightness = retina.membrane
        image = np.maximum(image, brightness * np.exp(-(((Y - tops[0] + height) / 1.3) ** 2)))
    return image


def _expose(reflectance: np.ndarray, random: np.random.Generator, scanner: Scanner) -> np.ndarray:
    looks = scanner.speckle**-2  # speckle multiplies the signal, and is gamma-distributed
    speckle = random.gamma(looks, 1 / looks, reflectance.shape)
    image = (scanner.gain * random.uniform(0.9, 1.1) * reflectance + scanner.floor) * speckle
    return (255 * gaussian_filter(image, scanner.blur).clip(0, 1)).astype(np.uint8)

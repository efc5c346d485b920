"""What each study runs, and the comparisons that it was designed to make."""

from dataclasses import dataclass, field, replace
from typing import Any

from eyelib.experiments.common_settings import VIT, CommonSettings
from eyelib.experiments.settings import settings_for
from eyelib.experiments.two_view_settings import two_view_settings
from eyelib.models.baselines import BASELINES

ALL_FOLDS = (0, 1, 2, 3, 4)
COST, TIMES, STEPS = "cost/two_view.csv", "cost/training.csv", "steps/steps.csv"
DEMO_MAPS = "demos/deepdrid-demo/map_scores.csv"
Side = str | tuple[str, ...]  # recorded runs: "a+b" averages probabilities, and a tuple scores


@dataclass(frozen=True)
class Variant:
    """One recorded run. `minutes` is a rough cost for a fold on 2 cores, in float32."""

    minutes: float
    changes: dict[str, Any] = field(default_factory=dict)
    folds: tuple[int, ...] = ALL_FOLDS
    maps: bool = False  # chapter 12's scores are recorded too
    economy: dict[str, Any] = field(default_factory=dict)  # how it is cheaper, at the size `full`
    searches_rate: bool = False
    repeats: int = 1  # with the next seeds

    @property
    def seeds(self) -> range:
        first = self.changes.get("seed", 0)
        return range(first, first + self.repeats)


@dataclass(frozen=True)
class Study:
    """Variants on one data set. Each contrast is the first side's score less the second's."""

    question: str
    dataset: str
    variants: dict[str, Variant]
    contrasts: dict[str, tuple[Side, Side]] = field(default_factory=dict)
    measures: tuple[str, ...] = ("macro_f1",)

    @property
    def compared(self) -> list[str]:
        """Each recorded run that a contrast reads, which may be another study's."""
        sides = [side for pair in self.contrasts.values() for side in pair]
        return list(dict.fromkeys(run for side in sides for run in runs_of(side)))

    @property
    def two_views(self) -> bool:
        """Whether it trains paper 2's model."""
        return self.dataset not in ("octdl", "eye_disease")

    def settings(self, variant: str, size: str = "full") -> CommonSettings:
        """The settings of a variant's fold 0, before any search for its rate."""
        own = self.variants[variant]
        changes = (own.economy if size == "full" else {}) | own.changes
        if self.two_views:
            return two_view_settings(size, self.dataset == "idrid", **changes)
        return settings_for(size, **changes)


def runs_of(side: Side) -> list[str]:
    """The recorded runs that make up one side of a contrast."""
    return (side if isinstance(side, str) else "+".join(side)).split("+")


def _small(minutes: float = 11, **changes: object) -> Variant:
    return Variant(minutes, changes, economy={"image_size": 128, "rounds": 10})


def _searched(minutes: float = 11, **changes: object) -> Variant:
    """The default rate was chosen for the federated LoRA model. Any other searches for its own."""
    return replace(_small(minutes, **changes), searches_rate=True)


def _grades(minutes: float = 20, **changes: object) -> Variant:
    return Variant(minutes, changes)


def _small_views(**changes: object) -> Variant:
    # Half of so small a view would leave the ViT too few patches.
    return Variant(2, changes, economy={"image_size": 128, "halve_for_vit": False})


def _baselines(dataset: str, study: str) -> Study:
    minutes = {"dinov2": 55, "vit_mae": 130, "swin": 130, "efficientformer": 45, "cvt": 45}
    rivals = {
        name: _searched(minutes.get(name, 11), baseline=name, federated=False, alpha=1)
        for name in BASELINES
    }
    return Study(
        "Does paper 1's model beat ordinary networks?",
        dataset,
        {
            "proposed": _searched(federated=False),
            "untaught": _searched(federated=False, alpha=1),
            **rivals,
        },
        {f"over {name}": (f"{study}/proposed", f"{study}/{name}") for name in rivals}
        | {"without its teacher, over vit": (f"{study}/untaught", f"{study}/vit")},
    )


def _m1_to_m4(study: str) -> dict[str, tuple[Side, Side]]:
    return {
        "M2 over M1": (f"{study}/m2", f"{study}/m1"),
        "M3 over M2": (f"{study}/m3", f"{study}/m2"),
        # M4 gives some training eyes to its swarm, which would otherwise count against PSO.
        "M4 over M3 on the same eyes": (f"{study}/m4", f"{study}/m3_fewer_eyes"),
    }


def _at_sites(mix: str, federated: str) -> dict[str, tuple[Side, Side]]:
    alone = tuple(f"sites/{mix}_site_{site}" for site in SITES)
    return {
        f"{mix}: federated over alone": (federated, alone),
        f"{mix}: pooled over federated": ("sites/pooled", federated),
        f"{mix}: frozen A over averaged A": (f"sites/{mix}_frozen_a", federated),
    }


WHOLE, SKEWED, SITES = "parts/whole", {"partition": "dirichlet"}, range(1, 6)
IMPROVED = {"recipe": "improved"}
EPSILONS = (1, 2, 4, 8, 16, 1000)  # the last protects nothing, and shows what the noise alone costs
GRADERS: dict[str, dict[str, Any]] = {f"m{n}": {"variant": f"m{n}"} for n in (1, 2, 3, 4)}
GRADERS["m3_fewer_eyes"] = {"hold_out": True}
PARTS = {
    "the second scale": ("one_scale", _small(9, patch_sizes=(16,))),
    "weighted sampling": ("unweighted", _small(weighted_sampling=False)),
    "distillation": ("no_teacher", _small(alpha=1)),
    "distillation over label smoothing": ("smoothing", _small(alpha=1, label_smoothing=0.1)),
    "LoRA": ("no_lora", _small(rank=0)),
    "the whole method over heads only": ("heads_only", _small(6, trains="heads")),
    "LoRA over full fine-tuning": ("fine_tuned", _searched(16, trains="all")),
    "Q and K over Q and V": ("query_value", _small(targets=("query", "value"))),
    "nothing: one seed over another": ("other_seed", _small(seed=1)),
}
ALONE = {
    f"{mix}_site_{site}": _searched(3, federated=False, only_site=site, **changes)
    for mix, changes in {"iid": {}, "skewed": SKEWED}.items()
    for site in SITES
}

STUDIES = {
    "octdl": Study(
        "Paper 1's whole method, and the model whose heat maps are scored",
        "octdl",
        {
            "federated": Variant(55),
            "improved": Variant(4, IMPROVED, repeats=3),
            "pooled": Variant(
                25, {"federated": False, "alpha": 1}, (0,), True, {"image_size": 128, "rounds": 8}
            ),
        },
    ),
    "trunk": Study(
        "What does a larger transformer add to paper 1's method?",
        "octdl",
        {
            "vit_small": Variant(170, {"student": VIT.format("small")}, searches_rate=True),
            # The search's runner-up. At its winner, 0.01, whole runs have an unstable loss.
            "vit_base": Variant(600, {"student": VIT.format("base"), "learning_rate": 0.0025}),
        },
        {
            "ViT-Small over ViT-Tiny": ("trunk/vit_small", "octdl/federated"),
            "ViT-Base over ViT-Tiny": ("trunk/vit_base", "octdl/federated"),
        },
        ("macro_f1", "accuracy"),
    ),
    "parts": Study(
        "What does each part of paper 1 add?",
        "octdl",
        {"whole": _small(), **dict(PARTS.values())},
        {part: (WHOLE, f"parts/{without}") for part, (without, _) in PARTS.items()},
    ),
    "split": Study(
        "How much does a split by image flatter?",
        "octdl",
        {"by_image": _small(split_by="image")},
        {"by image over by group": ("split/by_image", WHOLE)},
    ),
    "sites": Study(
        "Pooled, alone or federated, with like and unlike sites",
        "octdl",
        {
            "pooled": _searched(federated=False),
            "skewed": _small(partition="dirichlet"),
            "iid_frozen_a": _small(freeze_a=True),
            "skewed_frozen_a": _small(partition="dirichlet", freeze_a=True),
            **ALONE,
        },
        _at_sites("iid", WHOLE) | _at_sites("skewed", "sites/skewed"),
    ),
    "privacy": Study(
        "What does differential privacy cost?",
        "octdl",
        {f"epsilon_{epsilon}": _small(0.4, epsilon=epsilon) for epsilon in EPSILONS},
        {"paper 1 over epsilon 8": (WHOLE, "privacy/epsilon_8")},
        ("accuracy", "macro_f1"),
    ),
    "baselines": _baselines("octdl", "baselines"),
    "deepdrid": Study(
        "What do paper 2's second view, fusion and two networks add to grading?",
        "deepdrid",
        {
            **{name: _grades(**changes) for name, changes in GRADERS.items()},
            "even_weights": _grades(fixed_weights=True),
            "disc": _grades(variant="m1", single_view="disc"),
            "cnn": _grades(only_network="cnn"),
            # Frozen, the ViT would be only a probe beside a CNN that learns.
            "vit": _grades(40, only_network="vit", trains="heads", rank=8),
            "other_seed": _grades(seed=1),
            "improved": Variant(4, IMPROVED, repeats=3),
        },
        _m1_to_m4("deepdrid")
        | {
            "learnt over even weights": ("deepdrid/m3", "deepdrid/even_weights"),
            "macula over disc": ("deepdrid/m1", "deepdrid/disc"),
            "M3 over the mean of two views": ("deepdrid/m3", "deepdrid/m1+deepdrid/disc"),
            "M3 over the CNN alone": ("deepdrid/m3", "deepdrid/cnn"),
            "M3 over the ViT alone": ("deepdrid/m3", "deepdrid/vit"),
            "nothing: one seed over another": ("deepdrid/m3", "deepdrid/other_seed"),
        },
        ("kappa", "accuracy"),
    ),
    "idrid": Study(
        "Paper 2's model with boxes, and its heat maps",
        "idrid",
        {"m3": Variant(45, folds=(0,), maps=True)},
        measures=("ap50", "kappa"),
    ),
    "lesions": Study(
        "What do the second view and fusion add to the boxes?",
        "idrid",
        {name: Variant(25, changes) for name, changes in GRADERS.items()}
        | {"improved": Variant(12, IMPROVED)},
        _m1_to_m4("lesions"),
        ("iou_all", "ap50", "kappa"),
    ),
    "crops": Study(
        "Are two crops better than the whole photograph?",
        "idrid",
        {"m3": _small_views(), "whole": _small_views(variant="m1", single_view="whole")},
        {"M3 over the whole photograph": ("crops/m3", "crops/whole")},
        ("iou_all", "ap50", "kappa"),
    ),
    "joint_grades": Study(
        "Do the boxes help the grade?",
        "idrid",
        {"grades_only": _small_views(box_weight=0)},
        {"joint over grades alone": ("crops/m3", "joint_grades/grades_only")},
        ("macro_f1", "kappa"),
    ),
    "joint_boxes": Study(
        "Does the grade help the boxes?",
        "idrid",
        {"boxes_only": _small_views(grade_weight=0)},
        {"joint over boxes alone": ("crops/m3", "joint_boxes/boxes_only")},
        ("iou_all", "ap50"),
    ),
    "eye_disease": Study(
        "Paper 1's whole method on its second data set",
        "eye_disease",
        {"federated": Variant(40), "by_image": Variant(40, {"split_by": "image"})},
    ),
    "eye_baselines": _baselines("eye_disease", "eye_baselines"),
    "drtid": Study(
        "Paper 2's grading on its own data set",
        "drtid",
        {name: Variant(45, changes) for name, changes in GRADERS.items()},
        _m1_to_m4("drtid"),
        ("kappa", "accuracy"),
    ),
}

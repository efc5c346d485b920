"""Paper 1 from end to end: a multiscale DeiT with LoRA, taught by a teacher, trained at sites."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
from flwr.serverapp.strategy import Strategy
from torch import Tensor, nn

from eyelib import losses
from eyelib.data.batches import Examples, Scans, Targets
from eyelib.data.images import load_images
from eyelib.data.manifest import Manifest
from eyelib.devices import seeded
from eyelib.errors import EyelibError
from eyelib.experiments import teaching
from eyelib.experiments.cohort import cohort_table
from eyelib.experiments.fitting import fit
from eyelib.experiments.frozen_cache import cached_features
from eyelib.experiments.learners import learners_for, strategy_for
from eyelib.experiments.method import Facts, Method, method_for
from eyelib.experiments.records import traffic
from eyelib.experiments.running import Trained, on_this_machine, run_rounds
from eyelib.experiments.settings import Settings
from eyelib.models import baselines, deit, lora, pretrained
from eyelib.rounds import Progress
from eyelib.training import Recipe, Task, Weights, trainable_weights

PROBE_RECIPE = Recipe(rounds=10, local_epochs=3, batch_size=64, learning_rate=1e-2)


class FederatedDeiT(Method[Settings]):
    """Paper 1's method. A `baseline` may take the student's place."""

    head = "heads"

    def select(self, manifest: Manifest) -> Manifest:
        return manifest.photographs

    def trunks(self) -> dict[str, str | None]:
        name = self.settings.baseline
        name = baselines.source_of(name).weights if name else self.settings.student
        return {name: self.settings.checkpoint}

    def build_model(self, classes: int, kinds: int = 0) -> deit.MultiscaleDeiT | baselines.Baseline:
        settings = self.settings
        model: deit.MultiscaleDeiT | baselines.Baseline
        trunk = settings.image_size, settings.pretrained, settings.checkpoint
        with seeded(settings.seed):
            if settings.baseline:
                model = baselines.build_baseline(settings.baseline, classes, *trunk)
            else:
                vit = pretrained.load_vit(settings.student, *trunk)
                model = deit.MultiscaleDeiT(vit, classes, settings.patch_sizes, settings.blocks)
            if settings.trains != "adapters":
                model.requires_grad_(settings.trains == "all").heads.requires_grad_(True)
            elif not settings.baseline or baselines.source_of(settings.baseline).lora:
                model.encoder.requires_grad_(False)
                if settings.rank:
                    options = settings.targets, settings.freeze_a, settings.lora_alpha
                    lora.add_lora(model.encoder, settings.rank, *options)
            elif settings.freeze_a or settings.lora_alpha:
                raise EyelibError(
                    f"'{settings.baseline}' has no LoRA, so leave `freeze_a` and `lora_alpha` out."
                )
        return model.eval()

    def untrained(
        self, model: nn.Module, manifest: Manifest, cohort: pd.DataFrame, loss: losses.Loss | None
    ) -> Trained:
        task = self.task(model, manifest, loss)
        return Trained(task, cohort, manifest.classes, pd.DataFrame(), graded=bool(manifest.grades))

    def task(self, model: nn.Module, manifest: Manifest, loss: losses.Loss | None = None) -> Task:
        """Train `model` on augmented images by Eq. 20. `teaching.taught` adds the teacher."""
        settings, loss = self.settings, loss or self.named_loss()
        images = load_images(manifest, settings.image_size)

        def criterion(outputs: Tensor | tuple[Tensor, Tensor], targets: Targets) -> Tensor:
            heads = (outputs, outputs) if isinstance(outputs, Tensor) else outputs
            options = settings.alpha, settings.temperature, settings.label_smoothing, loss
            return losses.student_loss(heads, targets.labels, targets.teacher_logits, *options)

        # Pretrained weights are small, a patch kernel's most of all: LoRA's rate would erase them.
        slow: dict[nn.Parameter, float] = {}
        for layer in model.modules():
            if isinstance(layer, deit.MultiscaleDeiT | baselines.Baseline):
                slow |= dict.fromkeys(layer.encoder.parameters(), settings.encoder_rate)
            elif isinstance(layer, deit.PatchScale):
                slow |= dict.fromkeys(layer.parameters(), settings.embedding_rate)
        rates = {n: 1.0 if "lora_" in n else slow.get(w, 1.0) for n, w in model.named_parameters()}
        data = Scans(images, manifest.labels, settings.device, settings.rotation)
        return Task(model.to(settings.device), data, criterion, rates.__getitem__)

    def prepare(self, run: Trained, manifest: Manifest) -> tuple[Task, Facts]:
        if not self.settings.has_teacher:
            return run.task, {"teacher": None}
        teacher = fit_teacher(manifest, self.settings, run.cohort)
        facts = {
            "teacher": {"validation": teacher.scores()},
            "bytes": {"teacher": traffic(teacher.history)},
        }
        return teaching.taught(run.task, teacher.task, self.settings), facts

    def progress(self, weights: Weights, graded: bool) -> Progress:
        return Progress(self.settings.rounds, weights, "best", self.settings.patience)


def train(
    manifest: Manifest,
    settings: Settings,
    out: str | Path | None = None,
    reuse: bool = False,
    *,
    model: nn.Module | None = None,
    loss: losses.Loss | None = None,
    strategy: Strategy | None = None,
) -> Trained:
    """Train paper 1's student. The arguments are `fit`'s."""
    return fit(manifest, settings, out, reuse, model=model, loss=loss, strategy=strategy)


def untrained_student(
    manifest: Manifest, settings: Settings, cohort: pd.DataFrame | None = None
) -> Trained:
    """The student before its first round, with the split that it would train on."""
    method = method_for(on_this_machine(settings))
    cohort = cohort_table(manifest, settings) if cohort is None else cohort
    return method.untrained(method.model(len(manifest.classes)), manifest, cohort, None)


def fit_teacher(
    manifest: Manifest, settings: Settings, cohort: pd.DataFrame | None = None
) -> Trained:
    """Fit the teacher's head by cross-entropy: with FedAvg at the student's sites, or pooled."""
    settings = on_this_machine(settings).but(strategy="fedavg")
    task = teaching.teacher_task(manifest, settings)
    return _fit_head(task, teaching.teacher_recipe(settings), manifest, settings, cohort)


def fit_probe(manifest: Manifest, settings: Settings) -> Trained:
    """Fit the student's heads and nothing else, on the trunk's cached tokens. `init` isn't used."""
    settings = on_this_machine(settings)
    if settings.strategy == "exact_lora":  # without LoRA, a plain mean is exact
        settings = settings.but(strategy="fedavg")
    recipe = replace(PROBE_RECIPE, weighted_sampling=settings.weighted_sampling, seed=settings.seed)
    return _fit_head(probe_task(manifest, settings), recipe, manifest, settings)


def probe_task(manifest: Manifest, settings: Settings) -> Task:
    """The student's heads on the CPU, with each image's tokens from the frozen trunk as inputs."""
    method = FederatedDeiT(settings.but(trains="heads"))
    model = method.build_model(len(manifest.classes))
    task = method.task(model, manifest)
    tokens = cached_features(task.data.source, model.encode, settings.device, owner=manifest.owner)
    return Task(model.heads.cpu(), Examples(tokens, manifest.labels), task.criterion)


def _fit_head(
    task: Task,
    recipe: Recipe,
    manifest: Manifest,
    settings: Settings,
    cohort: pd.DataFrame | None = None,
) -> Trained:
    if settings.method != "federated_deit":
        raise EyelibError("Only `train` is differentially private. Use it, or leave `epsilon` out.")
    cohort = cohort_table(manifest, settings) if cohort is None else cohort
    progress = Progress(recipe.rounds, trainable_weights(task.model))
    run_rounds(learners_for(task, recipe, cohort, settings), progress, strategy_for(settings))
    history = pd.DataFrame(progress.history)
    return Trained(task, cohort, manifest.classes, history, graded=bool(manifest.grades))

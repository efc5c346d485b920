"""Go through a run's rounds, and question the model that they leave."""

from dataclasses import dataclass, field

import pandas as pd
import torch
from flwr.serverapp.strategy import Strategy
from tqdm.auto import tqdm

from eyelib.data.framing import Framing
from eyelib.devices import pick_device, pick_precision
from eyelib.experiments.cohort import rows_of
from eyelib.experiments.common_settings import Kind
from eyelib.federation.grid import train_federated
from eyelib.metrics import labels_and_chances, mean_entropy, score
from eyelib.resampling import Outcomes
from eyelib.rounds import POOL, Progress, train_pooled
from eyelib.runs import RunWriter
from eyelib.training import Learner, Task, load_trainable, probabilities


@dataclass(frozen=True)
class Trained:
    """A model as it stood after the round that was kept, with its task, split and history."""

    task: Task
    cohort: pd.DataFrame
    classes: list[str]
    history: pd.DataFrame
    graded: bool = field(default=False, kw_only=True)
    framing: Framing | None = field(default=None, kw_only=True)  # if it is more than a squeeze

    @property
    def model(self) -> torch.nn.Module:
        return self.task.model

    def predictions(self, part: str = "validation") -> pd.DataFrame:
        """One row for each image of `part`, with the columns of `predictions.csv`."""
        rows = rows_of(self.cohort, part)
        by_class = pd.DataFrame(probabilities(self.task, rows), index=rows, columns=self.classes)
        table = self.cohort.loc[rows, ["id", "group", "fold", "label"]]
        return table.assign(predicted=by_class.idxmax(axis=1)).join(by_class.add_prefix("p_"))

    def outcomes(self, part: str = "validation") -> Outcomes:
        """The `predictions` of `part`, as `interval` and `difference` take them."""
        return Outcomes(self.predictions(part))

    def scores(self, part: str = "validation") -> dict[str, float]:
        """Every metric on `part`, with the number of images and the mean entropy in bits."""
        return self.scores_of(self.predictions(part), part)

    def scores_of(self, predictions: pd.DataFrame, part: str) -> dict[str, float]:
        """`scores`, where the predictions are made already."""
        labels, probs = labels_and_chances(predictions)
        scores = score(labels, probs, self.graded)
        return {"images": len(labels), **scores, "entropy": mean_entropy(probs)}


def on_this_machine(settings: Kind) -> Kind:
    """Replace each `auto`, because the device and the precision change a run's bits."""
    device = pick_device(settings.device)
    return settings.but(device=device, precision=pick_precision(settings.precision, device))


def run_rounds(
    learners: dict[str, Learner],
    progress: Progress,
    strategy: Strategy | None = None,
    writer: RunWriter | None = None,
) -> None:
    """Train to the end, pooled or federated, and leave the kept weights in the model."""
    if writer:
        writer.resume(progress)
    if done := len(progress.history):
        print(f"Reusing an earlier run with these settings and data, up to round {done}.")

    def end_of_round() -> None:
        if writer:
            writer.checkpoint(progress)
        if progress.validates:
            bar.set_postfix(macro_f1=progress.history[-1]["validation_macro_f1"], refresh=False)
        bar.update()

    model = next(iter(learners.values())).task.model
    title = type(model).__name__
    with tqdm(desc=title, total=progress.rounds, initial=done, leave=False, unit="round") as bar:
        if POOL in learners:
            train_pooled(learners[POOL], progress, end_of_round)
        else:
            train_federated(learners, progress, end_of_round, strategy)
    load_trainable(model.eval(), progress.best_weights)

"""What is carried from one round to the next, when to stop, and rounds without a federation."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from eyelib.errors import Diverged
from eyelib.metrics import Tally
from eyelib.training import Learner, Weights

POOL = "pool"


@dataclass
class Progress:
    """All that a run needs to carry on from the end of a round."""

    rounds: int
    weights: Weights
    keeps: Literal["best", "last"] = "best"  # which round's weights are the result
    patience: float = math.inf  # stop after so many rounds with no gain on the best
    validates: bool = True
    scores: tuple[str, ...] = ("loss", "accuracy", "macro_f1")  # those that `history` logs
    best_weights: Weights = field(default_factory=dict)
    optimisers: dict[str, Weights] = field(default_factory=dict)  # by site, and the server's
    history: list[dict[str, float]] = field(default_factory=list)
    began: float = field(default_factory=time.perf_counter)  # moved back when a run resumes

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.began

    @property
    def next_round(self) -> int:
        return len(self.history) + 1

    @property
    def best_round(self) -> int:
        """The round with the highest validation macro-F1; a tie goes to the lower loss."""
        if self.keeps == "last":
            return len(self.history)
        ranks = [(row["validation_macro_f1"], -row["validation_loss"]) for row in self.history]
        return ranks.index(max(ranks)) + 1 if ranks else 0

    @property
    def finished(self) -> bool:
        """Every round is done, or the last `patience` of them brought no gain."""
        done = len(self.history)
        return done >= self.rounds or done - self.best_round >= self.patience

    def add_round(
        self,
        weights: Weights,
        losses: dict[str, float],
        tally: Tally | None,
        bytes_down: int = 0,
        bytes_up: int = 0,
    ) -> None:
        """Take a round's weights, training losses and validation tally, if it has one."""
        scores = tally.scores() | {"kappa": tally.kappa()} if tally else {}
        self.weights = weights
        self.history.append(
            {
                "round": self.next_round,
                **{f"training_{name}": loss for name, loss in losses.items()},
                **{f"validation_{name}": scores[name] for name in self.scores if tally},
                "bytes_down": bytes_down,
                "bytes_up": bytes_up,
            }
        )
        if self.best_round == len(self.history):
            self.best_weights = weights


def train_pooled(learner: Learner, progress: Progress, end_of_round: Callable[[], None]) -> None:
    """Ordinary training on one learner's images, until `progress` is finished."""
    while not progress.finished:
        state = progress.optimisers.get(POOL, {})
        weights, state, losses = learner.train_round(progress.next_round, progress.weights, state)
        tally = learner.validate(weights)
        if not math.isfinite(losses["loss"] + tally.loss_sum):
            raise Diverged(
                f"The loss isn't finite in round {progress.next_round}. Lower `learning_rate`."
            )
        progress.optimisers[POOL] = state
        progress.add_round(weights, losses, tally)
        end_of_round()

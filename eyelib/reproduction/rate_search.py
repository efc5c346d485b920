"""The one search for a learning rate that every rival gets. It never scores a test fold."""

import pandas as pd

from eyelib.data.manifest import Manifest
from eyelib.errors import Diverged
from eyelib.experiments.federated_deit import train
from eyelib.experiments.settings import Settings

MOST_TRIALS = 6


def search_rate(manifest: Manifest, settings: Settings) -> pd.Series:
    """Validation macro-F1 by rate: the default, half and double it, then on while an end wins.

    A trial is half a run, since a much shorter one favours rates at which a long run collapses.
    """
    short = settings.but(rounds=max(1, settings.rounds // 2))
    scores: dict[float, float] = {}
    best = settings.peak_rate
    while untried := [rate for rate in (best, best / 2, best * 2) if rate not in scores]:
        for rate in untried:
            scores[rate] = _trial(manifest, short.but(learning_rate=rate))
        if len(scores) >= MOST_TRIALS:
            break
        best = max(scores, key=scores.__getitem__)
    return pd.Series(scores, name="validation_macro_f1").rename_axis("learning_rate")


def _trial(manifest: Manifest, settings: Settings) -> float:
    try:
        trained = train(manifest, settings, reuse=True)
    except Diverged:
        return 0
    # The last round and not the best, so that a rate that collapses late loses.
    return float(trained.history["validation_macro_f1"].iloc[-1])

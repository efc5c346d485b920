"""Paper 1's Algorithm 1 as a Flower ClientApp and ServerApp."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from eyelib.errors import BUDGET_SPENT
from eyelib.federation import rules
from eyelib.federation.strategy import IMAGES, SiteError, StrictFedAvg
from eyelib.metrics import Tally
from eyelib.rounds import Progress
from eyelib.training import RESIDUAL, Learner, Weights

OPTIMISER, SERVER = "optimiser", "server"


def client_app(learner_at: Callable[[Context], Learner]) -> ClientApp:
    """What a site runs. Its images and its optimiser's state never leave it."""
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:  # Algorithm 1, lines 11-16
        learner = learner_at(context)
        config: Any = message.content["config"]
        weights, state, losses = learner.train_round(
            config["server-round"],
            unpack(message.content, "arrays"),
            unpack(context.state, OPTIMISER),
            config.get("proximal-mu", 0),  # FedProx sends it
        )
        context.state[OPTIMISER] = pack(state)
        weights = {name: weights[name] for name in weights if not name.endswith(RESIDUAL)}
        metrics = MetricRecord({IMAGES: learner.weight, **losses})
        return Message(RecordDict({"arrays": pack(weights), "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message: Message, context: Context) -> Message:  # line 17
        tally = learner_at(context).validate(unpack(message.content, "arrays"))
        counts = {"confusion": tally.confusion.ravel().tolist(), "loss-sum": tally.loss_sum}
        return Message(RecordDict({"metrics": MetricRecord(counts)}), reply_to=message)

    return app


def server_app(
    fedavg: StrictFedAvg, progress: Progress, end_of_round: Callable[[], None]
) -> ServerApp:
    """What the server runs. It sees weights and counts, and no image."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        if SERVER in progress.optimisers and not progress.finished:
            rules.restore(fedavg.rule, progress.optimisers[SERVER])
        while not progress.finished:  # Algorithm 1, line 8, with early stopping
            round_ = progress.next_round
            asked = fedavg.configure_train(round_, pack(progress.weights), ConfigRecord(), grid)
            mean, trained = fedavg.aggregate_train(round_, fedavg.send(grid, asked))  # line 22
            tally = None
            if progress.validates:
                asked = fedavg.configure_evaluate(round_, mean, ConfigRecord(), grid)
                counts = fedavg.aggregate_evaluate(round_, fedavg.send(grid, asked))
                confusion = np.reshape(counts["confusion"], (fedavg.classes, -1))
                tally = Tally(confusion, cast(float, counts["loss-sum"]))
            weights = dict(mean.to_torch_state_dict())  # line 23
            losses = cast(dict[str, float], dict(trained))
            progress.optimisers[SERVER] = rules.state_of(fedavg.rule)
            progress.add_round(weights, losses, tally, fedavg.bytes_down, fedavg.bytes_up)
            end_of_round()

    return app


def run_server(
    server: ServerApp,
    grid: Grid,
    context: Context,
    progress: Progress,
    say: Callable[[str], None] = print,
) -> None:
    """Run it to the end. A private run whose budget is spent ends with the rounds that it has."""
    try:
        server(grid, context)
    except SiteError as error:
        if BUDGET_SPENT not in str(error) or not progress.history:
            raise
        say(f"A site says that {BUDGET_SPENT}. The run ends at round {len(progress.history)}.")


def pack(weights: Weights) -> ArrayRecord:
    """Tensors as the bytes that Flower sends."""
    return ArrayRecord({name: Array(tensor.numpy()) for name, tensor in weights.items()})


def unpack(records: RecordDict, name: str) -> Weights:
    """The tensors kept under `name`; none if there is no such record."""
    arrays = records.array_records.get(name, ArrayRecord())
    return {key: torch.from_numpy(array.numpy()) for key, array in arrays.items()}

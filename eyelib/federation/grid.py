"""Run the Flower apps in this process, one site after another, with no network and no Ray."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from uuid import uuid4

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from eyelib.federation.apps import OPTIMISER, client_app, pack, run_server, server_app, unpack
from eyelib.federation.strategy import StrictFedAvg
from eyelib.rounds import Progress
from eyelib.training import Learner

RUN_ID = 1
FIRST_NODE = 100  # Flower keeps the lowest ids for itself


class InProcessGrid(Grid):
    """Hands each message straight to the ClientApp, with the context of the site it is for."""

    def __init__(self, app: ClientApp, nodes: Iterable[int]) -> None:
        # Flower stamps each new message with this identity. It is internal, so flwr is pinned.
        TaskIdentity.task_id, TaskIdentity.run_id = 1, RUN_ID
        TaskIdentity.node_id = SUPERLINK_NODE_ID
        self.app = app
        self.contexts = {node: _context(node) for node in nodes}
        self._run = Run.create_empty(RUN_ID)
        self._replies: dict[str, Message] = {}

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def get_node_ids(self) -> list[int]:
        return list(self.contexts)

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        replies = {uuid4().hex: self._deliver(message) for message in messages}
        self._replies |= replies
        return list(replies)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(message_id) for message_id in message_ids]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

    def _deliver(self, message: Message) -> Message:
        try:  # a copy, as over a network, because a site may change what it is sent
            return self.app(deepcopy(message), self.contexts[message.metadata.dst_node_id])
        except Exception as error:  # as across a network, the server gets an error, not a crash
            reason = f"{type(error).__name__}: {error}"
            return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def train_federated(
    learners: dict[str, Learner],
    progress: Progress,
    end_of_round: Callable[[], None],
    strategy: Strategy | None = None,
) -> None:
    """Run Algorithm 1 among the named sites, until `progress` is finished."""
    sites = dict(enumerate(learners, FIRST_NODE))
    grid = InProcessGrid(client_app(lambda context: learners[sites[context.node_id]]), sites)
    for node, name in sites.items():
        grid.contexts[node].state[OPTIMISER] = pack(progress.optimisers.get(name, {}))

    def keep_sites_state() -> None:
        # Simulated sites have no disks of their own, so their state joins the run's checkpoint.
        for node, name in sites.items():
            progress.optimisers[name] = unpack(grid.contexts[node].state, OPTIMISER)
        end_of_round()

    first = next(iter(learners.values()))
    classes, private = int(first.task.labels.max()) + 1, first.private
    fedavg = StrictFedAvg(sites, classes, first.task.terms, private, strategy, first.recipe.seed)
    server = server_app(fedavg, progress, keep_sites_state)
    run_server(server, grid, _context(SUPERLINK_NODE_ID), progress)


def _context(node: int) -> Context:
    return Context(RUN_ID, node, node_config={}, state=RecordDict(), run_config={})

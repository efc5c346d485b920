"""FedAvg that takes a sound reply from every site, or stops and names the site."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords, aggregate_metricrecords

from eyelib.errors import EyelibError, bullet_list

IMAGES = "num-examples"


class SiteError(EyelibError):
    """A site failed, or sent something that can't be averaged."""


class StrictFedAvg(FedAvg):
    """Flower's FedAvg carries on past failures and NaNs, and adds in order of arrival.

    This one asks every site, checks each reply, adds in a fixed order, and counts the bytes.
    """

    def __init__(
        self, sites: dict[int, str], classes: int, terms: Iterable[str] = (), private: bool = False
    ) -> None:
        super().__init__()
        self.sites = sites  # names, by Flower's node id
        self.classes = classes
        self.losses = [] if private else ["loss", *terms]
        self.timeout: float | None = None  # seconds, for each exchange
        self.config: dict[str, Any] = {}  # joins every message
        self.sent = ArrayRecord()
        self.bytes_down = self.bytes_up = 0

    def send(self, grid: Grid, messages: list[Message]) -> Iterable[Message]:
        """The replies that come in time."""
        return grid.send_and_receive(messages, timeout=self.timeout)

    def ask(self, grid: Grid, title: str, arrays: ArrayRecord | None = None) -> list[RecordDict]:
        """Put a question to every site outside the rounds, and return the answers in order."""
        asked = self._broadcast(MessageType.QUERY, 0, arrays or ArrayRecord(), ConfigRecord())
        reply_of = {reply.metadata.src_node_id: reply for reply in self.send(grid, asked)}
        faults = {name: _failure(reply_of.get(node)) for node, name in self.sites.items()}
        if failed := [f"{name} {fault}" for name, fault in faults.items() if fault]:
            raise SiteError(f"{title} stopped. Mend this, then run it again:{bullet_list(failed)}")
        return [reply_of[node].content for node in self.sites]

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Begin a round: Algorithm 1, line 9."""
        self.sent, self.bytes_down, self.bytes_up = arrays, 0, 0
        return self._broadcast(MessageType.TRAIN, server_round, arrays, config)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        """Algorithm 1, line 22: the mean of the updates, each weighted by n_c / N."""
        numbers: dict[str, tuple[int, ...]] = dict.fromkeys([IMAGES, *self.losses], ())
        updates = self._collect(server_round, replies, self.sent, numbers)
        return aggregate_arrayrecords(updates, IMAGES), aggregate_metricrecords(updates, IMAGES)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Ask each site to score the averaged weights on its own validation images."""
        return self._broadcast(MessageType.EVALUATE, server_round, arrays, config)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        """The sum of the sites' confusion matrices, and of their losses."""
        shapes = {"confusion": (self.classes**2,), "loss-sum": ()}
        tallies = self._collect(server_round, replies, ArrayRecord(), shapes)
        sums = {
            k: sum(np.array(one.metric_records["metrics"][k]) for one in tallies) for k in shapes
        }
        return MetricRecord({name: np.asarray(total).tolist() for name, total in sums.items()})

    def _broadcast(
        self, kind: str, server_round: int, arrays: ArrayRecord, config: ConfigRecord
    ) -> list[Message]:
        config.update(self.config | {"server-round": server_round})
        content = RecordDict({"arrays": arrays, "config": config})
        self.bytes_down += len(self.sites) * _bytes_in(content)
        return [Message(content, node, kind) for node in self.sites]

    def _collect(
        self,
        server_round: int,
        replies: Iterable[Message],
        arrays: ArrayRecord,
        metrics: dict[str, tuple[int, ...]],
    ) -> list[RecordDict]:
        """One checked reply from each site, in the sites' order and not the order of arrival."""
        reply_of = {reply.metadata.src_node_id: reply for reply in replies}
        for node, name in self.sites.items():
            if fault := _fault(reply_of.get(node), arrays, metrics):
                raise SiteError(
                    f"Round {server_round} stopped: {name} {fault}. Nothing from this round was "
                    "kept. Run it again to resume, or with a new `out` if you change a setting."
                )
        contents = [reply_of[node].content for node in self.sites]
        self.bytes_up += sum(map(_bytes_in, contents))
        return contents


def _failure(reply: Message | None) -> str:
    if reply is None:
        return "didn't reply"
    return f"failed ({reply.error.reason})" if reply.has_error() else ""


def _fault(reply: Message | None, sent: ArrayRecord, shapes: dict[str, tuple[int, ...]]) -> str:
    """What is wrong with a reply that should hold arrays like `sent`, and metrics of `shapes`."""
    if reply is None or reply.has_error():
        return _failure(reply)
    if set(reply.content) - {"arrays", "metrics"}:
        return "sent more than weights and metrics"
    arrays = reply.content.array_records.get("arrays", ArrayRecord())
    metrics = reply.content.metric_records.get("metrics", MetricRecord())
    if unmatched := (set(arrays) ^ set(sent)) | (set(metrics) ^ set(shapes)):
        return f"left out or added '{min(unmatched)}'"
    received = {name: array.numpy() for name, array in arrays.items()}
    for name, values in received.items():
        if str(values.dtype) != sent[name].dtype:
            return f"sent '{name}' as {values.dtype}, not {sent[name].dtype}"
    received |= {name: np.array(value) for name, value in metrics.items()}
    for name, values in received.items():
        shape = shapes[name] if name in shapes else tuple(sent[name].shape)
        if values.shape != shape:
            return f"sent '{name}' with the shape {values.shape}, not {shape}"
        if not np.isfinite(values).all():
            return f"sent values in '{name}' that aren't finite (is `learning_rate` too high?)"
    return "trained on no images" if received.get(IMAGES, 1) <= 0 else ""


def _bytes_in(content: RecordDict) -> int:
    return sum(record.count_bytes() for record in content.values())

"""Checks around a Flower strategy: a sound reply from each site, or a stop that names it."""

import logging
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Strategy
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords, aggregate_metricrecords

from eyelib.errors import EyelibError, bullet_list
from eyelib.federation.rules import ANY_SITES
from eyelib.training import RESIDUAL, STATISTICS

IMAGES = "num-examples"


class SiteError(EyelibError):
    """A site failed, or sent something that can't be averaged."""


class StrictFedAvg(FedAvg):
    """Flower's strategies carry on past failures and NaNs, and add in order of arrival.

    This one checks each reply, puts them in a fixed order, and counts the bytes. Which sites train
    and how their weights are joined is up to `rule`: FedAvg, or any other strategy.
    """

    def __init__(
        self,
        sites: dict[int, str],
        classes: int,
        terms: Iterable[str] = (),
        private: bool = False,
        rule: Strategy | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.rule, self.seed = _usable(rule or FedAvg(**ANY_SITES), len(sites)), seed
        self.asked = list(sites)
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

    def ask(
        self,
        grid: Grid,
        title: str,
        arrays: ArrayRecord | None = None,
        answer_like: ArrayRecord | None = None,
    ) -> list[RecordDict]:
        """Put a question to every site outside the rounds, and return the answers in order.

        With `answer_like`, each must be finite arrays of those names and shapes, and no more.
        """
        asked = self._broadcast(MessageType.QUERY, 0, arrays or ArrayRecord(), ConfigRecord())
        reply_of = {reply.metadata.src_node_id: reply for reply in self.send(grid, asked)}
        faults = {name: _failure(reply_of.get(node)) for node, name in self.sites.items()}
        for node, name in self.sites.items():
            if answer_like and not faults[name]:
                faults[name] = _fault(reply_of[node].content, answer_like, {})
        if failed := [f"{name} {fault}" for name, fault in faults.items() if fault]:
            raise SiteError(f"{title} stopped. Mend this, then run it again:{bullet_list(failed)}")
        return [reply_of[node].content for node in self.sites]

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Begin a round: Algorithm 1, line 9."""
        self.sent, self.bytes_down, self.bytes_up = arrays, 0, 0
        # The rule sees every site, online or not, so that an absent one stops the round.
        roster = cast(Grid, SimpleNamespace(get_node_ids=lambda: list(self.sites)))
        with _quiet_and_seeded(self.seed, server_round):
            messages = list(self.rule.configure_train(server_round, arrays, config, roster))
        keys = {key for one in messages for key in one.content.config_records.get("config", [])}
        if unread := keys - {"server-round", "proximal-mu"}:
            raise EyelibError(f"`strategy` sends '{min(unread)}', which the sites don't act on.")
        if not messages or any(set(one.content) != {"arrays", "config"} for one in messages):
            raise EyelibError("`strategy` must send 'arrays' and 'config' to one site or more.")
        return self._stamped(server_round, messages)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        """The rule's new weights. FedAvg's are a mean weighted by n_c / N: line 22."""
        numbers: dict[str, tuple[int, ...]] = dict.fromkeys([IMAGES, *self.losses], ())
        trained = ArrayRecord({n: a for n, a in self.sent.items() if not n.endswith(RESIDUAL)})
        replies = self._collect(server_round, replies, trained, numbers)
        updates = [reply.content for reply in replies]
        losses = aggregate_metricrecords(updates, IMAGES)
        # Batch-norm's statistics aren't learnt, and momentum could make a variance negative.
        statistics = [name for name in trained if name.endswith(STATISTICS)]
        mean = aggregate_arrayrecords(updates, IMAGES) if statistics else ArrayRecord()
        with _quiet_and_seeded(self.seed, server_round):
            result, metrics = self.rule.aggregate_train(server_round, replies)
        if not result:
            raise EyelibError(
                f"Round {server_round} stopped: `strategy` gave no weights. See its log."
            )
        joined = ArrayRecord()
        for name, array in result.items():
            values = (mean[name] if name in statistics else array).numpy()
            joined[name] = Array(values.astype(self.sent.get(name, array).dtype))  # not float64
        if fault := _fault(RecordDict({"arrays": joined}), self.sent, {}):
            raise EyelibError(f"Round {server_round} stopped: `strategy` {fault}.")
        losses.update(metrics or {})
        return joined, losses

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Ask each site to score the averaged weights on its own validation images."""
        return self._broadcast(MessageType.EVALUATE, server_round, arrays, config)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        """The sum of the sites' confusion matrices, and of their losses."""
        shapes = {"confusion": (self.classes**2,), "loss-sum": ()}
        tallies = self._collect(server_round, replies, ArrayRecord(), shapes)
        sums = {k: sum(np.array(one.content["metrics"][k]) for one in tallies) for k in shapes}
        return MetricRecord({name: np.asarray(total).tolist() for name, total in sums.items()})

    def _broadcast(
        self, kind: str, server_round: int, arrays: ArrayRecord, config: ConfigRecord
    ) -> list[Message]:
        content = RecordDict({"arrays": arrays, "config": config})
        return self._stamped(server_round, [Message(content, node, kind) for node in self.sites])

    def _stamped(self, server_round: int, messages: list[Message]) -> list[Message]:
        for message in messages:
            config = message.content.config_records["config"]
            config.update(self.config | {"server-round": server_round})
            self.bytes_down += _bytes_in(message.content)
        by_node = {message.metadata.dst_node_id: message for message in messages}
        self.asked = [node for node in self.sites if node in by_node]
        return [by_node[node] for node in self.asked]

    def _collect(
        self,
        server_round: int,
        replies: Iterable[Message],
        arrays: ArrayRecord,
        metrics: dict[str, tuple[int, ...]],
    ) -> list[Message]:
        """One checked reply from each site that was asked, in the sites' order."""
        reply_of = {reply.metadata.src_node_id: reply for reply in replies}
        for node in self.asked:
            reply = reply_of.get(node)
            if fault := _failure(reply) or _fault(reply_of[node].content, arrays, metrics):
                raise SiteError(
                    f"Round {server_round} stopped: {self.sites[node]} {fault}. Nothing from this "
                    "round was kept. Run it again to resume, or with a new `out` if you change a "
                    "setting."
                )
            self.bytes_up += _bytes_in(reply_of[node].content)
        return [reply_of[node] for node in self.asked]


def _usable(rule: Strategy, sites: int) -> Strategy:
    """Refuse options that would have no effect, or that would make Flower wait for ever."""
    options = vars(getattr(rule, "strategy", rule))  # Flower's wrappers hold the real one
    for name in ANY_SITES:
        if options.get(name, 1) > sites:
            raise EyelibError(
                f"`strategy` would wait for more than {sites} site(s). Lower `{name}`."
            )
    usual = {"fraction_evaluate": 1, "evaluate_metrics_aggr_fn": aggregate_metricrecords}
    if changed := [name for name in usual if options.get(name, usual[name]) != usual[name]]:
        raise EyelibError(f"Every site validates each round, so leave `{changed[0]}` out.")
    return rule


@contextmanager
def _quiet_and_seeded(*key: int) -> Iterator[None]:
    """Flower logs each step to stderr, and picks sites with Python's global generator."""
    logger, state = logging.getLogger("flwr"), random.getstate()
    level = logger.level
    logger.setLevel(logging.WARNING)
    random.seed(str(key))
    try:
        yield
    finally:
        logger.setLevel(level)
        random.setstate(state)


def _failure(reply: Message | None) -> str:
    if reply is None:
        return "didn't reply"
    return f"failed ({reply.error.reason})" if reply.has_error() else ""


def _fault(reply: RecordDict, sent: ArrayRecord, shapes: dict[str, tuple[int, ...]]) -> str:
    """What is wrong with a reply that should hold arrays like `sent`, and metrics of `shapes`."""
    if set(reply) - {"arrays", "metrics"}:
        return "sent more than weights and metrics"
    arrays = reply.array_records.get("arrays", ArrayRecord())
    metrics = reply.metric_records.get("metrics", MetricRecord())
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

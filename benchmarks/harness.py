"""Run rivals in processes of their own, in short turns, so that a machine's moods hit all alike."""

import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from ctypes import c_double
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from eyelib.cache import cached_bytes
from eyelib.storage import code_digest, digest

Result = dict[str, Any]
Clock = Callable[[], float]
Work = Callable[[Clock], Result]  # it times itself, by a clock that stands still between its turns
TURN, GLANCE = 2.0, 0.05  # seconds
SPAWN = multiprocessing.get_context("spawn")


def race(rivals: dict[str, Work]) -> dict[str, Result]:
    """Each rival's result, with its `peak_mb`. Each starts with an empty eyelib cache."""
    with tempfile.TemporaryDirectory() as caches:
        runners = {name: _Runner(work, f"{caches}/{name}") for name, work in rivals.items()}
        try:
            while waiting := [runner for runner in runners.values() if runner.result is None]:
                for runner in waiting:
                    runner.take_turn()
        finally:
            for runner in runners.values():
                runner.end()
    return {name: runner.result or {} for name, runner in runners.items()}


def side_by_side(trials: dict[str, Callable[[], Result]], jobs: int) -> list[Result]:
    """Results that don't depend on timing, `jobs` at once, with a thread each.

    Each is cached under its trial's description, so an interrupted search resumes.
    """
    if jobs == 1:
        return [once(*trial) for trial in trials.items()]
    with environment(OMP_NUM_THREADS="1"), ProcessPoolExecutor(jobs, SPAWN) as pool:
        return list(pool.map(once, trials, trials.values()))


def once(description: str, trial: Callable[[], Result]) -> Result:
    """`trial()`, or what it gave before under the same description and code."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    key = digest(description, code_digest(), *sources)
    return json.loads(cached_bytes("trials", key, lambda: json.dumps(trial()).encode()))


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Processes started inside inherit `variables`."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def megabytes(process: psutil.Process, mapped_files: bool = False) -> float:
    """What a process and its descendants hold in memory now. Linux only."""
    total = 0
    for member in _family(process):
        with suppress(psutil.NoSuchProcess):
            memory = member.memory_info()
            total += memory.rss - (0 if mapped_files else memory.shared)
    return total / 1e6


class _Runner:
    def __init__(self, work: Work, cache: str) -> None:
        self.result: Result | None = None
        self.paused, self.peak = SPAWN.RawValue(c_double), 0.0
        self.answer, reply = SPAWN.Pipe(duplex=False)
        self.child = SPAWN.Process(target=_work, args=(work, self.paused, reply))
        with environment(EYELIB_CACHE=cache):
            self.child.start()
        self.process = psutil.Process(self.child.pid)
        self._pause()

    def take_turn(self) -> None:
        began = time.perf_counter()
        self.paused.value += began - self.paused_at
        self._signal(psutil.Process.resume)
        while time.perf_counter() < began + TURN and not self.answer.poll(GLANCE):
            self.peak = max(self.peak, megabytes(self.process))
        if not self.answer.poll():
            return self._pause()
        self.result = self.answer.recv() | {"peak_mb": self.peak}  # EOFError if the rival failed
        return self.child.join()

    def end(self) -> None:
        self._signal(psutil.Process.kill)
        self.child.join()

    def _pause(self) -> None:
        self._signal(psutil.Process.suspend)
        self.paused_at = time.perf_counter()

    def _signal(self, send: Callable[[psutil.Process], None]) -> None:
        for member in _family(self.process):
            with suppress(psutil.NoSuchProcess):
                send(member)


def _family(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def _work(work: Work, paused: c_double, reply: Connection) -> None:
    def clock() -> float:
        while True:  # a turn may end between the two readings
            before, now = paused.value, time.perf_counter()
            if paused.value == before:
                return now - before

    reply.send(work(clock))

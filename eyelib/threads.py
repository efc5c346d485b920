"""Share work among threads. Pillow and OpenCV let go of Python's lock, so the cores all help."""

import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import cv2
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

Result = TypeVar("Result")
MOST_THREADS = 8  # each may hold a whole photograph
AHEAD = 64  # items under way at once, so that memory stays small and Ctrl-C is quick


def in_threads(work: Callable[[Any], Result], items: Any, title: str) -> Iterator[Result]:  # noqa: ANN401
    """`work` of each of a sequence or an array of `items`, in order, with a progress bar."""
    threads = min(MOST_THREADS, os.cpu_count() or 1)
    own_threads = cv2.getNumThreads()
    cv2.setNumThreads(1)  # on images so small, OpenCV's threads only get in the way of these
    try:
        # The work's algebra is tiny, and more threads make that ten times slower. And threads that
        # each set the filter of warnings would leave it set, but for this one around them all.
        quiet = warnings.catch_warnings(action="ignore")
        with threadpool_limits(1, "blas"), quiet, ThreadPoolExecutor(threads) as pool:
            starts = range(0, len(items), AHEAD)
            results = (one for at in starts for one in pool.map(work, items[at : at + AHEAD]))
            yield from tqdm(results, title, len(items), leave=False, delay=2)
    finally:
        cv2.setNumThreads(own_threads)

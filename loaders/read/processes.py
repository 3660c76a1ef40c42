"""Spreads work that is done in Python over all cores."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from runtime.console import UserError

_MOST_WORKERS = 16  # More would wait for the one process that reads.
_work: list[Callable[[Any], Any]] = []  # In a worker, the function that it was forked with
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def count_workers(most: int = _MOST_WORKERS) -> int:
    """Workers are forked, which is safe only on Linux. Spawned ones would import torch and rerun the user's script."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(most, len(os.sched_getaffinity(0)))


def forked_pool(work: Callable[[Any], Any], n_workers: int) -> Executor:
    """Submit `do_work` to it. The workers inherit `work`, so only its arguments and results are sent."""
    return ProcessPoolExecutor(n_workers, multiprocessing.get_context("fork"), _start_worker, (work,))


def do_work(item: Any) -> Any:
    return _work[-1](item)


def result_of(future: Future[_Result]) -> _Result:
    try:
        return future.result()
    except BrokenProcessPool:
        raise _killed() from None


def map_on_all_cores(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Generator[_Result, None, None]:
    """The results in order. Only a few items are held at a time, so the memory stays flat."""
    n_workers = count_workers(most=256)
    if n_workers == 1:
        yield from map(work, items)
        return
    pool = forked_pool(work, n_workers)
    pending = deque[Future[_Result]]()
    try:
        for item in items:
            pending.append(pool.submit(do_work, item))
            if len(pending) > 8 * n_workers:  # So many keep the others busy behind a slow one.
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise _killed() from None
    finally:
        pool.shutdown(cancel_futures=True)


def _killed() -> UserError:
    return UserError("a process that prepares the data was killed: free some memory, then run the same command.")


def _start_worker(work: Callable[[Any], Any]) -> None:
    def follow_parent() -> None:
        """A worker has inherited the cache's lock, so it must not outlive a parent that is killed."""
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads do not survive a fork.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    threading.Thread(target=follow_parent, daemon=True).start()
    gc.freeze()  # Otherwise each collection would walk, and so copy, all of the parent's objects.
    _work.append(work)

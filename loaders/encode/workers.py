"""Encodes batches on all cores, and gives the results in order."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack

from loaders.encode.examples import EncodedBatch, Encoder, Pending
from loaders.read.schema import Conversation
from runtime.console import UserError

_MOST_WORKERS = 16  # more would wait for the one process that reads
_worker_encoders: list[Encoder] = []


def encode_all(encoder: Encoder, batches: Iterable[Sequence[Pending]]) -> Generator[EncodedBatch, None, None]:
    """Documents go to two threads: while one converts its batch, the other keeps the tokenizer's own threads busy.
    Chats are laid out in Python, so they need processes. The first batch is encoded here, as it may be the only one."""
    n_workers = _count_workers()
    pending = deque[Future[EncodedBatch]]()
    with ExitStack() as stack:
        pools: dict[bool, Executor] = {}
        for number, batch in enumerate(batches):
            has_chats = any(isinstance(item.example, Conversation) for item in batch)
            if has_chats and (number == 0 or n_workers == 1):
                yield from _results(pending, 0)
                yield encoder.encode(batch)
                continue
            if has_chats not in pools:
                yield from _results(pending, 0)  # a fork must find no thread at work
                pools[has_chats] = _processes(encoder, n_workers) if has_chats else ThreadPoolExecutor(2)
                stack.callback(pools[has_chats].shutdown, cancel_futures=True)
            encode: Callable[..., EncodedBatch] = _encode_in_worker if has_chats else encoder.encode
            pending.append(pools[has_chats].submit(encode, batch))
            yield from _results(pending, 2 * n_workers if has_chats else 1)
        yield from _results(pending, 0)


def _results(pending: deque[Future[EncodedBatch]], n_left: int) -> Iterator[EncodedBatch]:
    try:
        while len(pending) > n_left:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise UserError(
            "a process that encodes chats was killed: free some memory, then run the same command."
        ) from None


def _count_workers() -> int:
    """Workers are forked, which is safe only on Linux. Spawned ones would import torch and rerun the user's script."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(_MOST_WORKERS, len(os.sched_getaffinity(0)))


def _processes(encoder: Encoder, count: int) -> Executor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker, (encoder,))


def _start_worker(encoder: Encoder) -> None:
    def follow_parent() -> None:
        """A worker has inherited the cache's lock, so it must not outlive a parent that is killed."""
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads do not survive a fork
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=follow_parent, daemon=True).start()
    gc.freeze()  # or each collection would walk, and so copy, all of the parent's objects
    _worker_encoders.append(encoder)


def _encode_in_worker(batch: Sequence[Pending]) -> EncodedBatch:
    return _worker_encoders[-1].encode(batch)

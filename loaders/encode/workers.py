"""Encodes batches on all cores, and gives the results in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack

from loaders.encode.examples import EncodedBatch, Encoder, Pending
from loaders.read.processes import count_workers, do_work, forked_pool, result_of
from loaders.read.schema import Conversation


def encode_all(encoder: Encoder, batches: Iterable[Sequence[Pending]]) -> Generator[EncodedBatch, None, None]:
    """Documents go to two threads: while one converts its batch, the other keeps the tokenizer's own threads busy.
    Chats are laid out in Python, so they need processes. The first batch is encoded here, as it may be the only one."""
    n_workers = count_workers()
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
                pools[has_chats] = forked_pool(encoder.encode, n_workers) if has_chats else ThreadPoolExecutor(2)
                stack.callback(pools[has_chats].shutdown, cancel_futures=True)
            encode: Callable[..., EncodedBatch] = do_work if has_chats else encoder.encode
            pending.append(pools[has_chats].submit(encode, batch))
            yield from _results(pending, 2 * n_workers if has_chats else 1)
        yield from _results(pending, 0)


def _results(pending: deque[Future[EncodedBatch]], n_left: int) -> Iterator[EncodedBatch]:
    while len(pending) > n_left:
        yield result_of(pending.popleft())

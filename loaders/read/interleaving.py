"""Reads a source's files or shards in turns."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from loaders.read.readers import Record
from runtime.batches import shuffled

_TURN_RECORDS = 16  # that a shard gives before the next one's turn

Reader = Callable[[int], Iterator[Record]]  # the records of a file or shard, from this one on


def interleaved_records(
    readers: Sequence[Reader], n_open: int, n_skipped: int, lengths: dict[int, int]
) -> Iterator[Record]:
    """The readers take turns, so that any prefix comes from many of them. `lengths` collects those of the readers
    that have ended. With it, the turns up to where an earlier process stopped are replayed without reading."""
    waiting = [shuffled(place, len(readers), seed=0) for place in range(len(readers))]
    turns = deque[int]()
    done = Counter[int]()
    opened = dict[int, Iterator[Record]]()
    while turns or waiting:
        reader = waiting.pop() if waiting and len(turns) < n_open else turns.popleft()
        n_records = min(_TURN_RECORDS, lengths[reader] - done[reader]) if reader in lengths else _TURN_RECORDS
        if n_records <= n_skipped:
            n_skipped -= n_records
        else:
            if reader not in opened:
                opened[reader] = readers[reader](done[reader])
            records = list(islice(opened[reader], _TURN_RECORDS))
            n_records = len(records)
            if n_records < _TURN_RECORDS:
                lengths[reader] = done[reader] + n_records
                del opened[reader]
            yield from records[n_skipped:]
            n_skipped = 0
        if n_records:
            done[reader] += n_records
            turns.append(reader)

"""Shares slow work among the ranks of a run, so that neither a stop signal nor one rank's failure loses the run."""

import time
from collections.abc import Callable

import core
from core import UserError
from evals.candidate import Advance, Result
from runtime.console import Interrupted

_SYNC_EVERY_S = 1.0


def share_among_ranks(run: core.Run, n_items: int, work: Callable[[range, Advance], list[Result]]) -> list[Result]:
    """Every rank must call it, and gets all results. Neighbouring items go to one rank, as they may share a context."""
    synced_at = time.monotonic()

    def advance(_n_more: int) -> None:
        nonlocal synced_at
        if time.monotonic() > synced_at + _SYNC_EVERY_S:
            _sync(run, is_done=False)
            synced_at = time.monotonic()

    results = []
    refusal = ""
    try:
        results = work(own_share(n_items), advance)
    except Interrupted:
        raise
    except UserError as error:  # A reward function may fail on one rank alone.
        refusal = str(error)
    while not _sync(run, is_done=True):
        pass
    gathered = core.all_gather_object((results, refusal))
    if refusals := [refusal for _, refusal in gathered if refusal]:
        run.fail(refusals[0])
    return [result for theirs, _ in gathered for result in theirs]


def own_share(n_items: int) -> range:
    start = n_items * core.rank() // core.world_size()
    stop = n_items * (core.rank() + 1) // core.world_size()
    return range(start, stop)


def _sync(run: core.Run, is_done: bool) -> bool:
    """Checks for a stop signal, which under `shard` takes all ranks. Returns whether no other rank needs this one."""
    run.check_signals()
    return all(core.all_gather_object(is_done)) if run.config.shard else True

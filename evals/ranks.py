"""Shares slow work among the ranks of a run, so that neither a stop signal nor one rank's failure loses the run."""

import time
from collections.abc import Callable

import core
from core import UserError
from evals.candidate import Advance, Result

_CONFER_EVERY_S = 1.0


def share_among_ranks(run: core.Run, n_items: int, work: Callable[[range, Advance], list[Result]]) -> list[Result]:
    """Every rank must call it, and gets all results. Neighbouring items go to one rank, as they may share a context."""
    conferred_at = time.monotonic()

    def advance(_n_more: int) -> None:
        nonlocal conferred_at
        if time.monotonic() > conferred_at + _CONFER_EVERY_S:
            _confer(run, is_done=False)
            conferred_at = time.monotonic()

    results, refusal = [], ""
    try:
        results = work(own_share(n_items), advance)
    except UserError as error:  # a reward function may fail on one rank alone
        if error.exit_code != 1:  # a stop signal
            raise
        refusal = str(error)
    while not _confer(run, is_done=True):
        pass
    gathered = core.all_gather_object((results, refusal))
    if refusals := [refusal for _, refusal in gathered if refusal]:
        if run.config.shard:  # otherwise rank 0 saves by itself, as the run ends
            run.checkpointer.emergency_save()
            if run.step:
                core.warn(f"the run failed, but is saved at step {run.step}: the same command resumes it.")
            core.all_gather_object(None)  # if a rank left sooner, torchrun would stop the one that writes
        raise UserError(refusals[0])
    return [result for theirs, _ in gathered for result in theirs]


def own_share(n_items: int) -> range:
    rank, n_ranks = core.rank(), core.world_size()
    return range(n_items * rank // n_ranks, n_items * (rank + 1) // n_ranks)


def _confer(run: core.Run, is_done: bool) -> bool:
    """Gives way to a stop signal, which under `shard` takes all ranks. Tells whether none needs this one still."""
    run.preemption.give_way(is_slow=True)
    return all(core.all_gather_object(is_done)) if run.config.shard else True

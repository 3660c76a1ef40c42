"""How ranks wait for each other and agree."""

import itertools
import time
from functools import partial

import core
from tests.helpers import lively_model, rows_with_targets, run_settings
from tests.processes import Job, at
from tests.runtime.helpers import FLAGS


def test_ranks_wait_for_each_other_as_long_as_they_are_told(tokens):
    job = Job("pretrain", 2, at("stepping", 2, partial(time.sleep, 4), ranks=[0]), timeout_min=0.05, **FLAGS)
    job.wait(1)
    assert "raise --timeout_min" in job.printed[1]


def main():
    """Rank 1's clock is slow, and it alone is told not to compile."""
    ticks = itertools.count(1)
    flags = {"max_steps": None, "time_limit_min": 1, "compile": [None, False][core.rank()]}
    settings, tick_s = run_settings(seq_len=128, global_tokens=256, **flags), [0.5, 0.01][core.rank()]
    with core.Run(lively_model(), None, rows_with_targets([9]), settings, clock=lambda: next(ticks) * tick_s) as run:
        for _ in run:
            run.train_step()
    print("ended at", run.step)


def test_ranks_whose_clocks_and_flags_differ_end_at_the_same_step():
    job = Job("tests.runtime.test_distributed", 2)
    job.wait()
    assert len({printed.splitlines()[-1] for printed in job.printed}) == 1

"""Each recipe survives kill -9, as docs/reliability.md promises. `make soak` runs many more cases."""

import itertools
import multiprocessing
import random
import time
from functools import partial
from pathlib import Path
from signal import SIGKILL

import pytest

from tests import processes
from tests.helpers import train
from tests.processes import Job
from tests.recipes.helpers import RECIPES, assert_same_run, reports

soak = pytest.mark.soak

PHASES = ["tokenizing", "stepping", "evaluating", "saving", "exporting"]
QUICK_KILLS = {("pretrain", 0), ("finetune_mix", 1), ("sft", 2), ("pretrain", 3), ("cpt", 4), ("sft", 8), ("cpt", 23)}
QUICK_KILLS |= {("dpo", 1), ("dpo", 22), ("grpo", 1), ("grpo", 21)}


def kill_at_random(job_with, seconds, phase, rng):
    """Kills all ranks at a random moment within a random call of the phase. Returns where rank 0 really was."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    job, call = job_with(partial(processes.journal, writer)), rng.randrange(len(seconds[phase]))
    writer.close()
    heard = reports(reader)
    if next(itertools.islice(filter(phase.__eq__, filter(None, heard)), call, None), None):
        time.sleep(rng.random() * seconds[phase][call])
        job.send(SIGKILL)
    last = [phase, *heard][-1]
    job.wait(None)
    return job.processes[0].exitcode == -SIGKILL and (last or "between those")


@pytest.mark.parametrize(
    ("recipe", "seed"),
    [pytest.param(r, n, marks=[] if (r, n) in QUICK_KILLS else soak) for r in RECIPES for n in range(25)],
)
def test_a_run_killed_at_random_ends_as_if_whole(flags_of, whole, recipe, seed, record_property):
    ranks, rng = 1 + (seed >= 17), random.Random(f"{recipe} {seed}")
    extra = {"dropout": 0.1} if recipe == "pretrain" else {"lora_rank": 2} if 5 <= seed < 10 else {}
    changes = extra | ({"shard": True} if seed >= 21 else {})
    expected, flags = whole(recipe, ranks, **changes), flags_of[recipe] | changes
    first = PHASES[seed % 5] if PHASES[seed % 5] in expected.seconds else "saving"
    for phase in (first, rng.choice(PHASES[1:4])):  # the resumed run is killed too, if it gets that far
        if place := kill_at_random(partial(Job, recipe, ranks, **flags), expected.seconds, phase, rng):
            record_property(f"kills while {place}", 1)
    Job(recipe, ranks, **flags).wait()
    assert_same_run(expected.out)
    record_property("killed runs that ended bit for bit", 1)


def test_what_a_killed_run_left_half_written_is_cleared_and_nothing_else(tokens):
    train(tokens, max_steps=2)
    before = {*Path("out").iterdir(), Path("out/notes.tmp")}
    for name in (
        "best.pt.tmp",
        "step_7.pt.tmp",
        ".step-000007.tmp/a",
        ".step-000003.old/a",
        "notes.tmp",
        "previous.pt",
    ):
        Path("out", name).parent.mkdir(exist_ok=True)
        Path("out", name).touch()
    train(tokens, max_steps=2)
    assert set(Path("out").iterdir()) == before

"""Each recipe saves on a signal, as docs/reliability.md promises. `make soak` runs more cases."""

import signal
import sys
import time
from functools import partial
from pathlib import Path
from signal import SIGINT, SIGTERM

import pytest

import core
from bench.patching import patch_everywhere
from tests.helpers import load, train
from tests.processes import Job, at, ctrl_c_twice, impatient, signalled, slow_passes, stuck, written
from tests.recipes.helpers import FOLDERS, RECIPES, assert_same_run, here

soak = pytest.mark.soak


@pytest.mark.parametrize(
    ("recipe", "number", "ranks", "signalled_ranks"),
    [
        pytest.param(recipe, number, ranks, chosen, marks=[] if place == RECIPES.index(recipe) else soak)
        for recipe in RECIPES
        for place, (number, ranks, chosen) in enumerate(
            [(SIGINT, 2, [1]), (SIGTERM, 1, [0]), (SIGINT, 1, [0]), (SIGTERM, 2, [0, 1]), (SIGINT, 2, [0])]
        )
    ],
)
def test_a_signal_ends_the_step_and_saves_once(flags_of, whole, recipe, number, ranks, signalled_ranks):
    plant = at("stepping", 2, signalled(number), ranks=signalled_ranks)
    printed = Job(recipe, ranks, plant, **flags_of[recipe]).wait(128 + number)
    assert "Stopped and saved at step 2. Run the same command to resume." in printed
    assert (load()["step"], Path("out/previous.pt").exists()) == (2, False)
    Job(recipe, ranks, **flags_of[recipe]).wait()
    assert_same_run(whole(recipe, ranks).out, but=FOLDERS)


@pytest.mark.parametrize(
    ("recipe", "place", "call", "step"),
    [
        ("sft", "stepping", 6, 5),
        ("cpt", "stepping", 3, 2),
        ("pretrain", "evaluating", 3, 12),
        ("finetune_mix", "evaluating", 6, 5),
    ],
)
def test_a_step_or_evaluation_that_outlasts_the_grace_period_is_not_waited_for(
    flags_of, whole, recipe, place, call, step
):
    plant = at(place, call, impatient, signalled(SIGTERM), stuck)
    assert f"Stopped and saved at step {step}." in Job(recipe, 1, plant, **flags_of[recipe]).wait(128 + SIGTERM)
    here(recipe, flags_of[recipe])
    assert_same_run(whole(recipe).out)


@pytest.mark.parametrize(("shard", "codes"), [(False, (143, 1)), (True, (143, 143))])
def test_several_ranks_save_in_the_middle_of_a_long_step(flags_of, whole, shard, codes):
    changes = {"shard": shard, "batch_size": 1, "eval_every": 0}
    flags = flags_of["pretrain"] | changes
    Job("pretrain", 2, partial(slow_passes, signal_in=3 * 4 + 2), **flags).wait(*codes)
    assert load()["step"] == 4
    Job("pretrain", 2, **flags).wait()
    assert_same_run(whole("pretrain", 2, **changes).out)


def test_a_signal_in_the_last_step_lets_the_run_finish_and_still_stops_a_chain_of_commands(flags_of, whole):
    assert "Finished" in Job("pretrain", 1, at("stepping", 12, signalled(SIGINT)), **flags_of["pretrain"]).wait(130)
    assert_same_run(whole("pretrain").out)


def test_a_second_ctrl_c_exits_at_once(flags_of):
    Job("pretrain", 1, at("stepping", 5, written, ctrl_c_twice, stuck), **flags_of["pretrain"]).wait(130)
    assert load()["step"] == 3


def test_a_notebook_gets_an_error_and_its_own_signal_handlers_back(tokens, monkeypatch):
    patch_everywhere("GRACE_S", 0.05, monkeypatch.setattr)
    monkeypatch.setitem(sys.modules, "ipykernel", core)
    handler, plain = signal.getsignal(SIGINT), core.Run.evaluate

    def endless(*_):
        signal.raise_signal(SIGINT)
        for _ in range(3000):
            time.sleep(0.01)

    monkeypatch.setattr(core.Run, "evaluate", endless)
    with pytest.raises(core.UserError, match="saved at step 2"):
        train(tokens, max_steps=2)
    assert signal.getsignal(SIGINT) == handler
    monkeypatch.setattr(core.Run, "evaluate", plain)
    assert [bool(row["val_loss"]) for row in train(tokens, max_steps=2)] == [False, True]

"""The budgets, the time limit and the learning rate's schedule."""

import math
import re
from functools import partial

import pytest

import core
from runtime.saving import Checkpointer
from tests.helpers import TINY, column, load, train
from tests.processes import Job, skewed_clocks


@pytest.mark.parametrize(
    ("budget", "steps", "rows"),
    [
        ({"max_steps": 3}, 3, 24),
        ({"tokens": 300}, 3, 24),
        ({"epochs": 1}, 9, 69),
        ({"epochs": 5, "max_steps": 2}, 2, 16),
        ({}, 138, 16 * 69),
        ({"max_steps": 40}, 40, 320),
        ({"max_steps": 2, "batch_size": 3}, 2, 12),
        ({"max_steps": 2, "batch_size": 2, "grad_accum_steps": 7}, 2, 28),
    ],
)
def test_the_first_budget_reached_ends_the_run_with_an_evaluation(tokens, budget, steps, rows):
    last = train(tokens, **budget)[-1]
    assert (int(last["iter"]), int(last["tokens"]), load("out/best.pt")["step"]) == (steps, rows * 16, steps)


@pytest.mark.parametrize(
    ("schedule", "height"),
    [
        ("constant", lambda _: 1),
        ("cosine", lambda x: math.cos(x * math.pi / 2) ** 2),
        ("wsd", lambda x: min(1, (1 - x) / 0.7)),
    ],
)
def test_schedules(tokens, schedule, height):
    log = train(tokens, max_steps=12, warmup_steps=2, lr=0.01, min_lr=0.002, schedule=schedule)
    expected = [0.005, 0.01, *(0.002 + 0.008 * height(step / 10) for step in range(10))]
    assert column(log, "lr") == pytest.approx(expected, rel=1e-4)


@pytest.fixture
def clock(monkeypatch):
    """A clock on which a pass takes 1 s, an evaluation 5 s and a write 2 s."""
    now = [0.0]
    for owner, name, seconds in (
        (core.GradientStep, "forward_backward", 1),
        (core.Run, "evaluate", 5),
        (Checkpointer, "_save", 2),
    ):

        def slow(*args, plain=getattr(owner, name), seconds=seconds, **kwargs):  # noqa: B008
            now[0] += seconds
            return plain(*args, **kwargs)

        monkeypatch.setattr(owner, name, slow)
    monkeypatch.setattr(core, "Run", partial(core.Run, clock=lambda: now[0]))
    return now


@pytest.mark.parametrize("eval_every", [0, 1, 7])
def test_a_time_limit_decays_the_rate_and_includes_the_last_save(tokens, clock, eval_every):
    log = train(tokens, time_limit_min=3, epochs=1000, eval_every=eval_every, lr=0.01)
    assert 160 < clock[0] <= 180
    assert column(log, "lr")[0] == 0.01
    assert column(log, "lr")[-1] < 0.001
    assert log[-1]["val_loss"]


def test_under_a_time_limit_all_ranks_follow_the_first_ones_clock(tokens):
    job = Job("pretrain", 2, skewed_clocks, data=tokens, vocab_size=64, time_limit_min=1, lr=0.01, **TINY)
    job.wait()
    first, second = (re.findall(r"rate (\S+)", printed) for printed in job.printed)
    assert first == second
    assert float(first[0]) == 0.01 > 5 * float(first[-1])


def test_one_stalled_step_does_not_end_a_timed_run(tokens, clock, monkeypatch):
    plain = core.GradientStep.forward_backward

    def stalling(*arguments, **options):
        clock[0] += 40 * (30 < clock[0] < 31.5)
        return plain(*arguments, **options)

    monkeypatch.setattr(core.GradientStep, "forward_backward", stalling)
    assert 50 < len(train(tokens, time_limit_min=2)) < 60


@pytest.mark.parametrize("stalled", [1, 2, 4, 7])
def test_after_a_stalled_evaluation_a_timed_run_uses_its_time_and_decays(tokens, clock, monkeypatch, stalled):
    plain, calls = core.Run.func.evaluate, []

    def stalling(*arguments):
        calls.append(clock[0])
        clock[0] += 100 * (len(calls) == stalled)
        return plain(*arguments)

    monkeypatch.setattr(core.Run.func, "evaluate", stalling)
    log = train(tokens, time_limit_min=5, epochs=1000, early_decay=False, eval_every=30, lr=0.01)
    assert 275 < clock[0] <= max(300, calls[stalled - 1] + 100 + 40)  # ten steps more, if the stall crossed the limit
    assert column(log, "lr")[-1] < 0.001
    assert log[-1]["val_loss"]


def test_a_stall_longer_than_the_limit_still_ends_in_a_decay(tokens, clock, monkeypatch):
    plain, stalls = core.Run.func.evaluate, iter([200])
    monkeypatch.setattr(core.Run.func, "evaluate", lambda *a: clock.append(clock.pop() + next(stalls, 0)) or plain(*a))
    assert column(train(tokens, time_limit_min=3, lr=0.01), "lr")[-1] < 0.001


def test_steps_that_are_slow_bring_no_overtime(tokens, clock):
    train(tokens, time_limit_min=0.15, lr=0.01)
    assert load()["step"] <= 2


def test_the_default_warm_up_fits_a_short_time_limit(tokens, clock):
    assert max(column(train(tokens, time_limit_min=1.5, optimizer="adamw", lr=0.01), "lr")) == 0.01


def test_the_clock_carries_over_to_a_resumed_run(tokens, clock, capsys):
    steps = len(train(tokens, time_limit_min=1))
    assert len(train(tokens, time_limit_min=1)) == steps
    assert "is finished" in capsys.readouterr().out
    assert len(train(tokens, time_limit_min=2)) > steps
    assert 100 < clock[0] <= 125


def test_patience_counts_after_warm_up_and_carries_over(tokens, monkeypatch):
    monkeypatch.setattr(core.Run, "evaluate", lambda self, _: {"val_loss": float(self.step)})
    flags = {"eval_every": 1, "warmup_steps": 5, "patience": 3}
    assert len(train(tokens, max_steps=7, **flags)) == 7
    assert len(train(tokens, max_steps=50, **flags)) == 8
    assert load("out/best.pt")["step"] == 1

"""The parts of a run, each without a `Run` and on a clock that the test moves."""

import dataclasses
import itertools
import math
import signal
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import core
from tests.helpers import (
    column,
    lively_model,
    load,
    optimizer_for,
    read_log,
    rows_with_targets,
    run_settings,
    train_config,
)
from tests.processes import Job


def test_every_setting_without_a_value_is_named_before_anything_is_written():
    settings = run_settings(seq_len=128, lr=None)
    del settings.log_every
    with pytest.raises(core.UserError, match=r"no value: global_tokens, lr, log_every\."):
        core.Run(lively_model(), None, rows_with_targets([9]), settings)
    assert not Path("out").exists()


def test_a_recipe_that_leaves_eval_tokens_open_is_evaluated_and_sees_what_was_derived():
    rows, settings = rows_with_targets([9]), run_settings(seq_len=128, global_tokens=300, eval_tokens=None)
    with core.Run(lively_model(), None, rows, settings) as run:
        assert run.evaluate(rows)["val_loss"] > 0
    assert (settings.global_tokens, settings.batch_size, settings.compile) == (256, 2, False)
    with pytest.raises(dataclasses.FrozenInstanceError):
        run.config.lr = 1


def test_a_setting_that_changes_during_a_run_is_reported(capsys):
    settings = run_settings(seq_len=128, global_tokens=128, max_steps=3)
    with core.Run(lively_model(), None, rows_with_targets([9]), settings) as run:
        for _ in run:
            run.train_step()
            settings.lr, settings.eval_every = 0.5, 7  # the second is the recipe's own affair
    assert capsys.readouterr().err.count("changing lr has no effect") == 1


@given(
    st.integers(1, 5), st.integers(1, 4), st.integers(1, 40), st.integers(1, 9), st.integers(1, 30),
    st.none() | st.integers(1, 3), st.floats(0.1, 2),
)  # fmt: skip
def test_a_plan_gives_each_row_to_one_rank_in_whole_groups(n_ranks, group, step_rows, fit, n_groups, batch, epochs):
    flags = {"seq_len": 2, "global_tokens": 2 * step_rows, "batch_size": batch and batch * group, "max_steps": None}
    config = dataclasses.replace(train_config(epochs=epochs, **flags), rows_per_group=group)
    plan = core.plan_batches(config, n_groups * group, n_ranks, fit, core.TrainState())
    assert batch or plan.batch_size <= max(fit, group)
    rows, seen = [core.Row([n, n], [n, n]) for n in range(plan.row_limit)], []
    for step in range(plan.steps):
        counts = set()
        for rank in range(n_ranks):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("RANK", str(rank))
                patch.setenv("WORLD_SIZE", str(n_ranks))
                numbers = plan.rows_from(step * plan.step_rows)
                batches = list(core.micro_batches(rows, numbers, plan, torch.device("cpu"), pad=False))
            counts.add(len(batches))
            seen += [g for b in batches if not b.is_filler for g in b.inputs[:, 0].view(-1, group).tolist()]
        assert len(counts) == 1
        assert 1 <= max(counts) <= plan.grad_accum_steps
    assert sorted(seen) == [
        list(range(n * group, (n + 1) * group)) for n in range(math.ceil(round(epochs * n_groups, 6)))
    ]


class Parts:
    def __init__(self, **flags):
        self.now, self.state, self.model = 0.0, core.TrainState(), lively_model()
        self.config = train_config(max_steps=100, **flags)
        self.schedule = core.Schedule(self.config, core.plan_batches(self.config, 999, 1, 1, self.state), self.state)
        self.timer = core.Timer(self.state, lambda: self.now)
        self.metrics = core.MetricsLogger(self.config, self.timer)
        self.parallel = core.ParallelModel(self.model, core.cross_entropy, self.config)

    def checkpointer(self):
        checkpointer = core.Checkpointer(core.RunFolder(self.config, {}), self.parallel, None, self.metrics, {}, False)
        checkpointer.start(optimizer_for(self.model), checkpointer.open(), self.schedule)
        return checkpointer


def test_the_engine_halves_the_loss_scale_on_overflow_and_doubles_it_later():
    parts = Parts(dtype="float16")
    engine, state = core.Engine(parts.parallel, parts.schedule.plan, parts.state), parts.state
    state.loss_scale = 64
    engine.update_state({"skipped": True, "loss": 1.0, "count": 9})
    assert (state.loss_scale, state.bad_steps) == (32, 0)
    engine.update_state({"skipped": True, "loss": math.nan, "count": 9})
    assert (state.loss_scale, state.bad_steps) == (32, 1)
    state.step = 999
    engine.update_state({"skipped": False, "loss": 1.0, "count": 9})
    assert (state.loss_scale, state.bad_steps) == (64, 0)


@pytest.mark.parametrize(("save_s", "interval"), [(1, 120), (10, 500), (99, 1800)])
def test_the_checkpointer_saves_by_the_clock_in_a_fiftieth_of_the_time(save_s, interval):
    parts = Parts()
    checkpointer, parts.now = parts.checkpointer(), save_s
    checkpointer.save_last()
    for seconds, expected in ((interval - 1, False), (interval + 1, True)):
        parts.now = save_s + seconds
        checkpointer.update_state(checkpointer.control_flags())
        assert checkpointer.is_due == expected
    checkpointer.close()


def test_the_checkpointer_saves_a_whole_update_and_never_half_of_one():
    parts = Parts()
    checkpointer = parts.checkpointer()
    with checkpointer.deferred():
        parts.state.step = 1
    checkpointer.emergency_save()
    with checkpointer.deferred():
        parts.state.step = 2
    with pytest.raises(KeyError), checkpointer.deferred():
        raise KeyError
    checkpointer.emergency_save()
    checkpointer.close()
    resumed = Parts()
    resumed.checkpointer().close()
    assert (load()["step"], resumed.state.step, resumed.state.is_midway) == (1, 1, True)


def test_preemption_notes_a_signal_and_rescues_the_run_if_the_step_does_not_end(monkeypatch):
    monkeypatch.setattr(core, "GRACE_S", 0.2)
    checkpointer = Mock(config=train_config(), state=core.TrainState(step=7), lock=threading.RLock(), unsaved=None)
    preemption = core.Preemption(checkpointer, clock=lambda: 0.0)
    with pytest.raises(core.UserError, match="Stopped and saved at step 7"), preemption.signals_caught():
        signal.raise_signal(signal.SIGTERM)
        assert [name for name, is_set in preemption.control_flags().items() if is_set] == ["SIGTERM"]
        for _ in range(3000):
            threading.Event().wait(0.01)
    assert checkpointer.emergency_save.call_count == 1


def test_metrics_are_means_and_are_timed_by_the_given_clock(capsys):
    parts, stats = Parts(), {"skipped": False, "loss": 2.0, "grad_norm": 1.0, "count": 4, "train/margin": 1.0}
    parts.now, parts.state.step, parts.state.step_s = 12.5, 10, 2.0
    parts.metrics.log_step(stats, 0.01, 640, parts.schedule, is_due=True)
    Path("out").mkdir()
    parts.metrics.flush()
    assert [column(read_log(), name) for name in ("elapsed_s", "train/margin")] == [[12.5], [0.25]]
    assert "step 10/100  loss 2.0000  640 tok/s  ETA 0:03:00  lr 1.00e-02  train/margin 0.25" in capsys.readouterr().out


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
    job = Job("tests.test_parts", 2)
    job.wait()
    assert len({printed.splitlines()[-1] for printed in job.printed}) == 1


def test_no_thread_outlives_a_run(monkeypatch):
    """One that held the last reference to a tensor as Python exits would abort the process."""
    plain, before = threading.Thread.run, set(threading.enumerate())
    monkeypatch.setattr(
        threading.Thread, "run", lambda thread: plain(thread) or threading.Event().wait(0.2 * thread.daemon)
    )
    with core.Run(lively_model(), None, rows_with_targets([9]), run_settings(seq_len=128, global_tokens=128)) as run:
        for _ in run:
            run.train_step()
    assert set(threading.enumerate()) <= before

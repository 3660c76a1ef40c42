"""The step, the budgets and the schedule."""

import json
import math
import os
import re
from functools import partial
from pathlib import Path

import pytest
import torch

import core
from tests import gradient_probe
from tests.helpers import (
    TINY,
    assert_same_weights,
    column,
    lively_model,
    load,
    read_log,
    rows_with_targets,
    run_settings,
    train,
    train_config,
)
from tests.processes import Job, no_cxx, scalar_kernels, skewed_clocks
from tests.shard_probe import with_compiler


def plain_gradient():
    model, batch = lively_model(), core.Batch.of(rows_with_targets(gradient_probe.COUNTS))
    model(batch.inputs, batch.targets)[1].backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize(
    "flags", [{"batch_size": 8}, {"batch_size": 2}, {"batch_size": 1, "activation_checkpointing": 1}]
)
def test_the_gradient_is_the_mean_over_all_targets_however_they_are_batched(flags):
    gradient_probe.main(**flags)
    torch.testing.assert_close(load("gradient.pt"), plain_gradient(), atol=1e-5, rtol=0)


def test_the_gradient_is_the_same_on_two_ranks_of_which_one_has_no_targets():
    Job("tests.gradient_probe", 2, batch_size=2).wait()
    torch.testing.assert_close(load("gradient.pt"), plain_gradient(), atol=1e-5, rtol=0)


def test_float16_gradients_are_unscaled_before_clipping():
    gradient_probe.main(dtype="float16", grad_clip=0.5, max_steps=12, log_every=1)
    assert torch.nn.utils.get_total_norm(load("gradient.pt").values()).item() == pytest.approx(0.5, rel=1e-3)
    expected = torch.nn.utils.get_total_norm(plain_gradient().values()).item()
    assert column(read_log(), "grad_norm")[-1] == pytest.approx(expected, rel=0.02)


def test_the_loss_scale_keeps_small_float16_gradients_from_vanishing():
    model, batch = lively_model(vocab_size=2000), core.Batch.of(rows_with_targets([16], seq_len=16))
    model.norm.weight.data *= 3  # sharp predictions: most probabilities are below what float16 holds
    config, state, n_zeros = train_config(dtype="float16", seq_len=16, global_tokens=16), core.TrainState(), []
    plan = core.plan_batches(config, 1, 1, 1, state)
    engine = core.Engine(core.ParallelModel(model, core.cross_entropy, config), plan, state)
    for scale in (1.0, 256.0):
        model.zero_grad()
        state.loss_scale = scale * plan.global_tokens
        engine.forward_backward([batch])
        n_zeros.append(int((model.head.grad == 0).sum()))
    assert n_zeros[1] < n_zeros[0] / 10


def test_a_step_with_no_targets_changes_nothing_and_empty_validation_is_an_error():
    model, rows = lively_model(), rows_with_targets([0, 0])
    with core.Run(model, None, rows, run_settings(seq_len=128, global_tokens=256)) as training:
        for _ in training:
            training.train_step()
        with pytest.raises(core.UserError, match="no targets"):
            training.evaluate(rows)
    torch.testing.assert_close(model.state_dict(), lively_model().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize("prime", [True, False])
def test_training_approaches_the_entropy_of_the_data(tokens, optimizer, prime):
    log = train(tokens, max_steps=60, optimizer=optimizer, lr=4e-3, prime=prime)
    assert prime or float(log[0]["train_loss"]) == pytest.approx(math.log(64), abs=0.01)
    assert math.log(2) - 0.05 < float(log[-1]["val_loss"]) < 1.0
    assert list(log[0])[:5] == ["iter", "train_loss", "val_loss", "lr", "elapsed_s"]
    assert json.loads(Path("out/settings.json").read_text())["n_kv_head"] == 2


def test_two_ranks_give_the_loss_curve_of_one_process(tokens):
    flags = {"epochs": 1.5, "eval_every": 4, "vocab_size": 64}  # the last step and the validation set are uneven
    alone = train(tokens, **flags)
    Job("pretrain", 2, data=tokens, out="two", batch_size=2, **TINY, **flags).wait()
    for name in ("train_loss", "val_loss", "lr", "tokens"):
        assert column(read_log("two"), name) == pytest.approx(column(alone, name), abs=1e-4)


def test_five_rows_and_one_validation_row_on_two_ranks_under_a_time_limit(tokens):
    os.truncate(tokens / "train.bin", 2 * 81)
    os.truncate(tokens / "val.bin", 2 * 17)
    flags = {"epochs": 1, "vocab_size": 64, "schedule": "constant", "time_limit_min": 10}
    alone = train(tokens, global_tokens=64, **flags)
    Job("pretrain", 2, data=tokens, out="two", **TINY | {"global_tokens": 64}, **flags).wait()
    assert column(read_log("two"), "val_loss") == pytest.approx(column(alone, "val_loss"), abs=1e-4)


@pytest.mark.parametrize(
    ("budget", "steps", "rows"),
    [
        ({"max_steps": 3}, 3, 24),
        ({"tokens": 300}, 3, 24),
        ({"epochs": 1}, 9, 69),
        ({"epochs": 5, "max_steps": 2}, 2, 16),
        ({}, 35, 276),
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
        (core.Engine, "forward_backward", 1),
        (core.Run, "evaluate", 5),
        (core.Checkpointer, "save", 2),
    ):

        def slow(*args, plain=getattr(owner, name), seconds=seconds, **kwargs):  # noqa: B008
            now[0] += seconds
            return plain(*args, **kwargs)

        monkeypatch.setattr(owner, name, slow)
    monkeypatch.setattr(core, "Run", partial(core.Run, clock=lambda: now[0]))
    return now


@pytest.mark.parametrize("eval_every", [0, 1, 7])
def test_a_time_limit_decays_the_rate_and_includes_the_last_save(tokens, clock, eval_every):
    log = train(tokens, time_limit_min=3, eval_every=eval_every, lr=0.01)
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


def test_every_evaluation_reads_the_same_rows(tokens):
    losses = column(train(tokens, max_steps=3, eval_every=1, eval_tokens=32, lr=1e-12), "val_loss")
    assert losses == [losses[0]] * 3


def test_one_stalled_step_does_not_end_a_timed_run(tokens, clock, monkeypatch):
    plain = core.Engine.forward_backward

    def stalling(*arguments, **options):
        clock[0] += 40 * (30 < clock[0] < 31.5)
        return plain(*arguments, **options)

    monkeypatch.setattr(core.Engine, "forward_backward", stalling)
    assert 50 < len(train(tokens, time_limit_min=2)) < 60


@pytest.mark.parametrize("stalled", [1, 2, 4, 7])
def test_after_a_stalled_evaluation_a_timed_run_uses_its_time_and_decays(tokens, clock, monkeypatch, stalled):
    plain, calls = core.Run.func.evaluate, []

    def stalling(*arguments):
        calls.append(clock[0])
        clock[0] += 100 * (len(calls) == stalled)
        return plain(*arguments)

    monkeypatch.setattr(core.Run.func, "evaluate", stalling)
    log = train(tokens, time_limit_min=5, eval_every=30, lr=0.01)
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


def test_a_few_long_epochs_each_end_in_an_evaluation_and_samples(text, capsys):
    log = train(text, epochs=2, global_tokens=512, sample_every=1000)
    evaluated = [row["iter"] for row in log if row["val_loss"]]
    assert evaluated == [str(math.ceil(len(log) / 2)), str(len(log))]
    assert capsys.readouterr().out.count("sample at step") == 2


def test_sampling_evaluating_and_saving_do_not_disturb_training(text):
    train(text, max_steps=6, dropout=0.1, out="quiet", sample_every=0, dtype="bfloat16")
    train(text, max_steps=6, dropout=0.1, sample_every=1, eval_every=1, save_every=1, keep_every=3, dtype="bfloat16")
    assert_same_weights("quiet/last.pt", "out/last.pt")
    assert [load(path)["step"] for path in sorted(Path("out").glob("step_*.pt"))] == [3, 6]


def test_activation_checkpointing_recomputes_the_same_dropout(tokens, monkeypatch):
    train(tokens, max_steps=3, dropout=0.2, out="plain")
    mlp = type(lively_model().layers[0].mlp)
    calls, plain = [], mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: calls.append(self.training) or plain(self, x))
    train(tokens, max_steps=3, dropout=0.2, activation_checkpointing=True)
    assert_same_weights("plain/last.pt", "out/last.pt")
    assert sum(calls) == 2 * 3 * 2


@pytest.mark.parametrize(
    ("ranks", "plant"),
    [
        pytest.param(1, scalar_kernels, id="inductor", marks=pytest.mark.long),
        pytest.param(2, with_compiler("sound"), id="ddp"),
        pytest.param(2, None, id="inductor-ddp", marks=pytest.mark.soak),
    ],
)
def test_a_compiled_run_gives_the_eager_losses_and_plain_names(tokens, ranks, plant):
    eager = train(tokens, max_steps=4)
    job = Job("pretrain", ranks, plant, data=tokens, out="fast", compile=True, max_steps=4, vocab_size=64, **TINY)
    job.wait(timeout=300)
    assert "compile failed" not in "".join(job.printed)
    assert column(read_log("fast"), "train_loss") == pytest.approx(column(eager, "train_loss"), abs=1e-4)
    saved = load("fast/best.pt")
    core.get_model(saved["config"]).load_state_dict(saved["model"], strict=True)


def test_with_no_compiler_there_is_one_warning_and_then_eager(tokens, tmp_path, monkeypatch):
    train(tokens, max_steps=2, out="eager")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    printed = Job("pretrain", 1, no_cxx, data=tokens, compile=True, max_steps=2, vocab_size=64, **TINY).wait()
    assert printed.count("torch.compile failed") == 1
    assert "Traceback" not in printed
    assert_same_weights("eager/last.pt", "out/last.pt")


def test_running_out_of_memory_names_the_settings(tokens, monkeypatch):
    monkeypatch.setattr(core.Transformer, "hidden", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(core.UserError, match=r"--batch_size.*--activation_checkpointing"):
        train(tokens)


def test_a_notebook_gets_a_progress_bar(tokens, monkeypatch, capsys):
    monkeypatch.setitem(core.sys.modules, "ipykernel", core)
    train(tokens, max_steps=2, prime=False)
    assert "\r[######------] step 1/2  loss 4.1" in capsys.readouterr().out

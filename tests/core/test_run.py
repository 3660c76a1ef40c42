"""A `Run` trains, evaluates and ends."""

import json
import math
import os
import shutil
import threading
from pathlib import Path

import pytest

import core
import cpt
from tests.helpers import (
    CPU,
    TINY,
    assert_same_weights,
    column,
    lively_model,
    load,
    prose,
    read_log,
    rows_with_targets,
    run_settings,
    train,
    write_jsonl,
)
from tests.processes import Job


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


def test_every_evaluation_reads_the_same_rows(tokens):
    losses = column(train(tokens, max_steps=3, eval_every=1, eval_tokens=32, lr=1e-12), "val_loss")
    assert losses == [losses[0]] * 3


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


def test_a_budget_below_the_present_step_ends_in_an_evaluation_and_a_best_pt(tokens, capsys):
    train(tokens, max_steps=9, keep_every=6, keep_optimizer=True, out="trunk")
    Path("out").mkdir()
    shutil.copy("trunk/step_6.pt", "out/last.pt")
    assert train(tokens, max_steps=4)[-1]["val_loss"]
    assert load("out/best.pt")["step"] == 6
    train(tokens, max_steps=4)
    assert "is finished" in capsys.readouterr().out


def test_before_and_after_are_of_the_same_data(base, capsys):
    for name, seed in (("a", 1), ("b", 2)):
        write_jsonl(f"corpus/{name}/a.jsonl", [{"text": text} for text in prose(60, seed).split("\n\n")])
    flags = CPU | {"base": base, "data": "corpus", "seq_len": 32, "global_tokens": 64, "lr": 1e-12, "eval_every": 1}
    for steps, (replay, phrase, eval_tokens) in enumerate([("a", "mat", 64), ("b", "cat", 64), ("b", "cat", 32)], 1):
        Path("probes.csv").write_text(f"year,sentence,phrase\n2020,the cat sat on the mat,{phrase}\n")
        cpt.main(max_steps=2 * steps, replay_sources=replay, probes="probes.csv", eval_tokens=eval_tokens, **flags)
        before, table = capsys.readouterr().out.split("before     after\n")
        assert [float(line.split("(")[1][:-1]) for line in table.splitlines()[:6]] == [0] * 6  # no weight has moved
    assert "so `before` is step 5" in before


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


@pytest.mark.parametrize(("name", "step"), [("val_loss", 1), ("val_bpb", 1), ("val_loss/plays", 1), ("reward", 2)])
def test_best_pt_has_the_lowest_of_any_loss_and_the_highest_of_any_score(name, step):
    settings = run_settings(seq_len=128, global_tokens=128, max_steps=2)
    with core.Run(lively_model(), None, rows_with_targets([9]), settings) as run:
        for number in run:
            run.train_step()
            run.record({name: number}, best_by=name)
    assert load("out/best.pt")["step"] == step

"""Each benchmark's quick mode, for correctness alone: no test looks at a time."""

import inspect
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import core
from bench import (
    ablations,
    breakdown,
    cleaning,
    copies,
    decoding,
    encoding,
    generation,
    harness,
    host,
    memory,
    reinforcement,
    scale,
    scarce_data,
    throughput,
    time_to_loss,
)
from bench.baseline import Baseline, Tuning
from bench.documents import word_f1
from bench.harness import timed_python
from runtime.optim import MuonAdamW
from runtime.saving import Checkpointer
from tests.helpers import CPU, ROOT, documents, hf_folder, prose, rows_with_targets, run_settings, write_jsonl
from tests.processes import forked
from tools import prepare


@pytest.fixture
def corpus(tmp_path, capsys):
    (tmp_path / "prose.txt").write_text(prose(2000), encoding="utf-8")
    prepare.main(data=tmp_path / "prose.txt", out=tmp_path / "corpus", vocab_size=300)
    capsys.readouterr()
    return tmp_path / "corpus"


@pytest.fixture(autouse=True)
def _contestants_are_forked(monkeypatch):
    def untimed(*arguments):
        return 1.0, forked([sys.executable, *arguments], cwd=ROOT).stdout

    for module in (harness, breakdown, time_to_loss):
        monkeypatch.setattr(module, "timed_python", untimed)


def table(printed):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in printed.splitlines() if line.startswith("| ")]


def test_a_contestant_gets_a_new_interpreter_and_its_failure_is_shown():
    assert timed_python("-c", "import sys; print('torch' in sys.modules)")[1] == "False\n"
    with pytest.raises(core.UserError, match="ZeroDivisionError"):
        timed_python("-c", "1 / 0")


def test_the_baseline_learns_and_is_scored_on_the_same_targets_as_ours():
    shape = core.ModelConfig.of({"vocab_size": 64, "seq_len": 128, "n_layer": 1, "n_head": 2, "n_embd": 32})
    baseline, rows = Baseline(shape, run_settings(), tricks=False), rows_with_targets([128, 40])
    losses = [loss.item() for loss in baseline.train(rows, 20, Tuning(lr=0.01, rows=2), batch_size=1)]
    assert losses[0] == pytest.approx(np.log(64), abs=0.05)
    assert losses[-1] < losses[0] - 1
    weights = {name.removeprefix("model."): weight for name, weight in baseline.model.state_dict().items()}
    ours = core.Transformer(replace(shape, qk_norm=False), weights)
    with torch.no_grad():
        assert baseline.evaluate(rows, 2) == pytest.approx(ours.loss(core.Batch.of(rows)).item() / 168, abs=1e-4)


def test_the_race_ends_with_the_first_budget_that_reaches_the_baseline(corpus, capsys):
    time_to_loss.main(data=corpus, size="1m", quick=True, **CPU)
    _, theirs, *ours = table(capsys.readouterr().out)
    assert [float(row[3]) <= float(theirs[3]) for row in ours] == [False] * (len(ours) - 1) + [True]


def test_a_prepared_folder_decides_the_vocabulary_of_the_race(corpus, monkeypatch):
    shapes = []
    monkeypatch.setattr(time_to_loss, "_race", lambda settings: shapes.append(time_to_loss._shape(settings)))
    time_to_loss.main(data=corpus, **CPU)
    assert shapes[0]["vocab_size"] == 320  # its 300 ids, padded


def test_ablations_take_a_default_away(corpus, capsys):
    ablations.main(data=corpus, quick=True, device="cpu")
    _, plain, unprimed = table(capsys.readouterr().out)
    assert float(unprimed[2]) == pytest.approx(float(unprimed[1]) - float(plain[1]), abs=0.002)
    assert float(unprimed[2]) > 1


def test_scarce_data_scores_each_character_once_and_a_change_reaches_the_run(capsys):
    model = hf_folder("hf", "llama", max_position_embeddings=512)
    with torch.no_grad():
        model.lm_head.weight.zero_()
    model.save_pretrained("hf")
    digits = "0123456789" * 60  # Each is a token, and all 300 ids are equally likely.
    assert scarce_data.total_nats(Path("hf"), digits) == pytest.approx(599 * np.log(300))

    scarce_data.main(quick=True, changes="no BPE dropout", device="cpu")
    _, plain, changed = table(capsys.readouterr().out)
    assert changed[-1].endswith("BPE dropout 0")
    assert 0 < float(plain[4]) < 8


def test_throughput_reports_both_sides(capsys):
    throughput.main(quick=True, **CPU)
    printed = capsys.readouterr().out
    assert [row[0] for row in table(printed)] == ["", "stockpot", "transformers"]
    assert "5,245,696 parameters" in printed


def test_decoding_gives_the_tokens_of_transformers(tmp_path, capsys):
    hf_folder(tmp_path / "llama", "llama")
    decoding.main(ckpt=tmp_path / "llama", quick=True, device="cpu")
    assert "All gave the same tokens." in capsys.readouterr().out


@pytest.mark.soak
def test_many_prompts_give_the_tokens_of_transformers_and_of_each_alone(tmp_path, capsys):
    hf_folder(tmp_path / "llama", "llama")
    data = harness.write_jsonl(tmp_path / "q.jsonl", ({"question": "the cat " * n} for n in range(1, 6)))
    flags = {"new_tokens": 9, "their_batch_sizes": ["2"], "rounds": 1, "device": "cpu"}
    generation.main(ckpt=tmp_path / "llama", data=data, **flags)
    assert "All gave the same 45 tokens." in capsys.readouterr().out


def test_the_breakdown_counts_no_time_twice(corpus, capsys, monkeypatch):
    for owner in (core.Run, core.GradientStep, MuonAdamW, Checkpointer):  # the benchmark wraps their methods
        for name, method in vars(owner).copy().items():
            if inspect.isfunction(method):
                monkeypatch.setattr(owner, name, method)
    breakdown.main(data=corpus, quick=True)
    printed = capsys.readouterr().out
    shares = {row[0]: float(row[1][:-1]) for row in table(printed) if row[1].endswith("%")}
    assert {"forward and backward", "saving", "matmuls"} <= shares.keys()
    assert min(shares.values()) >= 0


def test_scale_starts_resumes_and_tokenizes(text, capsys):
    scale.main(data=text, quick=True)
    _, new, resumed, _, tokenized = table(capsys.readouterr().out)
    assert (new[2], resumed[2], tokenized[:2]) == ("new", "resumed", ["1", "2"])


def test_chats_and_long_rows_are_timed(corpus, capsys):
    encoding.main(tokenizer=corpus, chats=20, row_chars=9000, rounds=1)
    names = [row[0] for row in table(capsys.readouterr().out)]
    assert names == ["", "transformers", "one_core", "stockpot", "one row of", *["English", "Chinese"] * 2]


def test_copies_are_counted_at_both_sizes(tmp_path, capsys):
    copies.main(data=write_jsonl(tmp_path / "a.jsonl", documents(30) * 2), rounds=1)
    _, small, large = table(capsys.readouterr().out)
    assert (small[1:3], large[1:3]) == (["60", "30"], ["600", "300"])


def test_memory_is_reported_beside_its_estimate(base, capsys, monkeypatch):
    monkeypatch.setattr(core.Run, "train_step", core.Run.train_step)  # the benchmark wraps it
    memory.main(base=base, seq_len=32, lora_rank=2, measure=True, **CPU)
    assert {"peak_mib", "estimate_mib"} == json.loads(capsys.readouterr().out.splitlines()[-1]).keys()


@pytest.mark.soak
@pytest.mark.parametrize(("task", "n_rows"), [("calculator", 4), ("distillation", 5)])
def test_what_grpo_teaches_is_scored_on_test_questions(task, n_rows, capsys):
    for name, numbers in (("train", range(6000)), ("test", range(5990, 6010))):
        write_jsonl(f"gsm8k/{name}.jsonl", [{"answer": f"<<{n}+1={n + 1}>>"} for n in numbers])
    reinforcement.main(task=task, gsm8k="gsm8k", seeds=1, rates="1e-3", minutes=0.01, steps=2)
    _, *rows = table(capsys.readouterr().out)
    assert [row[-1] for row in rows] == ["10" if task == "calculator" else "1000"] * n_rows


def test_the_host_is_measured(monkeypatch, capsys):
    monkeypatch.setattr(core.Run, "train_step", core.Run.train_step)  # the benchmark wraps it
    host.main(quick=True, rounds=1)
    figures = dict(table(capsys.readouterr().out))
    assert len(figures) == 8
    assert 40 < int(figures["Operations for a decoded token, 2 layers, with no CUDA graph"]) < 400


def test_the_sweep_walks_each_setting_downhill(monkeypatch):
    best = {"lr": 4e-3, "rows": 2, "warm_up": 0.2, "floor": 0.1, "weight_decay": 0.2}

    def distance(settings, **change):
        return {"val_loss": sum(abs(np.log((vars(settings) | change)[name] / best[name])) for name in best)}

    monkeypatch.setattr(time_to_loss, "_baseline", distance)
    settings = core.read_settings("bench.time_to_loss", {})
    time_to_loss._sweep(settings)
    assert {name: getattr(settings, name) for name in best} == best


@pytest.mark.parametrize("lead", [0.7, 1.5, 5])
def test_the_cleaning_race_finds_a_known_lead(monkeypatch, lead):
    monkeypatch.setattr(
        cleaning, "_bits_per_byte", lambda _, data, n_tokens, seed: [0, 9 - np.log(lead * n_tokens) / 3]
    )
    assert cleaning._times_sooner(Path(), "", 2**20, 0, target=9 - np.log(2**20) / 3) == pytest.approx(lead)


def test_word_f1_counts_each_word_as_often_as_both_have_it():
    assert word_f1("A a, b c", "a b b d e f") == pytest.approx(2 / (4 / 2 + 6 / 2))

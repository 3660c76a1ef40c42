"""Each benchmark's quick mode, for correctness alone: no test looks at a time."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import core
from bench import ablations, decoding, throughput, time_to_loss
from bench.baseline import Baseline, Tuning
from tests.helpers import CPU, ROOT, hf_folder, prose, rows_with_targets, run, run_settings
from tools import prepare


@pytest.fixture
def corpus(tmp_path, capsys):
    (tmp_path / "prose.txt").write_text(prose(2000), encoding="utf-8")
    prepare.main(data=tmp_path / "prose.txt", out=tmp_path / "corpus", vocab_size=300)
    capsys.readouterr()
    return tmp_path / "corpus"


def table(printed):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in printed.splitlines() if line.startswith("| ")]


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
    time_to_loss.main(data=corpus, quick=True, **CPU)
    _, theirs, *ours = table(capsys.readouterr().out)
    assert [float(row[3]) <= float(theirs[3]) for row in ours] == [False] * (len(ours) - 1) + [True]


def test_ablations_take_a_default_away(corpus, capsys):
    ablations.main(data=corpus, quick=True, device="cpu")
    _, plain, unprimed = table(capsys.readouterr().out)
    assert float(unprimed[2]) == pytest.approx(float(unprimed[1]) - float(plain[1]), abs=0.002)
    assert float(unprimed[2]) > 1


def test_throughput_reports_both_sides(capsys):
    throughput.main(quick=True, **CPU)
    printed = capsys.readouterr().out
    assert [row[0] for row in table(printed)] == ["", "stockpot", "transformers"]
    assert "5,245,696 parameters" in printed


def test_decoding_gives_the_tokens_of_transformers(tmp_path, capsys):
    hf_folder(tmp_path / "llama", "llama")
    decoding.main(ckpt=tmp_path / "llama", quick=True, device="cpu")
    assert "All gave the same tokens." in capsys.readouterr().out


def test_the_breakdown_counts_no_time_twice(corpus):
    printed = run([sys.executable, "-m", "bench.breakdown", f"--data={corpus}", "--quick"], cwd=ROOT).stdout
    shares = {row[0]: float(row[1][:-1]) for row in table(printed) if row[1].endswith("%")}
    assert {"forward and backward", "saving", "matmuls"} <= shares.keys()
    assert min(shares.values()) >= 0

"""The defaults that follow the amount of data."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import core
import cpt
import pretrain
from bench.patching import patch_everywhere
from tests.helpers import CPU, TINY, assert_same_weights, column, documents, load, resolved, train, write_jsonl
from tests.processes import Job
from training.scarce_data import dropout_rate, most_ids, shrink_per_epoch

# The `text` fixture then has some 170 rows, so that short rows fill a block.
VARIED = {"bpe_dropout": 0.3, "short_rows": True, "seq_len": 64, "global_tokens": 512, "vocab_size": 300}


@pytest.mark.parametrize(("n_bytes", "n_ids"), [(0, 1024), (3e5, 1024), (1e6, 1024), (1e7, 4096), (1e9, 32768)])
def test_the_vocabulary_grows_with_the_text(n_bytes, n_ids):
    assert most_ids(n_bytes / 4) == n_ids


@given(st.floats(0, 1e4), st.floats(1e-6, 1e6), st.floats(1, 10))
def test_more_epochs_or_weights_never_get_less_against_overfitting_and_one_epoch_gets_nothing(epochs, ratio, factor):
    for term in (dropout_rate, shrink_per_epoch):
        assert 0 <= term(epochs, ratio) <= min(term(factor * epochs, ratio), term(epochs, factor * ratio))
        assert term(min(epochs, 1), ratio) == 0


def test_copies_do_not_count_as_data():
    rows = documents(300)
    chosen = []
    for name, copies in (("once", 1), ("thrice", 3)):
        train(write_jsonl(f"{name}.jsonl", rows * copies), out=name, max_steps=1)
        chosen.append(load(f"{name}/last.pt")["resume"]["choices"]["default_epochs"])
    assert chosen[0] == pytest.approx(chosen[1], abs=1)


def test_bpe_dropout_is_the_default_where_tokens_can_be_split_and_dropout_elsewhere(text, tokens, capsys):
    def varied(data, **flags):
        pretrain.main(data=data, dry_run=True, **TINY | {"epochs": 30} | flags)
        return "".join(line for line in capsys.readouterr().out.splitlines() if line.startswith("with "))

    assert varied(text).startswith("with      bpe_dropout 0.")
    assert varied(text, dropout=0.05) == "with      dropout 0.05"
    assert varied(tokens, vocab_size=64) == "with      dropout 0.2"
    assert varied(text, epochs=1) == varied(text, allow_overlap=True) == ""
    assert varied(text, epochs=1, seq_len=256, global_tokens=1024) == "with      short_rows true"
    assert varied(text, epochs=1, seq_len=256, global_tokens=2**15) == ""


def test_what_cannot_be_varied_is_refused(tokens, text, base):
    with pytest.raises(core.UserError, match="--bpe_dropout needs a BPE tokenizer"):
        train(tokens, bpe_dropout=0.1)
    with pytest.raises(core.UserError, match="--short_rows needs"):
        train(tokens, short_rows=True, seq_len=18)
    with pytest.raises(core.UserError, match="--short_rows needs"):
        pretrain.main(data=text, base=base, short_rows=True, **CPU)


def test_the_last_tenth_of_a_run_has_the_tokenizers_own_tokens(text, monkeypatch):
    seen = []
    plain = core.Run.next_batches

    def noting(run):
        batches = plain(run)
        (row,) = batches[0].inputs.tolist()
        n_bytes = run.tokenizer.count_bytes(row)
        seen.append(n_bytes > 1.5 * len(row))
        return batches

    monkeypatch.setattr(core.Run, "next_batches", noting)
    train(text, max_steps=45, bpe_dropout=0.95, seq_len=64, global_tokens=64)
    assert seen == [False] * 41 + [True] * 4


def test_the_ending_of_a_run_of_many_epochs_is_under_two_of_them(tokens, monkeypatch):
    ending = []
    plain = core.Run.train_step
    monkeypatch.setattr(core.Run, "train_step", lambda run: ending.append(run.is_ending) or plain(run))
    train(tokens, epochs=40, global_tokens=23 * 16, early_decay=False)  # An epoch is 3 steps.
    assert ending == [False] * 116 + [True] * 4


def test_a_varied_run_resumes_exactly_and_follows_itself_on_two_sharded_ranks(text):
    flags = TINY | VARIED | {"data": text, "max_steps": 50, "sample_every": 0}
    pretrain.main(out="whole", keep_every=23, keep_optimizer=True, **flags)
    for step in (23, 46):  # Before and within the last tenth
        pretrain.main(resume_from=f"whole/step_{step}.pt", out=f"from_{step}")
        assert_same_weights("whole/last.pt", f"from_{step}/last.pt")
    Job("pretrain", 2, shard=True, batch_size=2, **flags).wait()
    two, one = (column(json.loads(load(f"{out}/last.pt")["resume"]["log"]), "train_loss") for out in ("out", "whole"))
    assert two == pytest.approx(one, abs=2e-3)


def test_a_time_limit_that_the_data_cannot_use_ends_early_with_a_full_decay(tokens, capsys):
    log = train(tokens, time_limit_min=60)
    assert int(log[-1]["tokens"]) == resolved("out")["epochs"] * 16 * math.ceil(1099 / 16)
    assert column(log, "lr")[-1] < 0.02 * resolved("out")["lr"]
    assert "It ended before its time limit" in capsys.readouterr().out
    train(tokens, time_limit_min=60, epochs=1, out="given")
    assert "before its time limit" not in capsys.readouterr().out


def test_a_run_keeps_its_vocabulary_and_its_variations_when_the_rule_changes(text, monkeypatch):
    flags = TINY | {"data": text, "sample_every": 0, "epochs": 6, "global_tokens": 2048}
    pretrain.main(out="whole", keep_every=4, keep_optimizer=True, **flags)
    assert resolved("whole")["bpe_dropout"] > 0
    Path("out").mkdir()
    shutil.copy("whole/step_4.pt", "out/last.pt")
    for name, value in (("most_ids", 280), ("dropout_rate", 0.0)):
        patch_everywhere(name, lambda *_, value=value: value, monkeypatch.setattr)
    pretrain.main(**flags)
    assert_same_weights("whole/last.pt", "out/last.pt")


def test_rows_that_overlap_get_fewer_epochs():
    np.save("train.npy", np.arange(2000, dtype=np.uint16) % 64)
    for out, stride in (("plain", 16), ("overlapping", 2)):
        train("train.npy", out=out, stride=stride, max_steps=1)
    plain, overlapping = (load(f"{out}/last.pt")["resume"]["choices"] for out in ("plain", "overlapping"))
    assert plain["default_epochs"] == 8 * overlapping["default_epochs"]


def test_the_folder_of_another_recipe_is_refused(text, base):
    cpt.main(base=base, data=text, out="out", max_steps=1, export_hf=False, **CPU)
    with pytest.raises(core.UserError, match="belongs to a run that differs"):
        train(text, max_steps=2)

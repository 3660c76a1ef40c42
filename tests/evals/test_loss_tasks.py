"""The loss on text, responses and token files."""

import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import core
import sft
from evals.scoring import Scored, log_probabilities
from tests.helpers import CPU, column, evaluated, lively_model, prose, read_log, train, write_jsonl
from tools import prepare


def test_text_has_every_token_scored_once_and_every_byte_counted(reference, capsys):
    log_probability, encode = reference
    text = prose(30)  # which training would cut into several documents
    Path("a.txt").write_text(text, encoding="utf-8")
    ids = [0, *encode(text)]
    total = -sum(log_probability(ids[start : start + 51]) for start in range(0, len(ids) - 1, 50))
    (got,) = evaluated(capsys, data="a.txt", seq_len=50)
    assert (got["kind"], got["tokens"]) == ("text", len(ids) - 1)
    assert got["loss"] == pytest.approx(total / (len(ids) - 1), rel=1e-5)
    assert got["perplexity"] == pytest.approx(math.exp(got["loss"]))
    assert got["bits_per_byte"] == pytest.approx(total / math.log(2) / len(text.encode()), rel=1e-5)
    (got,) = evaluated(capsys, data="a.txt", limit=21)
    assert got["tokens"] == len(encode("".join(text.splitlines(keepends=True)[:21])))


@pytest.mark.parametrize("form", ["plain", "chat"])
def test_the_response_loss_is_what_tuning_validates_on(base, form, capsys):
    for name, seed in (("a", 0), ("v", 50)):
        pairs = [(prose(1, seed + n)[:40], prose(1, seed + n + 20)[: 10 + 9 * n]) for n in range(6)]
        write_jsonl(f"{name}.jsonl", [{"instruction": q, "output": a, "text": "not this"} for q, a in pairs])
    sft.main(base=base, data="a.jsonl", val_data="v.jsonl", format=form, max_steps=2, sample_every=0, **CPU)
    (got,) = evaluated(capsys, ckpt="out/sft/last.pt", data="v.jsonl")
    assert got["response_loss"] == pytest.approx(column(read_log("out/sft"), "val_loss")[-1], abs=1e-5)


def test_token_files_give_pretrainings_own_figures_and_need_their_tokenizer(text, base, capsys):
    prepare.main(data=text, out="made", vocab_size=280)
    log = train("made", max_steps=3, vocab_size=280, eval_tokens=0)
    (got,) = evaluated(capsys, ckpt="out", data="made")
    assert (got["loss"], got["bits_per_byte"]) == pytest.approx(
        [float(log[-1][n]) for n in ("val_loss", "val_bpb")], 1e-5
    )
    with pytest.raises(core.UserError, match="not made with the tokenizer of"):
        evaluated(capsys, ckpt=base, data="made")
    Path("made/val.bin").rename("made/test.bin")
    assert evaluated(capsys, ckpt="out", data="made") == [got]
    (seen,) = evaluated(capsys, ckpt="out", data='[{"path": "made", "split": "train"}]')
    assert seen["tokens"] == Path("made/train.bin").stat().st_size // 2 - 1


MODEL = lively_model()


@given(st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=2, max_size=33), st.integers(1, 40)), min_size=1))
def test_a_rows_score_does_not_depend_on_its_neighbours(rows):
    for (ids, n_targets), got in zip(rows, log_probabilities(MODEL, [Scored(*row) for row in rows]), strict=True):
        alone = MODEL(torch.tensor([ids[:-1]]))[0][0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        assert got == pytest.approx(alone[-n_targets:].tolist(), abs=1e-4)

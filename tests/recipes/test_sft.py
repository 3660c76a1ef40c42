"""sft.py, end to end, and a chat with what it trained."""

import io
import sys
from pathlib import Path

import pytest
import torch
import transformers

import core
import sft
from inference.backbone import Backbone
from loaders.encode.templates import CHATML
from runtime.flags import parse_flags
from tests.helpers import CPU, column, hf_folder, open_model, read_log, sampled, write_jsonl
from tests.loaders.helpers import pairs, sharegpt, turns
from tools import export


@pytest.mark.parametrize("form", ["plain", "chat"])
def test_eight_overfitted_rows_stop_by_themselves_here_and_in_transformers(base, form, capsys):
    rows = [
        {"prompt": f"{n}?", "response": word} for n, word in enumerate("cat dog bird sat ran flew mat tree".split())
    ]
    write_jsonl("a.jsonl", rows)
    write_jsonl("v.jsonl", [{"prompt": "9?", "response": "cat"}])
    sft.main(
        base=base,
        data="a.jsonl",
        val_data="v.jsonl",
        format=form,
        max_steps=200,
        lr=1e-2,
        patience=0,
        sample_every=0,
        **CPU,
    )
    export.main(ckpt="out/sft/last.pt", out="hf", dtype="float32")
    pipeline = transformers.pipeline("text-generation", "hf", device="cpu")
    for row in rows:
        (ours,) = sampled(capsys, ckpt="out/sft/last.pt", prompt=row["prompt"], temperature=0)
        assert (ours["text"].strip(), ours["stop"]) == (row["response"], "eos")
        asked = turns(row["prompt"]) if form == "chat" else row["prompt"]
        theirs = pipeline(asked, do_sample=False, max_new_tokens=20, return_tensors=True)[0]["generated_token_ids"]
        assert theirs == ours["prompt_ids"] + ours["ids"]


def test_the_defaults_fit_fifty_examples_and_the_plan_shows_a_real_one(base, capsys):
    write_jsonl("a.jsonl", [*pairs(50), {"prompt": "a", "response": " "}, {"prompt": "a", "response": None}])
    sft.main(base=base, data="a.jsonl", **CPU)
    printed, losses = capsys.readouterr().out, column(read_log("out/sft"), "val_loss")
    for expected in (
        "format    plain",
        "2 dropped: empty response",
        "| the 0 cat?[[ a dog 0 <|endoftext|>]]",
        "3.00 epochs",
        "| -> ",
    ):
        assert expected in printed
    assert losses[-1] < losses[0]
    sft.main(base=base, data="a.jsonl", train_on_prompt=True, dry_run=True)
    assert " 0 cat? a dog 0 <|endoftext|>]]" in capsys.readouterr().out


def test_mode_sft_counts_an_example_as_a_whole_row(base, capsys):
    write_jsonl("a.jsonl", pairs(60)[:30])
    write_jsonl("b.jsonl", pairs(60)[30:])
    line = f"--mode sft --base {base} --sft-jsonl a.jsonl,b.jsonl --seq 128 --micro-bs 8"
    line += f" --tokens {108 * 128} --global-tokens 1536"
    sft.main(**parse_flags(line.split())[1], **CPU)
    printed = capsys.readouterr().out
    assert "counts as 108 examples" in printed
    assert float(printed.split(" epochs;")[0].split()[-1]) == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"q": "a", "r": "b"}], r"line 1: no known columns, only \['q', 'r'\]: give --prompt_field"),
        ([sharegpt(("narrator", "a"))], "line 1: the role 'narrator' is unknown"),
        ([*pairs(1), sharegpt(("human", "a"), ("gpt", "b"))], "line 2: a conversation in a file of pairs"),
        ([{"prompt": "a", "chosen": "b", "rejected": "c"}], "preference dataset"),
        (
            [sharegpt(("human", "a")), sharegpt(("human", "a"), ("gpt", ""))],
            "nothing in.*no assistant turn.*empty response",
        ),
        ([{"messages": "hello"}], "not a list of turns"),
        (pairs(1), "too few"),
    ],
)
def test_bad_data_is_refused(base, rows, message):
    with pytest.raises(core.UserError, match=message):
        sft.main(base=base, data=write_jsonl("a.jsonl", rows))


def test_other_columns_can_be_named(base, capsys):
    write_jsonl("a.jsonl", [{"ask": f"q{n}", "chosen": "yes", "rejected": "no"} for n in range(5)])
    sft.main(base=base, data="a.jsonl", prompt_field="ask", response_field="chosen", dry_run=True)
    assert "q0[[ yes<|endoftext|>]]" in capsys.readouterr().out


def test_chat_keeps_history_in_the_cache_drops_old_turns_and_resets(monkeypatch, capsys):
    hf_folder("hf", "llama")
    Path("hf/chat_template.jinja").write_text(CHATML)
    n_read, hidden = [], Backbone.hidden
    monkeypatch.setattr(
        Backbone, "hidden", lambda self, ids, *rest: n_read.append(ids.size(1)) or hidden(self, ids, *rest)
    )
    monkeypatch.setattr(sys, "stdin", io.StringIO("first\n\nsecond\n" + "the cat\n" * 4 + "/reset\nfirst\n"))
    replies = sampled(capsys, ckpt="hf", chat=True, system="S", temperature=0, max_new_tokens=3)
    model, tokenizer, *_ = open_model("hf")
    prompts = [tokenizer.decode(reply["prompt_ids"]) for reply in replies]
    assert prompts[1] == f"system\nS\nuser\nfirst\nassistant\n{replies[0]['text']}\nuser\nsecond\nassistant\n"
    assert n_read[3] <= len(replies[1]["prompt_ids"]) - len(replies[0]["prompt_ids"])
    assert prompts[5].startswith("system\nS\nuser\n")
    assert "first" not in prompts[5]
    assert replies[6] == replies[0]
    for reply in replies:
        assert (
            model(torch.tensor([reply["prompt_ids"] + reply["ids"][:-1]]))[0][0, -3:].argmax(-1).tolist()
            == reply["ids"]
        )

"""The report of what was not read, and of special tokens in the text."""

import json
from pathlib import Path

import pytest

import cpt
import finetune_mix
import pretrain
import sft
from tests.helpers import CPU, sampled, write_jsonl
from tests.loaders.helpers import cached, reply, user
from tools import evaluate


def test_the_plan_names_once_whatever_is_not_read_even_from_the_cache(base, capsys):
    turns = [user("Q", name="Ann", train=True), reply("A", weight=0.5, score=3), user("Bye")]
    write_jsonl(
        "d/a.jsonl", [{"ID": n, "messages": [user(f"{n}"), reply("B"), *turns], "empty": ""} for n in range(30)]
    )
    write_jsonl("d/none.jsonl", [])
    Path("d/scans").mkdir()
    Path("d/scans/1.pdf").touch()
    for _ in range(2):
        sft.main(base=base, data="d", dry_run=True)
        printed = "".join(capsys.readouterr())
        for said in (
            "unread columns: id\n",
            "unread keys of a turn: name, score\n",
            "alone are targets: train\n",
            "not 0 or false: weight\n",
            "30 lost the turns after their last target",
            "NOTHING came of: d/none.jsonl",
            "NOTHING is read from d/scans",
            "d/scans/1.pdf",
        ):
            assert printed.count(said) == 1


@pytest.mark.parametrize("recipe", [pretrain, cpt, finetune_mix])
def test_special_tokens_in_text_are_counted_and_shown_and_become_ids_if_allowed(base, recipe, capsys):
    write_jsonl("a.jsonl", [{"text": f"the cat {n} sat<|im_end|> on a mat<|endoftext|>"} for n in range(99)])
    recipe.main(base=base, data="a.jsonl", dry_run=True)
    printed = capsys.readouterr().out
    assert "99 spell special tokens" in printed
    assert " sat<·|·i·m·_·e·n·d·|·> on a mat<·|·e·n·d·o·f·t·e·x·t·|·><|endoftext|>" in printed
    recipe.main(base=base, data="a.jsonl", dry_run=True, allow_special=True)
    printed = capsys.readouterr().out
    assert " sat<|im_end|> on a mat<|endoftext|>" in printed
    assert "<|endoftext|><|endoftext|>" not in printed
    assert not list(Path("out").rglob("*.pt"))


def test_allow_special_holds_in_turns_prompts_and_evaluation(base, capsys):
    write_jsonl("a.jsonl", [{"messages": [user("<|endoftext|>"), reply("A")]}])
    write_jsonl("b.jsonl", [{"text": "<|im_end|>"}])
    for allowed in (False, True):
        assert (0 in cached("a.jsonl", allow_special=allowed).parts[0].span.ids()) == allowed
        (sample,) = sampled(capsys, ckpt=base, prompt="<|im_end|>", allow_special=allowed, max_new_tokens=1)
        assert (sample["prompt_ids"] == [2]) == allowed
        evaluate.main(ckpt=base, data="b.jsonl", allow_special=allowed, json=True, **CPU)
        assert (json.loads(capsys.readouterr().out)["tokens"] == 1) == allowed

"""The data changes or moves under a run, as in docs/reliability.md."""

import os
import shutil
from pathlib import Path
from signal import SIGKILL

import numpy as np
import pytest

import core
from loaders import tokenizing
from loaders.read import source
from tests.helpers import column, load, train
from tests.processes import Job, at, signalled, written
from tests.recipes.helpers import RECIPES, assert_same_run, here


def test_a_token_file_that_changes_during_a_run_stops_it_and_nothing_is_lost(tokens, monkeypatch):
    expected, plain = train(tokens, max_steps=9, out="whole"), core.Run.evaluate
    ids = np.fromfile(tokens / "train.bin", "<u2")
    monkeypatch.setattr(core.Run, "evaluate", lambda *args: ids[::-1].tofile(tokens / "train.bin") or plain(*args))
    with pytest.raises(core.UserError, match=r"train\.bin has changed since the run began"):
        train(tokens, max_steps=9, eval_every=3)
    assert load()["step"] in (3, 4)  # the next step's rows may have been read already
    monkeypatch.setattr(core.Run, "evaluate", plain)
    ids.tofile(tokens / "train.bin")
    assert column(train(tokens, max_steps=9), "train_loss") == column(expected, "train_loss")


@pytest.mark.parametrize("recipe", RECIPES)
def test_data_may_move_without_its_cache_but_not_change(flags_of, whole, recipe):
    flags, data = flags_of[recipe], flags_of["pretrain"]["data"].parent
    Job(recipe, 1, at("stepping", 5, written, signalled(SIGKILL)), **flags).wait(-SIGKILL)
    shutil.rmtree("out/cache", ignore_errors=recipe == "grpo")  # which has none
    moved = {"data": str(flags["data"]).replace(str(data), str(shutil.copytree(data, Path("dátá 2").resolve())))}
    here(recipe, flags | moved)
    unlike = ["cache"] if recipe == "pretrain" else []  # A resumed run has its tokenizer, and trains none.
    assert_same_run(whole(recipe).out, but=["settings.json", *unlike])
    for path in Path("dátá 2").rglob("*.*"):
        path.write_bytes(path.read_bytes().replace(b"dog", b"cat", 9))
    with pytest.raises(core.UserError, match=r"differs in .*data"):
        here(recipe, flags | moved)


@pytest.mark.parametrize("recipe", ["pretrain", "cpt"])
def test_a_change_deep_in_a_huge_source_is_noticed(flags_of, base, text, recipe, monkeypatch):
    monkeypatch.setattr(source, "_HUGE_BYTES", 0)
    monkeypatch.setattr(tokenizing, "_FIRST_PART_CHARS", 4000)
    Path("tokenizer.json").write_text(load(base)["tokenizer"]["definition"], encoding="utf-8")
    flags = flags_of[recipe] | {"data": text, "max_steps": 1, "tokenizer": "tokenizer.json"}
    here(recipe, flags)
    text.write_bytes(text.read_bytes()[:-9] + b"cat cat.\n")
    with pytest.raises(core.UserError, match="differs in data files"):
        here(recipe, flags)


def test_text_that_changes_while_it_is_tokenized_is_not_cached(text, monkeypatch):
    plain = tokenizing.PartWriter.write
    monkeypatch.setattr(tokenizing.PartWriter, "write", lambda *args: text.write_text("new") and plain(*args))
    with pytest.raises(core.UserError, match=r"story\.txt has changed"):
        train(text)
    assert not list(Path("out/cache").glob("*/ids"))


@pytest.mark.parametrize("name", ["ids", "lengths", "hashes", "about.json"])
def test_a_damaged_cache_is_named(text, name):
    train(text, max_steps=1)
    os.truncate(next(Path("out/cache").glob(f"*/{name}")), 8)
    with pytest.raises(core.UserError, match="are damaged: delete that folder"):
        train(text, max_steps=2)

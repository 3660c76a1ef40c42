"""Which files are for training and which for validation."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import cpt
import pretrain
from tests.helpers import BYTES, CPU, TINY, prepared, prose, small_tokenizer, train
from tests.loaders.helpers import TOKENIZER, spans_of, texts_of
from tools import evaluate

LAYOUTS = [  # training files; validation files; unread files
    "train/en/a train/hi/a; val/en/b; test/en/c",
    "en/train/a hi/train/a; en/dev/a; hi/test/a",
    "training; validation; test",
    "corpus; valid; test",
    "Train_data/a; Val2017/a; test-set/a",
    "train/a train/blood_test;;",
    "train/a train/blood_test train/val_kilmer; val/train_wreck;",
    "train/train_00 train/blood_test;;",
    "train_en/a; val_hi/a; test_fr/a",
    "books_training; news_validation; web_testing",
    "trainSet; valSet; testSet",
    "web_000 unit_test_code_000 dev_docs_000;;",
    "a dog_training form_validation;;",
    "en_0 en_1; en_dev; en_test",
    "chunk_0001; fineweb_val_000; other_test",
    "wiki_train/a; wiki_validation/a;",
    "data/train-00000-of-00001;; data/test-00000-of-00001",
]


def write_files(names, suffix):
    """File n holds nothing but the letter, or the id, that stands for n."""
    for number, name in enumerate(names):
        path = Path("test/d", name + suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        ids = np.full(200, BYTES.encode([chr(ord("a") + number)])[0][0], "<u2")
        path.write_bytes(ids.tobytes() if suffix == ".bin" else BYTES.decode(ids.tolist()).encode())
    Path("tokenizer.json").write_text(BYTES.definition, "utf-8")


def files_in(rows, names):
    ids = np.unique([rows[number].inputs for number in range(len(rows))])
    return [names[ord(letter) - ord("a")] for letter in BYTES.decode(ids.tolist())]


@pytest.mark.parametrize("suffix", [".txt", ".bin"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_rule_splits_text_and_token_files_and_the_plan_says_how(layout, suffix, base, capsys):
    trained, val, unread = (part.split() for part in layout.split(";"))
    names = trained + val + unread
    write_files(names, suffix)
    _, train_rows, val_rows = prepared("test/d", tokenizer="tokenizer.json", **TINY)
    assert files_in(train_rows, names) == trained
    assert files_in(val_rows, names) == val or not val
    lines = capsys.readouterr().out.splitlines()
    for heading, group in (("train:", trained), ("validation:", val), ("unread", unread)):
        assert all(any(heading in line and f"/d/{name}{suffix}" in line for line in lines) for name in group)
    evaluate.main(ckpt=base, data="test/d", limit=1, **CPU)
    (scored,) = (line for line in capsys.readouterr().err.splitlines() if "scored:" in line)
    assert [name for name in names if f"/d/{name}{suffix}" in scored] == (val or unread or trained)


@pytest.mark.parametrize("suffix", [".txt", ".bin"])
def test_settings_override_the_names(suffix):
    names = ["train", "val", "test", "extra"]
    write_files(names, suffix)
    flags = TINY | {"tokenizer": "tokenizer.json"}
    assert files_in(prepared("test/d", split="all", **flags)[1], names) == names
    _, train_rows, val_rows = prepared("test/d", split="val", val_split="extra", **flags)
    assert (files_in(train_rows, names), files_in(val_rows, names)) == (["val"], ["extra"])
    _, train_rows, val_rows = prepared("test/d", val_split="extra", **flags)
    assert (files_in(train_rows, names), files_in(val_rows, names)) == (["train"], ["extra"])


def test_text_beside_token_files_is_named_as_unread(tokens, capsys):
    small_tokenizer(tokens)
    (tokens / "new_book.txt").write_text("Once upon a time")
    os.utime(tokens / "new_book.txt", (0, 2**32))
    pretrain.main(data=tokens, dry_run=True, **TINY)
    printed = capsys.readouterr()
    assert f"these are unread: {tokens}/new_book.txt (NEWER). " in printed.err
    assert "example   from" in printed.out
    assert not Path("out").exists()


def test_a_sub_folder_that_yields_nothing_is_a_loud_warning(base, text, capsys):
    for name in ("corpus/books/a.txt", "corpus/wiki/AA/wiki_00", "corpus/manifest.json"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(text, name)
    cpt.main(base=base, data="corpus", dry_run=True)
    warned = capsys.readouterr().err
    assert (warned.count("NOTHING is read from corpus/wiki:"), warned.count("corpus/manifest.json")) == (1, 1)


@pytest.mark.parametrize(("data", "out"), [("p", "p/out"), ("p", "p"), ("p/*", "p/out"), ("p/**/*.*", "p/runs/1")])
def test_a_runs_own_folder_is_never_its_data(data, out, capsys):
    Path("p").mkdir()
    Path("p/a.csv").write_text("text\n" + prose(300), "utf-8")
    for steps in (1, 2):
        train(data, out=out, max_steps=steps, vocab_size=300)
    assert "resuming at step 1" in capsys.readouterr().out


def test_files_named_for_a_split_are_not_trained_on():
    Path("d").mkdir()
    for name in ("train", "validation", "test"):
        Path(f"d/{name}.txt").write_text(name)
    sides = spans_of("d")
    assert [texts_of(side, TOKENIZER) for side in sides] == [["train"], ["validation"]]

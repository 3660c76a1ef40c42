"""Which files are trained on, and that no validation data is."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import core
import cpt
import pretrain
from loaders.corpus import TextCorpus
from loaders.source import Source
from tests.helpers import BYTES, CPU, TINY, prepared, prose, small_tokenizer, train, write_jsonl
from tests.test_data_path import mix_of, texts_in
from tools import evaluate, prepare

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


@pytest.mark.parametrize("part", [slice(None), slice(3001, 12_000)])
@pytest.mark.parametrize("recipe", ["pretrain", "cpt"])
def test_a_copy_of_the_validation_text_is_not_trained_on_wherever_it_is_cut(recipe, part, capsys):
    Path("books").mkdir()
    kept, copied = prose(900, words="a b c d e f g"), prose(300, words="zoo ZZ zip zap 12 77 qq xyx")
    Path("books/a.txt").write_text(kept)
    Path("books/b.txt").write_text(copied)
    Path("held.txt").write_text(copied[part], "utf-16", newline="\r\n")
    if recipe == "cpt":
        mix = mix_of(Source("books", "books"), val_data="held.txt", seq_len=4096)
        trained = texts_in(mix, range(len(mix)))
    else:
        settings = core.read_settings("pretrain", {"data": "books", "val_data": "held.txt"})
        (spans,), _ = TextCorpus(settings, BYTES, Path("cache")).read()
        trained = [BYTES.decode(span.ids().tolist()) for span in spans]
    whole = "".join(trained)
    assert not [line for line in copied[part].split("\n") if len(line) > 40 and line in whole]
    assert sum(map(whole.count, "bcdefg")) == sum(map(kept.count, "bcdefg"))
    assert "a copy of the validation text held.txt" in capsys.readouterr().err


def test_nor_is_plain_text_that_a_validation_table_holds():
    copied = prose(300, words="zoo ZZ zip zap 12 77 qq xyx")
    Path("a.txt").write_text(prose(300, words="a b c d e f g") + copied)
    write_jsonl("held.jsonl", [{"text": copied}])
    mix = mix_of(Source("a.txt", "a"), val_data="held.jsonl")
    assert "z" not in "".join(texts_in(mix, range(len(mix))))


def test_a_licence_that_two_books_share_changes_no_rows_and_is_said(capsys):
    licence = prose(40, words="you may not copy this work or any part")
    Path("a.txt").write_text(prose(300, 1) + licence, "utf-8")
    Path("b.txt").write_text(prose(300, 2) + licence, "utf-8")
    (source,) = mix_of(Source("a.txt", "a"), val_data="b.txt").sources
    assert source.packed[0].n_tokens > len(source.cached.parts[0].span) - 1000
    assert "% of the validation text b.txt is also trained on" in capsys.readouterr().err


@pytest.mark.parametrize("copy", [shutil.copy, os.link])
def test_a_copy_of_a_validation_token_file_is_not_trained_on_unless_it_is_all_there_is(tokens, capsys, copy):
    copy(tokens / "val.bin", tokens / "more.bin")
    assert prepared(tokens, vocab_size=64)[1].n_tokens == 1100
    assert "more.bin" in capsys.readouterr().err
    (tokens / "train.bin").unlink()
    assert prepared(tokens, vocab_size=64)[1].n_tokens == 300
    assert "the validation tokens are also trained on" in capsys.readouterr().err


def test_token_files_from_different_tokenizers_are_refused_and_the_remedy_works(base):
    for name, words in (("en", "the cat sat"), ("de", "die Katze saß")):
        Path(f"{name}.txt").write_text(prose(200, words=words), "utf-8")
        prepare.main(data=f"{name}.txt", out=f"d/{name}", vocab_size=270)
    for name in ("en", "de"):
        shutil.copytree(f"d/{name}", f"deep/{name}/shards")
        shutil.move(f"deep/{name}/shards/tokenizer.json", f"deep/{name}")
    for mixing in (
        lambda: prepared("deep"),
        lambda: prepared("d"),
        lambda: prepared("d/en", val_data="d/de/val.bin"),
        lambda: prepared("d", tokenizer="d/en"),
        lambda: evaluate.main(ckpt=base, data="d"),
    ):
        with pytest.raises(core.UserError, match=r"different tokenizers.*tools\.prepare --tokenizer="):
            mixing()
    prepare.main(data="de.txt", out="d/de", tokenizer="d/en/tokenizer.json", overwrite=True)
    Path("d/de/tokenizer.json").write_text(json.dumps(json.loads(Path("d/de/tokenizer.json").read_bytes()), indent=1))
    assert prepared("d")[1].n_tokens == sum(path.stat().st_size // 2 for path in Path("d").glob("*/train.bin"))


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

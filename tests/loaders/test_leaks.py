"""No copy of the validation data is trained on."""

import os
import shutil
from pathlib import Path

import pytest

import core
from loaders.read.source import Source
from tests.helpers import BYTES, prepared, prose, write_jsonl
from tests.loaders.helpers import mix_of, texts_in
from training.pretrain_data import text_corpus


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
        (spans,), _ = text_corpus(settings, BYTES, Path("cache"), "").read()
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

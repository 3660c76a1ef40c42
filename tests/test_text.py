"""Raw text: readers, the tokenizer that we train, the cache, and tools.prepare."""

import bz2
import gzip
import json
import lzma
import math
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import core
from loaders.bpe import train_bpe
from loaders.corpus import TextCorpus
from loaders.sources import Source
from loaders.tokenizing import Reading, sample_examples
from tests.helpers import SCRIPTS, assert_same_weights, prose, small_tokenizer, train
from tools import prepare

TOKENIZER = core.Tokenizer(train_bpe([prose(50), SCRIPTS * 50], 420), eos_id=0)


def documents(pattern):
    return list(sample_examples(Source(str(pattern)), Reading(), Path("cache")))


def spans_of(data, tokenizer=TOKENIZER):
    parts, val = TextCorpus(core.read_settings("pretrain", {"data": data}), tokenizer, Path("cache")).read()
    return parts[0], val


@given(st.text() | st.just(SCRIPTS + "<|endoftext|><|im_start|>"))
def test_the_tokenizer_is_lossless_and_text_never_becomes_a_special_token(text):
    ids = TOKENIZER.encode([text])[0]
    assert TOKENIZER.decode(ids) == text
    assert not set(ids) & set(TOKENIZER.special_tokens)
    assert TOKENIZER.count_bytes(ids) == len(text.encode())


def test_combining_marks_stay_in_their_word():
    assert len(TOKENIZER.encode([" किताबें"])[0]) == 1


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("cp1252"),
        lambda text: gzip.compress(text.encode()),
        lambda text: bz2.compress(text.encode()),
        lambda text: lzma.compress(text.encode()),
        lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
    ],
)
def test_text_as_people_save_it_gives_the_same_documents(text, save):
    Path("Mes données.TXT").write_bytes(save(text.read_text("utf-8")))
    assert documents("Mes données.TXT") == documents(text)


def test_a_long_file_is_cut_at_paragraphs_and_nothing_is_lost(text):
    pieces = documents(text)
    assert len(pieces) > 30
    assert "".join(pieces) == text.read_text("utf-8")
    assert all(piece.endswith(".\n\n") for piece in pieces)


def test_jsonl_keeps_whitespace_and_line_separators_inside_strings():
    rows = [{"text": SCRIPTS}, {"Content ": "two"}, {"body": 3}]
    Path("a.jsonl").write_text("\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows), "utf-8-sig")
    assert documents("a.jsonl") == [SCRIPTS, "two", "3"]


def test_a_folder_gives_text_and_code_but_not_strays(capsys):
    Path("d/.git").mkdir(parents=True)
    for name, content in {
        "a.md": b"one",
        "b.py": b"two",
        ".git/c.txt": b"x",
        ".DS_Store": b"\0",
        "d.png": b"\0",
    }.items():
        Path("d", name).write_bytes(content)
    assert documents("d") == documents("d/*") == ["one", "two"]
    Source("d").say_files()
    assert "d.png" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", b"Too short.", "less than one row"),
        ("a.txt", b"\x89PNG\0\0\0\1\2", "is not text"),
        ("a.txt", gzip.compress(prose(99).encode(), mtime=0)[:-20], "truncated"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', r"a\.jsonl, line 2.*not valid JSON"),
        ("a.jsonl", b'{"title": "a", "url": "b"}', r"\['title', 'url'\]"),
        ("a.jsonl", b'{"text": null}', "line 1.*text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_text_is_refused_with_its_cause(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(core.UserError, match=message):
        train(name)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"n_head": 5}, "--n_head=5 must divide --n_embd=32"),
        ({"n_kv_head": 3}, "--n_kv_head=3 must divide"),
        ({"vocab_size": 100}, "at least 259"),
        ({"min_lr": 1}, "above --lr"),
        ({"stride": 99}, "skip tokens"),
        ({"device": "cuda:99"}, "no device"),
        ({"tokenizer": "story.txt"}, "tokenizer"),
    ],
)
def test_settings_that_cannot_work_are_refused(text, flags, message):
    with pytest.raises(core.UserError, match=message):
        train(text, **flags)


def texts_of(spans, tokenizer):
    ids = np.concatenate([span.ids() for span in spans])
    return [tokenizer.decode(part.tolist()) for part in np.split(ids, np.flatnonzero(ids == 0) + 1)[:-1]]


def test_held_out_documents_and_their_copies_are_not_trained_on():
    texts = prose(200).split("\n\n")[:-1] * 2
    Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    sides = spans_of("a.jsonl")
    training, held = (texts_of(side, TOKENIZER) for side in sides)
    assert sorted(training + held) == sorted(texts)
    assert len(held) > 10
    assert not set(training) & set(held)


def test_files_named_for_a_split_are_not_trained_on():
    Path("d").mkdir()
    for name in ("train", "validation", "test"):
        Path(f"d/{name}.txt").write_text(name)
    sides = spans_of("d")
    assert [texts_of(side, TOKENIZER) for side in sides] == [["train"], ["validation"]]


def test_the_cache_is_built_once_and_again_when_the_text_or_tokenizer_changes(text):
    def built(tokenizer):
        return spans_of(text, tokenizer)[0][0].path

    first = built(TOKENIZER)
    written = first.stat().st_mtime_ns
    assert (built(TOKENIZER), first.stat().st_mtime_ns) == (first, written)
    assert built(small_tokenizer(".")) != first
    text.write_text(text.read_text("utf-8").replace("cat", "cot"), "utf-8")
    assert built(TOKENIZER) != first


def test_prepared_files_train_exactly_as_the_text_does(text):
    prepare.main(data=text, out="prepared", vocab_size=300)
    assert sorted(path.name for path in Path("prepared").iterdir()) == ["tokenizer.json", "train.bin", "val.bin"]
    last = train("prepared", max_steps=3, vocab_size=300, eval_tokens=0)[-1]
    train(text, max_steps=3, out="direct")
    assert_same_weights("out/last.pt", "direct/last.pt")

    ids = np.fromfile("prepared/val.bin", "<u2")[1:].tolist()
    n_bytes = len(tokenizers.Tokenizer.from_file("prepared/tokenizer.json").decode(ids).encode())
    assert float(last["val_bpb"]) == pytest.approx(float(last["val_loss"]) * len(ids) / math.log(2) / n_bytes, rel=1e-4)
    with pytest.raises(core.UserError, match="--overwrite"):
        prepare.main(data=text, out="prepared")

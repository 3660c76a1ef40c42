"""Raw text becomes documents."""

import bz2
import gzip
import json
import lzma
from pathlib import Path

import pyarrow
import pytest

import core
from loaders.encode.examples import Reading
from loaders.read.source import Source
from loaders.tokenizing import sample_examples
from tests.helpers import SCRIPTS, prose, train


def documents(pattern):
    return list(sample_examples(Source(str(pattern)), Reading(), Path("cache")))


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

"""Each file format as people save it, and the limits on a record."""

import csv
import gzip
import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import core
from evals.probes import read_probes
from loaders.encode.examples import Reading
from loaders.read import readers
from loaders.read.readers import ReadOptions, read_records
from loaders.read.source import Source
from loaders.read.source_flags import described_sources
from loaders.tokenizing import CachedSource
from tests.helpers import BYTES, column, prose, train, write_jsonl
from tests.loaders.helpers import ROWS, TEXTS, examples

CLEAN = {
    "a.txt": "Café “au” lait\n\nand more\n",
    "a.jsonl": '{"text": "Café “au” lait"}\n{"text": "12"}\n',
    "a.json": '[\n {"text": "Café “au” lait"},\n {"text": "12"}\n]\n',
    "a.csv": "id,text\n1,Un café “au” lait\n2,12\n",
    "probes.csv": "year,sentence,phrase\n2020,Café “au” lait,lait\n",
    "mix.json": '[\n {"path": "a.jsonl", "name": "café", "weight": 2}\n]\n',
}
SAVINGS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no BOM": lambda text: text.encode("utf-16-le"),
    "cp1252": lambda text: text.encode("cp1252"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
}


def write_csv(path, delimiter, title=""):
    with open(path, "w", newline="", encoding="utf-8-sig") as file:
        file.write(title)
        csv.writer(file, delimiter=delimiter).writerows([[" ID", "Text "], *(row.values() for row in ROWS), []])


def dataset():
    return datasets.Dataset.from_list(ROWS)


def arrow_file(path):
    dataset().save_to_disk("saved")
    shutil.copy(next(Path("saved").glob("*.arrow")), path)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.jsonl", lambda path: write_jsonl(path, ROWS)),
        ("a.json", lambda path: write_jsonl(path, ROWS)),
        ("a.jsonl", lambda path: path.write_text(json.dumps(ROWS, indent=1))),
        ("a.JSON.gz", lambda path: path.write_bytes(gzip.compress(json.dumps(ROWS).encode()))),
        ("a.csv", lambda path: write_csv(path, ",")),
        ("a.csv", lambda path: write_csv(path, ";", title="My export, 2026\r\n\r\n")),
        ("a.tsv", lambda path: write_csv(path, "\t")),
        ("a.parquet", lambda path: dataset().to_parquet(path)),
        ("a.arrow", arrow_file),
        ("saved", lambda path: dataset().save_to_disk(path)),
        ("saved", lambda path: datasets.DatasetDict(train=dataset(), test=dataset().select([0])).save_to_disk(path)),
    ],
)
def test_every_format_gives_the_same_documents(name, write):
    write(Path(name))
    assert examples(Source(name)) == TEXTS


@given(
    st.sampled_from([".jsonl", ".json", ".csv", ".txt", ".parquet"]),
    st.binary() | st.text('{}[]",:;\n text1').map(str.encode),
)
def test_no_content_makes_a_reader_crash(suffix, content):
    Path(f"fuzz{suffix}").write_bytes(content)
    try:
        assert all(isinstance(record.columns, dict) for record in read_records(Path(f"fuzz{suffix}"), ReadOptions()))
    except core.UserError as error:
        assert f"fuzz{suffix}" in str(error)


def cached(path):
    return CachedSource(Source(str(path)), BYTES, Reading(), Path("cache")).parts[0].span.ids().tolist()


def result(name, content, folder="my dátá [1]"):
    path = Path(folder, name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    read = {"probes.csv": read_probes, "mix.json": described_sources}.get(name.lower(), cached)
    return read(str(path))


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", CLEAN)
def test_each_kind_of_file_in_each_encoding_under_any_name(name, saving):
    assert result(name.upper(), SAVINGS[saving](CLEAN[name])) == result(name, CLEAN[name].encode(), "clean")


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("a.jsonl", '\n\n{" Text ": "Café “au” lait"}\n \n{"TEXT": 12}'),
        ("a.jsonl", CLEAN["a.json"]),
        ("a.csv", "My export\n\n ID ;Text \n1;Un café “au” lait\n;\n2;12"),
        ("probes.csv", "Probes, 2026\nYear; Sentence; Phrase\n\n2020.0; Café “au” lait; lait\n"),
        ("mix.json", '\n[{" Path": "a.jsonl", "NAME": "café", "Weight": "2"}]'),
        ("mix.json", '{"path": "a.jsonl", "name": "café", "weight": 2.0}'),
    ],
)
def test_files_as_people_type_them(name, typed):
    assert result(name, typed.encode()) == result(name, CLEAN[name].encode(), "clean")


def test_strays_in_a_folder_change_nothing():
    for folder in ("clean", "strays"):
        Path(folder).mkdir()
        Path(folder, "a.txt").write_text(prose(400), encoding="utf-8")
    for name in (".DS_Store", "._a.txt", "Thumbs.db", "cover.JPG", "firmware.bin", "~$a.txt"):
        Path("strays", name).write_bytes(np.random.default_rng(0).bytes(1000))
    clean, strays = (train(name, vocab_size=300, out=f"out/{name}", max_steps=2) for name in ("clean", "strays"))
    assert column(strays, "train_loss") == column(clean, "train_loss")


def nested(depth):
    return '{"text": "a", "more": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", nested(101), "line 1: nested over 100 levels"),
        ("a.jsonl", nested(5000), "line 1: nested over 100 levels"),
        ("a.json", f"[{nested(5000)}]", "nested over 100 levels"),
        ("a.jsonl", json.dumps({"text": "a" * 200_000}), "line 1: over 100,000 characters"),
        ("a.json", json.dumps([{"text": "a" * 200_000}]), "item 1: a text of over 100,000 characters"),
        ("a.csv", "text\n" + "a," * 100_000, "line 2: over 100,000 characters"),
        ("a.csv", 'text\n"' + "a\n" * 100_000, "a cell of over 100,000 characters"),
        ("a.jsonl", json.dumps({"messages": [{"role": "user"}] * 2001}), "over 2,000 turns"),
    ],
    ids=range(8),
)
def test_a_record_past_a_limit_is_refused_by_name(name, content, message, monkeypatch):
    monkeypatch.setattr(readers, "_MAX_RECORD_CHARS", 100_000)
    assert result("deep.jsonl", nested(100).encode())
    with pytest.raises(core.UserError, match=message):
        result(name, content.encode())

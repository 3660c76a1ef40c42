"""Files as people save them, the limits on what they hold, and text that must stay text."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest

import core
import finetune_mix
from evals.probes import read_probes
from loaders import readers, templates
from loaders.sources import Source, described_sources
from loaders.tokenizing import CachedSource, Reading
from tests.helpers import BYTES, CPU, column, prose, train, write_jsonl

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


def test_a_conversation_whose_question_is_null_is_dropped_and_counted():
    turns = [[{"from": "human", "value": asked}, {"from": "gpt", "value": "b"}] for asked in ("a", None)]
    write_jsonl("a.jsonl", [{"conversations": conversation} for conversation in turns])
    got = CachedSource(Source("a.jsonl"), BYTES, Reading(), Path("cache"))
    assert (len(got.parts[0].lengths), got.account.counts) == (1, {"dropped: a user's turn with no text": 1})


def test_strays_in_a_folder_change_nothing():
    for folder in ("clean", "strays"):
        Path(folder).mkdir()
        Path(folder, "a.txt").write_text(prose(400), encoding="utf-8")
    for name in (".DS_Store", "._a.txt", "Thumbs.db", "cover.JPG", "firmware.bin", "~$a.txt"):
        Path("strays", name).write_bytes(np.random.default_rng(0).bytes(1000))
    clean, strays = (train(name, vocab_size=300, out=f"out/{name}", max_steps=2) for name in ("clean", "strays"))
    assert column(strays, "train_loss") == column(clean, "train_loss")


def test_a_mask_is_found_under_a_capital_name(tokens):
    (tokens / "train.bin").rename(tokens / "TRAIN.BIN")
    np.zeros(1100, "u1").tofile(tokens / "TRAIN_MASK.BIN")
    with pytest.raises(core.UserError, match="mask is all 0"):
        train(tokens)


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


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'a' * 10 ** 8 * 99 }}",
        "{{ 9 ** (9 ** 8) }}",
        "{{ 'a' | center(99999999999) }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set n = namespace(s='a') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% set s = 'a' * 9999 %}{% set t %}{% for a in range(9999) %}{{ s }}{% endfor %}{% endset %}",
        "{% for a in range(9999) %}{{ 'a' * 9999 }}{% endfor %}",
    ],
)
def test_a_template_cannot_take_all_the_time_or_memory(template, monkeypatch):
    monkeypatch.setattr(templates, "_MAX_RENDERED_CHARS", 2**20)
    monkeypatch.setattr(templates, "_MAX_TEMPLATE_STEPS", 2**14)
    with pytest.raises(core.UserError, match=r"chat template .*(over|above) \d"):
        templates.compile_template(template)()


def test_names_and_text_from_data_steer_neither_a_terminal_nor_a_spreadsheet(base, capsys):
    write_jsonl("a.jsonl", [{"text": f"\x1b[2J\x9b31m\x07 the cat sat on a mat {n}"} for n in range(30)])
    names = ["=1+1", "a;=cmd()", "b\n@SUM(1)", "\x1b]0;title\x07", "c\t-1"]
    entries = [{"path": "a.jsonl", "name": name} for name in names]
    finetune_mix.main(base=base, sources=entries, max_steps=1, sample_every=1, sample_prompts="\x1b[2J", **CPU)
    printed, log = "".join(capsys.readouterr()), Path("out/mix/log.csv").read_text(encoding="utf-8")
    assert printed.count("val_loss/") >= 3 * len(names)
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", printed + log)
    for delimiter in ",;\t":
        rows = list(csv.reader(log.splitlines(), delimiter=delimiter))
        assert len(rows) == 3
        assert not [cell for row in rows for cell in row if cell.strip('" ').startswith(tuple("=+-@"))]

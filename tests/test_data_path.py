"""Sources, the cache, packing and mixing."""

import csv
import gzip
import json
import shutil
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import core
import cpt
from loaders import source as source_module
from loaders import tokenizing
from loaders.mixing import Mix, deal
from loaders.packing import best_fit
from loaders.readers import ReadOptions, read_records
from loaders.sources import Source, corpus_sources, described_sources, weighted
from loaders.tokenizing import CachedSource, Reading, sample_examples
from tests.helpers import BYTES, ROOT, SCRIPTS, TINY, column, command, load, prose, run, train, write_jsonl
from tests.mock_hub import mock_hub, write_repository
from tests.processes import forked

TEXTS = ['def f():\n    return "a, b"', "007", "NA", SCRIPTS.replace("\r", "")]
ROWS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]


def examples(source, **reading):
    return list(sample_examples(source, Reading(**reading), Path("cache")))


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


def test_templates_fill_columns_and_evaluate_nothing():
    write_jsonl("a.jsonl", [{"Q": "{a}", "a": 1, "lang": "py"}, {"q": "x", "a": 2, "lang": "c"}])
    assert examples(Source("a.jsonl", template="{{{q}}}\n {a} {a[0]} {a!r}", where={"lang": "py"})) == [
        "{{a}}\n 1 {a[0]} {a!r}"
    ]


def cached(source, **reading):
    return CachedSource(source, BYTES, Reading(**reading), Path("cache"))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"title": "a", "url": "b"}], {"template": "{body}"}, r"line 1: no column 'body', only \['title', 'url'\]"),
        ([{"a": "x", "b": None}], {"template": "{a} {b}"}, r"'b' holds null.*\['a', 'b'\]"),
        ([{"a": ""}], {"template": "Question: {a}"}, "nothing in a.jsonl.*1 dropped: empty text"),
        ([{"a": "x"}], {"template": "a"}, "names no column"),
        ([{"text": "x", "lang": "c"}], {"where": {"lang": "py"}}, "nothing in a.jsonl.*filtered"),
        ([], {}, "nothing in a.jsonl"),
        ([{"text": "x"}], {"split": "dev"}, "no file named for the split"),
    ],
)
def test_a_source_that_cannot_work_is_refused(rows, options, message):
    write_jsonl("a.jsonl", rows)
    with pytest.raises(core.UserError, match=message):
        cached(Source("a.jsonl", **options))


def test_bad_rows_can_be_skipped_and_all_that_is_dropped_or_cut_is_counted():
    Path("a.jsonl").write_text('{"text": "abcdefgh"}\n{broken\n{"text": "a"}\n{"text": "abc"}\n')
    with pytest.raises(core.UserError, match=r"a\.jsonl, line 2: not valid JSON.*--skip_bad_rows"):
        cached(Source("a.jsonl"))
    got = cached(Source("a.jsonl"), skip_bad_rows=True, min_chars=2, max_chars=5)
    assert got.account.counts == {
        "dropped: not valid JSON": 1,
        "dropped: shorter than min_chars": 1,
        "cut at max_chars": 1,
    }
    assert got.parts[0].span.ids().tolist() == [*BYTES.encode(["abcdeabc"])[0], 0]  # a cut text gets no EOS


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        ("a=1,c=1", "names 'c', but the sources are a, b"),
        ("a=-1,b=2", "negative"),
        ("a=0,b=0", "above 0"),
        ("a", "look like"),
        ("a=nan", "negative"),
    ],
)
def test_a_bad_mix_is_refused(mix, message):
    with pytest.raises(core.UserError, match=message):
        weighted([Source("x", "a"), Source("y", "b")], mix)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[", "not valid JSON"),
        ("[{}]", "each have"),
        ('[{"path": "a", "wieght": 1}]', "'wieght'"),
        ('[{"path": "a", "weight": "x"}]', "number"),
        ("mix.json", "cannot read"),
    ],
)
def test_a_bad_list_of_sources_is_refused(text, message):
    with pytest.raises(core.UserError, match=message):
        described_sources(text)


def test_sub_folders_are_sources_unless_they_are_splits():
    for path in ("c/news/2026/a.jsonl", "c/web/b.jsonl", "c/manifest.json", "d/train/a.jsonl", "d/val/a.jsonl"):
        write_jsonl(path, ROWS)
    assert [source.name for source in corpus_sources("c")] == ["news", "web"]
    (whole,) = corpus_sources("d")
    assert (whole.files, whole.validation.files) == ([Path("d/train/a.jsonl")], [Path("d/val/a.jsonl")])


def test_no_source_or_file_is_lost_to_its_name_or_its_neighbours():
    for name, content in {
        "code/train.py": "a",
        "code/test_a.py": "b" * 99,
        "news/a.csv": "text\nc",
        "val/a.txt": "d",
    }.items():
        Path("c", name).parent.mkdir(parents=True, exist_ok=True)
        Path("c", name).write_text(content)
    assert {s.name: sorted(examples(s)) for s in corpus_sources("c")} == {"code": ["a", "b" * 99], "news": ["c"]}


def test_a_csv_typed_with_spaces_after_its_commas():
    Path("a.csv").write_text('id, text\n1, "one, two"\n')
    assert examples(Source("a.csv")) == ["one, two"]


def test_a_tsv_that_never_quotes_keeps_its_rows_and_nan_is_not_text():
    Path("a.tsv").write_text('id\ttext\n1\t"No," he said\n2\tplain\n3\t"Yes\n')
    assert examples(Source("a.tsv")) == ['"No," he said', "plain", '"Yes']
    assert examples(Source(write_jsonl("a.jsonl", [{"text": "a"}, {"text": float("nan")}]))) == ["a"]


def test_the_cache_follows_content_and_template_and_not_place():
    write_jsonl("a.jsonl", ROWS)
    first = cached(Source("a.jsonl")).parts[0].span.path
    shutil.move("a.jsonl", "moved.jsonl")
    assert cached(Source("moved.jsonl")).parts[0].span.path == first
    assert cached(Source("moved.jsonl", template="> {text}")).parts[0].span.path != first


BUILDER = f"""
import os, sys, time; sys.path.insert(0, {str(ROOT)!r})
from pathlib import Path
from loaders.cache import build_once
def build(folder):
    (folder / "half").touch()
    print("building", flush=True)
    os._exit(9) if sys.argv[1] == "die" else time.sleep(1)
    (folder / "rest").touch()
print(len(list(build_once(Path("cache"), ["key"], build).iterdir())))
"""


def test_after_a_killed_builder_one_of_several_processes_builds_and_all_get_it_whole():
    assert forked([sys.executable, "-c", BUILDER, "die"], ok=False).returncode == 9
    with ThreadPoolExecutor(2) as threads:
        racers = list(threads.map(forked, [[sys.executable, "-c", BUILDER, "live"]] * 2))
    assert sorted(racer.stdout for racer in racers) == ["2\n", "building\n2\n"]
    assert not list(Path("cache").glob("*.tmp"))


def test_pretraining_on_a_hub_dataset_trains_the_tokenizer_that_the_same_rows_in_a_file_give():
    rows = [{"text": prose(2, seed)} for seed in range(100)]
    train(write_jsonl("rows.jsonl", rows), max_steps=2, out="local")
    with mock_hub({"acme/stories": write_repository("stories", "default", {"train-0": rows})}) as env:
        forked(command("pretrain.py", data="acme/stories", vocab_size=300, max_steps=2, **TINY), env=env)
    assert (load()["step"], load()["tokenizer"]) == (2, load("local/last.pt")["tokenizer"])


def test_a_stream_with_the_wrong_columns_is_refused_unread_and_the_exit_is_clean():
    shards, fetched = {f"train-{n:02}": [{"a": prose(2, n), "b": "x"}] * 100 for n in range(20)}, set()
    with mock_hub({"acme/odd": write_repository("odd", "default", shards)}, lambda file: fetched.add(file.stem)) as env:
        done = run(command("pretrain.py", data="acme/odd", max_steps=2), env=env, ok=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "no known columns" in done.stderr
    assert 0 < len(fetched & shards.keys()) <= 2  # one for the columns, and one for the first rows


@given(st.lists(st.integers(1, 20), max_size=60))
def test_best_fit_equals_its_plain_definition(lengths):
    rooms = []
    for length in sorted(lengths, reverse=True):
        room = min((room for room in rooms if room >= length), default=None)
        rooms.remove(room) if room else None
        rooms.append((room or 20) - length)
    rows = best_fit(np.array(lengths, int), 20)
    assert sorted(20 - np.bincount(rows, lengths)) == sorted(rooms)


def mix_of(*chosen, **flags):
    settings = core.read_settings(cpt.__name__, {"seq_len": 32, "mix_by": "tokens", "cache_dir": "cache"} | flags)
    mix = Mix(chosen, BYTES, Reading(), settings)
    mix.pack()
    return mix


def pieces_of(row):
    """Each document in a row, as its inputs and targets; padding is left out."""
    cuts = np.flatnonzero(row.positions == 0)[1:]
    pairs = zip(np.split(row.inputs, cuts), np.split(row.targets, cuts), strict=True)
    return [(inputs.tolist(), targets.tolist()) for inputs, targets in pairs if inputs[0]]


def texts_in(rows, numbers):
    return [BYTES.decode(inputs) for number in numbers for inputs, _ in pieces_of(rows[number])]


@given(st.lists(st.text("abc", min_size=1, max_size=80), min_size=1, max_size=12), st.integers(2, 40))
def test_packing_keeps_every_target_once_and_splits_only_what_exceeds_a_row(texts, seq_len):
    write_jsonl("a.jsonl", [{"text": text} for text in texts])
    write_jsonl("v.jsonl", [{"text": "val"}])
    mix, expected = mix_of(Source("a.jsonl", "a"), seq_len=seq_len, val_data="v.jsonl"), []
    for ids in BYTES.encode(texts):
        inputs, targets = [*ids, 0], [*ids[1:], 0, core.IGNORE]  # EOS does not predict the next document
        expected += [(inputs[i : i + seq_len], targets[i : i + seq_len]) for i in range(0, len(ids), seq_len)]
    for epoch in range(2):
        got = [piece for number in range(len(mix)) for piece in pieces_of(mix[epoch * len(mix) + number])]
        assert sorted(got) == sorted(expected)


def test_a_mix_read_together_has_the_rows_that_stored_runs_were_given():
    for name, seed in (("a", 1), ("b", 2)):
        write_jsonl(f"{name}.jsonl", [{"text": text} for text in prose(80, seed).split("\n\n")])
    mix = mix_of(Source("a.jsonl", "a", 2.0), Source("b.jsonl", "b", 1.0), seq_len=64)
    for rows in (core.read_rows(mix, range(400)), [mix[number] for number in range(400)]):
        assert core.digest(np.array(rows).tobytes()) == "1eb14e4d122e848c8370d233"


@given(st.lists(st.integers(0, 50), min_size=1, max_size=6).filter(any), st.integers(0, 10**12))
def test_dealing_is_even_at_every_point_of_a_run(weights, number):
    shares = [Fraction(weight, sum(weights)) for weight in weights]
    before, after = np.array(deal(number, shares)), np.array(deal(number + 1, shares))
    assert sorted(after - before) == [0] * (len(shares) - 1) + [1]
    assert all(
        abs(count - number * share) <= len(shares) / 2 for count, share in zip(before.tolist(), shares, strict=True)
    )


@pytest.mark.parametrize("mix_by", ["tokens", "documents"])
def test_measured_shares_match_for_sources_of_3_and_3000_rows(mix_by):
    write_jsonl("few.jsonl", [{"text": f"f{n}" * 10} for n in range(3)])
    write_jsonl("many.jsonl", [{"text": f"m{n}"} for n in range(3000)])
    mix, measured = mix_of(Source("few.jsonl", "few", 0.3), Source("many.jsonl", "many", 0.7), mix_by=mix_by), Counter()
    for text in texts_in(mix, range(600)):
        measured[text[0]] += len(text) + 1 if mix_by == "tokens" else 1
    assert measured["f"] / measured.total() == pytest.approx(0.3, abs=0.01)


def test_without_weights_an_epoch_sees_each_document_once_and_no_copy_of_a_held_out_one():
    texts = [f"doc {n}" for n in range(200)]
    write_jsonl("a.jsonl", [{"text": text} for text in texts])
    write_jsonl("b.jsonl", [{"text": text} for text in texts[:70]])
    mix = mix_of(Source("a.jsonl", "a"), Source("b.jsonl", "b"), val_docs=5)
    held = {name: texts_in(rows, range(len(rows))) for name, rows in mix.val_sets.items()}
    assert (len(held["a"]), len(held["b"])) == (5, 5)
    epochs = [texts_in(mix, range(start, start + len(mix))) for start in (0, len(mix))]
    assert (
        sorted(epochs[0])
        == sorted(epochs[1])
        == sorted(t for t in texts + texts[:70] if t not in held["a"] + held["b"])
    )
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize("others", [[], [Source("b.jsonl", "b")]])
def test_a_validation_file_within_the_data_is_not_trained_on(others):
    write_jsonl("b.jsonl", ROWS)
    Path("d").mkdir()
    Path("d/held.txt").write_text(prose(99, words="ZZ ZZZ"))
    Path("d/rest.txt").write_text(prose(900), "utf-8")
    mix = mix_of(Source("d", "d"), *others, val_data="d/held.txt")
    assert "Z" not in "".join(texts_in(mix, range(len(mix))))


@pytest.fixture
def huge(monkeypatch):
    monkeypatch.setattr(source_module, "_HUGE_BYTES", 1000)
    monkeypatch.setattr(tokenizing, "_FIRST_PART_CHARS", 1000)
    for file in range(5):
        write_jsonl(f"huge/{file}.jsonl", [{"text": f"{file} {n:05}"} for n in range(1000)])


def test_a_huge_source_is_read_only_as_far_as_needed_and_a_larger_budget_only_appends(huge):
    small = mix_of(Source("huge", "huge"))
    small.read_for(60)
    assert sum(part.n_records for part in small.sources[0].cached.parts) < 500
    assert {text[0] for text in texts_in(small, range(60))} == set("01234")
    whole = mix_of(Source("huge", "huge"), epochs=1)
    whole.read_for(float("inf"))
    assert (texts_in(whole, range(60)), whole.fingerprint) == (texts_in(small, range(60)), small.fingerprint)
    everything = texts_in(whole, range(len(whole))) + texts_in(
        whole.val_sets["huge"], range(len(whole.val_sets["huge"]))
    )
    assert len(everything) == len(set(everything)) == 5000


def test_a_fraction_of_an_epoch_is_not_measured_on_the_part_read_so_far(huge):
    mix = mix_of(Source("huge", "huge"), epochs=0.1)
    mix.read_for(60)
    assert 0.1 * len(mix) >= 60


def test_pretraining_on_a_huge_source_goes_on_into_later_parts_as_one_run_would(huge):
    flags = {"vocab_size": 260, "schedule": "constant"}
    train("huge", max_steps=2, **flags)
    n_cached = len(list(Path("out/cache").iterdir()))
    resumed, whole = (train("huge", max_steps=30, out=out, **flags) for out in ("out", "whole"))
    assert n_cached < len(list(Path("out/cache").iterdir()))
    assert column(resumed, "train_loss") == column(whole, "train_loss")

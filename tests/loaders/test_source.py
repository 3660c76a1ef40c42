"""Sources: their lists, templates, sub-folders and bad rows."""

from pathlib import Path

import pytest

import core
from loaders.encode.examples import Reading
from loaders.read.source import Source
from loaders.read.source_flags import corpus_sources, described_sources, weighted
from loaders.tokenizing import CachedSource
from tests.helpers import BYTES, write_jsonl
from tests.loaders.helpers import ROWS, examples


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
    assert got.report.counts == {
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

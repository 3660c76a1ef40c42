"""tools.clean, and its steps."""

import inspect
import json
import random
import shutil
import signal
import sys
import textwrap
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import core
from loaders.clean import chunks, filters
from loaders.clean.masks import MASKS, masked
from loaders.read import processes
from loaders.read.source import Source
from tests.helpers import ROOT, read_jsonl, train, write_jsonl
from tests.loaders.document_files import article, docx, page, pdf, sentences, write
from tests.processes import forked
from tools import clean

HINDI = "किताब पानी शहर बच्चे सड़क मौसम बाज़ार खेती नदी पहाड़ दुकान सरकार विद्यालय परिवार यात्रा भोजन है में और का".split()
CHINESE = "学校 城市 天气 朋友 工作 历史 音乐 电脑 河流 市场 我们 今天 发现 喜欢 需要 认为 已经 因为 所以 的".split()
GERMAN = "Der Hund läuft über die Straße, weil die Kinder heute nicht zur Schule gehen müssen und draußen spielen. "


def lines_of(words, space, stop, n_words=12, n_lines=12):
    rng = random.Random(0)
    return "\n".join(space.join(rng.sample(words, n_words)) + stop for _ in range(n_lines))


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    monkeypatch.setattr(processes, "count_workers", lambda most: 1)


def cleaned(texts, **flags):
    """The texts that are kept, and the step that removed each of the others."""
    write_jsonl("pile/a.jsonl", [text if isinstance(text, dict) else {"text": text} for text in texts])
    clean.main(data="pile", overwrite=True, **flags)
    removed = read_jsonl("clean/report/removed.jsonl")
    return [row.get("text", row) for row in read_jsonl("clean/documents.jsonl")], [row["removed_by"] for row in removed]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_pile_becomes_sources_to_mix_and_stays_as_it_was(capsys):
    for number in range(6):
        write(f"pile/web/{number}.html", page(article(number)))
        write(f"pile/books/{number}.docx", docx(article(10 + number)))
    write("pile/web/again.pdf", pdf([article(0).replace(". ", ".\n").split("\n")]))
    write("pile/books/scan.pdf", pdf([[]]))
    before = contents("pile")
    clean.main(data="pile")
    assert contents("pile") == before
    assert [row["text"] for row in read_jsonl("clean/web/documents.jsonl")] == list(map(article, range(6)))
    (removed,) = read_jsonl("clean/report/removed.jsonl")
    assert (removed["removed_by"], removed["file"]) == ("copies", "pile/web/again.pdf")
    report = Path("clean/report/report.txt").read_text()
    assert report in capsys.readouterr().out
    assert "pile/books/scan.pdf" in report and sentences(1, 0)[0] in report
    assert [line.split()[-3] for line in report.splitlines() if line.startswith(("read", "- copies", "kept"))] == [
        "13",
        "1",
        "12",
    ]

    assert [path.name for path in Source("clean").files] == ["documents.jsonl"] * 2
    assert "val_loss/books" in train("clean", mix="books=1,web=1", max_steps=1, vocab_size=300)[-1]


def test_the_defaults_harm_no_code_verse_hindi_or_chinese():
    refrain = "And the wind blew cold\n  and the night was long\n"
    verse = "\n".join(f"{' '.join(line.split()[:5])}\n{refrain}" for line in sentences(8, 0))
    haiku = "An old silent pond\nA frog jumps in\nSplash"
    texts = [
        inspect.getsource(textwrap.TextWrapper),
        verse,
        haiku,
        lines_of(HINDI, " ", "।"),
        lines_of(CHINESE, "", "。"),
    ]
    assert cleaned(texts) == (texts, [])


@pytest.mark.parametrize("name", filters.FILTERS)
@pytest.mark.parametrize(
    "text", [article(0), lines_of(HINDI, " ", "।"), lines_of(CHINESE, "", "。")], ids="en hi zh".split()
)
def test_prose_in_any_script_passes_each_filter(name, text):
    assert filters.FILTERS[name](text) == ""


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("junk", "Page not found.", "under 50 words"),
        ("junk", "a b " * 40, "very short or long words"),
        ("junk", "#sale " * 60, "many hashes or ellipses"),
        ("junk", "\n".join(f"- {line}" for line in sentences(9, 0)), "nearly all bullet points"),
        ("junk", "\n".join(f"{line}.." for line in sentences(9, 0)), "lines that trail off"),
        ("junk", "price 1999 " * 30, "many words without a letter"),
        ("repetition", f"{article(0)}\n\n" * 2, "repeated paragraphs"),
        ("repetition", f"{article(0)}\n" + "Buy\n" * 4, "repeated lines"),
        ("repetition", article(0) + " cheap pills" * 20, "repeated phrases"),
        ("repetition", f"{article(0)} {' '.join(sentences(2, 0))}", "repeated phrases"),
        ("fineweb", article(0).replace(".", ""), "few lines end in punctuation"),
        ("fineweb", "\n".join(f"Item {n}." for n in range(30)), "a list of short items"),
    ],
)
def test_each_rule_catches_its_kind(name, text, reason):
    assert filters.FILTERS[name](text) == reason


def test_filters_apply_on_request_and_never_to_source_files():
    write("pile/a.py", "x = 1\n" * 9)
    assert cleaned([article(0), "Not found."], filters="repetition, junk") == ([article(0), "x = 1\n" * 9], ["junk"])


def test_lines_that_recur_across_a_site_go_and_its_code_and_headings_stay():
    def body(number):
        code = "import numpy as np\nRUN apt install build-essential python3-pip git\n/// The base class of all nodes\n}"
        return article(number).replace("\n", f"\n{code}\n", 1).replace(".\nThe", ".\nExample\nThe")

    def on(host, number, text):
        return {"text": f"Home\nShop\n{text}\nWe use cookies.", "url": f"https://{host}/{number}"}

    rows = [on("a.test", number, body(number)) for number in range(6)] + [on("b.test", 0, article(9))] * 6
    versions = [{"text": f"{article(8)}\nDay {number}", "url": f"https://c.test/{number}"} for number in range(6)]
    kept, steps = cleaned(rows + versions, filters="site_lines")
    assert kept == [*map(body, range(6)), rows[-1]["text"], versions[0]["text"]]
    assert steps == ["copies"] * 10
    assert "6 | We use cookies." in Path("clean/report/report.txt").read_text()


def test_a_document_must_be_mostly_in_a_wanted_language():
    texts = [GERMAN * 3, article(0), f"{GERMAN * 2}\n{article(1)}\n{article(2)}", lines_of(HINDI, " ", "।")]
    assert cleaned(texts, language="de,HI") == ([texts[0], texts[3]], ["language"] * 2)


def test_what_gives_a_benchmark_away_is_removed_and_other_rows_pass_unchanged():
    questions = [{"question": " ".join(sentences(2, 900 + n)), "answer": f"#### {n}"} for n in range(9)]
    write_jsonl("quiz/test.jsonl", questions[:8])
    quoting = f"{article(1)}\n{questions[3]['question'].upper()}\n{article(2)}"
    kept, steps = cleaned([article(0), quoting, questions[5], questions[8]], exclude="quiz")
    assert (kept, steps) == ([article(0), questions[8]], ["exclude"] * 2)


PEM = "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----".format("\n".join(["Ab1/" * 16] * 3))


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("To a.b+c@mail.uni.test.", "To email@example.com."),
        ("请写信给a@b.test谢谢", "请写信给email@example.com谢谢"),
        ("josé@uni.test", "email@example.com"),
        ("key = load_pretrained_model_v2_weights(x@self.weight) git@host.test:a/b", None),
        ("id AKIA" + "A1" * 8, "id <KEY>"),
        ("'hf_" + "aB" * 17 + "'", "'<KEY>'"),
        ("sk-proj-" + "aB1_" * 9, "<KEY>"),
        ('API_KEY = "' + "a1" * 16 + '"', 'API_KEY = "<KEY>"'),
        (f"So:\n{PEM}\nDone.", "So:\n<KEY>\nDone."),
        (PEM[:96], "<KEY>"),
        (PEM[97:], "<KEY>"),
        ("@property logo@2x.png a @ b key = compute_the_key_of_this(x) sk-learn-is-a-library-for-all", None),
    ],
)
def test_masks(text, want):
    assert masked(text, MASKS, Counter()) == (want or text)


@given(st.lists(st.sampled_from(["a@b.test", "ghp_" + "a1" * 18, "word", "é", "x=1"]), max_size=9))
def test_masking_leaves_no_secret_and_all_else(words):
    got = masked({"turns": [" ".join(words)]}, MASKS, Counter())["turns"][0].split()
    assert got == [{"a": "email@example.com", "g": "<KEY>"}.get(word[0], word) for word in words]


def test_with_a_mask_no_file_in_the_output_has_the_address():
    write("clean/cache/mine.txt", "Not the tool's")
    for name in ("a", "by_me@uni.test"):
        write(f"pile/{name}.html", page(f"Write to me@uni.test. {article(0)}"))
    clean.main(data="pile", mask="emails")
    assert not [path for path, content in contents("clean").items() if b"uni.test" in content]
    assert Path("clean/cache/mine.txt").exists()
    assert "masked: 1 emails" in Path("clean/report/report.txt").read_text()


KILLED = """
import os, sys; sys.path.insert(0, {root!r})
from loaders.clean import chunks, steps
from tools import clean
chunks._CHUNK_CHARS = 2000
plain = {place}
def dying(*given):
    if {condition}:
        os.kill(os.getpid(), 9)
    return plain(*given)
{place} = dying
clean.main(data="pile", filters="site_lines,junk")
"""


@pytest.mark.parametrize(
    ("place", "condition", "n_left"),
    [
        ("chunks.write_chunk", "given[0].name == '3.read'", 8),
        ("steps._filter_chunk", "given[-1] == 5", 3),
        ("clean.Summary.add", "given[1].text.endswith('!')", 0),
        ("clean.Path.replace", "given[1].name == 'report'", 0),
    ],
)
def test_after_a_kill_the_same_command_does_only_the_rest(monkeypatch, place, condition, n_left):
    monkeypatch.setattr(chunks, "_CHUNK_CHARS", 2000)
    write_jsonl(
        "pile/a.jsonl", [{"text": article(n % 25) + "!" * (n == 20), "url": "http://a.test"} for n in range(32)]
    )
    with monkeypatch.context() as patch:
        patch.setattr(processes, "count_workers", lambda most: 2)
        clean.main(data="pile", filters="site_lines,junk", out="whole")
    script = KILLED.format(root=str(ROOT), place=place, condition=condition)
    assert forked([sys.executable, "-c", script], ok=False).returncode == -signal.SIGKILL

    filtered = []
    monkeypatch.setitem(filters.FILTERS, "junk", lambda text: filtered.append(text) or "")
    clean.main(data="pile", filters="site_lines,junk")
    assert contents("clean") == contents("whole")
    assert len(filtered) == 4 * n_left


def test_a_sites_assets_are_no_sources_and_every_split_is_there_for_the_asking():
    for number, name in enumerate(("a.htm", "b.html", "dev/c.html", "a-Dateien/advert.html")):
        write(f"pile/{name}", page(article(number)))
    for name in ("_static/jquery.js", "_sources/b.rst.txt"):
        write(f"pile/{name}", name)
    clean.main(data="pile", split="all")
    files = {row["file"] for path in Source("clean", split="all").files for row in read_jsonl(path)}
    assert files == {"pile/a.htm", "pile/b.html", "pile/dev/c.html"}


def test_another_result_replaces_all_of_the_earlier_one():
    for name in ("a", "b"):
        write_jsonl(f"pile/{name}/rows.jsonl", [{"text": name}])
    clean.main(data="pile")
    shutil.rmtree("pile/b")
    clean.main(data="pile", overwrite=True)
    assert [json.loads(path.read_text())["text"] for path in Source("clean").files] == ["a"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"out": "pile"}, "lies within the data"),
        ({"out": "pile/clean"}, "lies within the data"),
        ({"data": "done/documents.jsonl", "out": "done", "overwrite": True}, "the data within it"),
        ({"out": "done"}, "cleaned already"),
        ({"out": "mine", "overwrite": True}, "give an empty folder"),
        ({"filters": "gopher"}, "give any of site_lines,junk"),
        ({"mask": "phones"}, "give any of emails,keys"),
        ({"language": "german"}, "ISO 639"),
        ({"filters": "junk"}, "no document is left"),
    ],
)
def test_mistakes_are_explained_and_harm_nothing(flags, message):
    write("pile/a.txt", "Some text.")
    write("mine/documents.jsonl", "{}")
    clean.main(data="pile", out="done")
    before = [contents(name) for name in ("pile", "mine", "done")]
    with pytest.raises(core.UserError, match=message):
        clean.main(**{"data": "pile"} | flags)
    assert [contents(name) for name in ("pile", "mine", "done")] == before

"""Pages, PDFs, books, web archives, and text that is plainly structured."""

import gzip
import http.server
import io
import json
import shutil
import sys
import threading
from pathlib import Path

import brotlicffi
import pytest
from hypothesis import given
from hypothesis import strategies as st

import core
import cpt
import sft
from loaders.read import divided_text, documents, extraction, processes
from loaders.read.data_files import Formats
from loaders.read.pdf_pages import text_of_pages
from loaders.read.readers import ReadOptions
from loaders.read.source import Source
from runtime.checkpoint import write_checkpoint
from tests.helpers import CPU, ROOT, assert_same_weights, evaluated, load, prepared, sampled, train, write_jsonl
from tests.loaders.document_files import PASSWORD, article, docx, epub, page, pdf, sentences, warc, write, zipped
from tests.loaders.helpers import pairs

CASES = ROOT / "tests/cases"


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    monkeypatch.setattr(processes, "count_workers", lambda most: 1)


def read(path, **formats):
    """The texts, and what the plan says of them."""
    options = ReadOptions()
    records = Source(str(path), formats=Formats(**formats)).records(Path("cache"), options, interleaved=False)
    return [record.columns["text"] for record in records], "\n".join(options.report.lines())


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("a.html", "utf-8"),
        ("a.HTM", "cp1252"),
        ("a.html", "utf-16"),
        ("index.php?id=3", "utf-8"),
        ("index.php", "utf-8"),
        ("a.txt", "utf-8-sig"),
    ],
)
def test_a_page_gives_its_main_text(name, encoding):
    text = article(0) + " Ça coûte très cher à Noël, déjà."
    write(f"pile/{name}", page(text, f'<meta charset="{encoding}">').encode(encoding))
    assert read("pile") == ([text], "")


def test_a_short_page_does_not_get_its_menus_back():
    assert read(write("a.html", page("A short note about nothing much.")))[0] == ["A short note about nothing much."]


def test_code_in_a_page_keeps_its_lines_and_indentation():
    code = "if (a) {\n\treturn  b;\n \n}"
    (text,), _ = read(write("a.html", page(f"{article(0)}\n\n<dl><dt>f</dt><dd><p>So:</p><pre>{code}</pre></dd></dl>")))
    assert f"\n{code}" in text


def test_a_pages_encoding_is_found_behind_its_scripts():
    text = "Съешь же ещё этих мягких французских булок, да выпей чаю. " * 6 + "Вот и всё."
    assert read(write("a.html", page(text, f"<script>{'a;' * 200_000}</script>").encode("cp1251")))[0] == [text]


def test_markup_is_there_for_the_asking():
    html = page(article(0))
    write("pile/a.html", html)
    write("pile/b.warc", warc([("http://a.test/", 200, "text/html", html.encode())]))
    assert read("pile") == ([article(0)] * 2, "")
    assert "".join(read("pile", markup=True)[0]) == 2 * html


def test_nothing_that_a_page_links_to_is_fetched():
    asked = []
    handler = type("Handler", (http.server.BaseHTTPRequestHandler,), {"do_GET": lambda self: asked.append(self.path)})
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a"
        head = f'<meta http-equiv="refresh" content="0;url={url}"><link rel="canonical" href="{url}">'
        html = page(f'{article(0)}\n\n<p><img src="{url}"><iframe src="{url}"></iframe></p>', head)
        (text,), _ = read(write("a.html", html.replace("html>", f'html SYSTEM "{url}">', 1)))
        server.shutdown()
    assert text.split() == article(0).split() and not asked


def test_what_a_browser_saves_beside_a_page_is_not_trained_on_but_a_repositorys_scripts_are():
    for name in ("saved/a.html", "saved/a_files/frame.html", "repo/index.html"):
        write(name, page(article(0)))
    for name in ("saved/a_files/jquery.js", "saved/a_files/b.js", "repo/a.js", "repo/b.js"):
        write(name, "var a = 1;")
    Path("saved/gone.js").symlink_to("nowhere")
    assert [len(Source(name).files) for name in ("saved", "repo")] == [1, 3]


def test_a_title_names_no_split_but_a_folder_does():
    for name in ("how-to-train-a-dog.pdf", "blood-test.pdf", "dev.htm", "val/a.pdf"):
        write(f"pile/{name}", pdf([["a"]]))
    assert (len(Source("pile").files), Source("pile").validation.files) == (3, [Path("pile/val/a.pdf")])


def test_a_pdf_loses_its_running_heads_page_numbers_and_breaks_in_words():
    bodies = [sentences(4, seed) for seed in range(6)]
    pages = [["The Book of Things", *body, f"{11 + n} Chapter {'AAABBC'[n]}"] for n, body in enumerate(bodies)]
    pages[1][2:2] = ["It is a well-known and recom-", "mended thing, and a well-", "known one."]
    bodies[1][1:1] = ["It is a well-known and recommended thing, and a well-known one."]
    pages[2][-2] += " It is cer-"
    pages[3][1] = "tainly so."
    bodies[2][-1] += " It is certainly so."
    del bodies[3][0]
    assert read(write("a.pdf", pdf(pages))) == (["\n".join(line for body in bodies for line in body)], "")


@given(st.lists(st.integers(1, 6), min_size=1, max_size=9), st.integers(1, 500), st.booleans())
def test_pages_keep_all_their_text_and_lose_only_their_numbers(lengths, first, is_numbered):
    bodies = [sentences(length, seed) for seed, length in enumerate(lengths)]
    is_numbered &= len(bodies) > 1
    pages = ["\r\n".join(body + [f"- {first + n} -"] * is_numbered) for n, body in enumerate(bodies)]
    assert text_of_pages(pages).split("\n") == [line for body in bodies for line in body]


def test_word_files_and_books_are_read_whole_and_in_order():
    assert read(write("a.docx", docx("One & two.\nनमस्ते".replace("&", "&amp;"), cell="In a table")))[0] == [
        "One & two.\n\nनमस्ते\n\nIn a table"
    ]
    assert read(write("a.epub", epub(["First\n你好", "Second", "Third"])))[0] == ["First\n\n你好\n\nSecond\n\nThird"]


def test_emphasis_within_a_book_adds_no_spaces():
    line = "<span>T</span>he “<i>Emma</i>” of <i>Tom</i>’s, H<sub>2</sub>O, 中<b>文</b>字"
    assert read(write("a.epub", epub([line])))[0] == ["The “Emma” of Tom’s, H2O, 中文字"]


@pytest.mark.parametrize("n_pages", [2, 6])
@pytest.mark.parametrize("line", ["{}. Take the {} and stir", "We had {} of the {} kind.", "{0} {0}7 {0}9 12 {1}"])
def test_a_pdfs_body_keeps_its_numbered_lines(n_pages, line):
    pages = [f"{sentences(1, n)[0]}\n{line.format(n + 1, 'abcdef'[n])}" for n in range(n_pages)]
    assert text_of_pages(pages) == "\n".join(pages)


def test_a_long_book_is_cut_into_documents_and_loses_nothing():
    book = "\n".join(sentences(1500, 0))
    texts, _ = read(write("a.docx", docx(book)))
    assert len(texts) > 5 and "".join(texts).split() == book.split()


def test_a_web_archive_gives_its_pages_and_counts_the_rest():
    responses = [
        ("http://a.test/1", 200, "text/html; charset=utf-8", page(article(1)).encode()),
        ("http://a.test/2", 404, "text/html", page(article(2)).encode()),
        ("http://a.test/3", 200, "image/png", b"\x89PNG"),
        ("http://a.test/4", 200, "application/pdf", pdf([["A paper."]])),
    ]
    texts, said = read(write("a.warc.gz", gzip.compress(warc(responses))))
    assert texts == [article(1), "A paper."]
    assert "1 dropped: errors or redirects" in said and "1 dropped: neither pages nor PDFs" in said
    for name, content in (("b.warc", warc(responses)), ("b.warc.gz", gzip.compress(warc(responses), 0))):
        texts, said = read(write(name, content[:-200]))
        assert texts in ([], [article(1)]) and f"damaged or cut short, in: {name}" in said


@pytest.mark.parametrize(("name", "count"), [("crawl.warc.wet.gz", 40), ("stories.txt", 60)])
def test_a_wet_file_and_a_file_of_stories_give_their_documents(name, count):
    texts, _ = read(CASES / name)
    assert len(texts) == count
    assert all(text.startswith("One day a") and text.endswith("that night.") for text in texts)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows", '{"text": "A\\n\\nOne."}\r\n{"text": "B\\n\\nTwo & three."}'),
        ("rows.txt", '{"text": "A\\n\\nOne."}\n\n{"text": "B\\n\\nTwo & three."}\n'),
        ("rows.jsonl.1", '[\n  {"text": "A\\n\\nOne."},\n  {"text": "B\\n\\nTwo & three."}\n]'),
        ("AA/wiki_00", '<doc id="1" title="A">\nA\n\nOne.\n\n</doc>\n<doc id="2">\nB\n\nTwo &amp; three.\n</doc>\n'),
        ("a.txt", "A\r\n\r\nOne.\r\n<|endoftext|>\r\nB\r\n\r\nTwo & three."),
        ("a.txt", "A\n\nOne.<|endoftext|>B\n\nTwo & three.<|endoftext|>"),
        ("a.txt", "A\n\nOne. <|endoftext|> B\n\nTwo & three."),
    ],
)
def test_what_is_plainly_structured_is_not_read_as_prose(name, content, encoding):
    write(f"pile/{name}", content.encode(encoding))
    assert read("pile")[0] == ["A\n\nOne.", "B\n\nTwo & three."]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", 'GPT-2 ends a text with <|endoftext|>, or "<|endoftext|>".'),
        ("a.php", "<html><body><?php echo 1; ?></body></html>"),
        ("a.txt", '{"title": "A"}\nOnce upon a time.'),
        ("a.py", "END = '''\n<|endoftext|>\n'''"),
    ],
)
def test_text_that_only_mentions_a_format_stays_text(name, text):
    assert read(write(name, text)) == ([text], "")


@given(st.lists(st.text("ab \n<|", max_size=30).map(str.strip)), st.integers(16, 40))
def test_stories_are_the_same_wherever_a_block_ends(stories, block_chars):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(divided_text, "_BLOCK_CHARS", 2 * block_chars)
        assert list(divided_text.stories_in(io.StringIO("".join(f"{s}\n<|endoftext|>\n" for s in stories)))) == stories


@pytest.mark.parametrize("stories", [["故事。", "这是"], ['"Bye."', "Once"], ["End.", '"Hi"']])
def test_stories_may_end_and_begin_in_any_way(stories):
    assert read(write("a.txt", "<|endoftext|>".join(stories)))[0] == stories


def test_a_web_archives_pages_may_be_compressed_and_binary_is_no_text():
    body = brotlicffi.compress(page(article(0)).encode())
    kinds = ["text/html\r\nContent-Encoding: br", "text/html\r\nContent-Encoding: unknown"]
    texts, said = read(write("a.warc", warc([("http://a.test/", 200, kind, body) for kind in kinds])))
    assert texts == [article(0)] and "1 dropped: damaged" in said


def test_a_wikis_dump_is_refused_with_advice():
    with pytest.raises(core.UserError, match="run WikiExtractor"):
        read(write("enwiki.xml", '<mediawiki xml:lang="en"><page></page></mediawiki>'))


def test_files_that_give_no_text_are_named_and_counted(monkeypatch):
    monkeypatch.setitem(documents.MOST_BYTES, "html", 2**20)
    monkeypatch.setattr(documents, "_MOST_XML_BYTES", 2**21)
    good = pdf([["Some text."]])
    drm = {"META-INF/encryption.xml": "<encryption/>", "c1.xhtml": "\x07\x13 noise"}
    faults = {
        "scanned": {"scan.pdf": pdf([[], []])},
        "encrypted, in": {"locked.epub": epub(["a"], **drm), "locked.pdf": pdf([["a"]], PASSWORD)},
        "encrypted, or in Word's old format": {"locked.docx": b"\xd0\xcf\x11\xe0" + bytes(99)},
        "damaged": {"cut.docx": docx("a")[:-9], "cut.epub": zipped({"a": "b"}), "cut.pdf": good[:99]},
        "without text": {"app.html": "<html><body><div id=root></div></body></html>", "empty.html": ""},
        "over 1 MB when unpacked": {"bomb.html.gz": gzip.compress(b" " * 2**22)},
        "over 2 MB when unpacked": {"bomb.docx": docx(" " * 2**22)},
        "most pages have no text": {"good.pdf": pdf([["Some text."], [], []])},
    }
    for name, content in (item for files in faults.values() for item in files.items()):
        write(f"pile/{name}", content)
    texts, said = read("pile")
    assert texts == ["Some text."]
    for fault, files in faults.items():
        (line,) = (line for line in said.splitlines() if line.startswith(fault))
        assert line.endswith(", ".join(f"pile/{name}" for name in files))
    assert "2 dropped: encrypted\n" in said and "3 dropped: damaged" in said


def test_without_the_extra_the_message_names_it_and_the_cache_still_serves(monkeypatch):
    assert read(write("a.pdf", pdf([["One."]])))[0] == ["One."]
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    assert read(shutil.move("a.pdf", "moved.pdf"))[0] == ["One."]
    with pytest.raises(core.UserError, match=r"reading moved\.pdf needs 'pypdfium2'.*documents extra"):
        read(write("moved.pdf", pdf([["Another."]])))


def test_extraction_goes_on_within_an_archive_and_workers_give_the_same(monkeypatch):
    write("a.warc", warc([(f"http://a.test/{n}", 200, "text/html", page(article(n)).encode()) for n in range(40)]))
    monkeypatch.setattr(processes, "count_workers", lambda most: 2)
    assert read("a.warc")[0] == list(map(article, range(40)))

    (extract,) = Path("cache/extracts").iterdir()
    lines = extract.read_bytes().splitlines(keepends=True)
    extract.rename(extract.with_suffix(".part")).write_bytes(b"".join(lines[:37]) + lines[37][:50])
    calls = []
    monkeypatch.setattr(processes, "count_workers", lambda most: 1)
    monkeypatch.setattr(extraction, "text_of_document", lambda *a: calls.append(a) or documents.text_of_document(*a))
    assert (read("a.warc")[0], len(calls)) == (list(map(article, range(40))), 3)


def test_pretraining_sizes_its_tokenizer_by_the_text_and_not_by_the_markup(capsys):
    for number in range(30):
        write(f"pile/{number}.html", page(article(number), f"<style>{'a{} ' * 10**5}</style>"))
    model, _, _ = prepared("pile", size="1m")
    assert "training a tokenizer of 1024 ids" in capsys.readouterr().out
    assert model.vocab_size <= 1024


def test_other_recipes_and_tools_read_documents_and_a_paper_beside_pairs_is_left(base, capsys):
    for number in range(4):
        write(f"corpus/papers/{number}.pdf", pdf([article(number).split("\n")]))
    cpt.main(base=base, data="corpus", dry_run=True, **CPU)
    assert "example   from papers" in capsys.readouterr().out

    as_text = write_jsonl("a.jsonl", [{"text": "The cat sat."}])
    as_docx = write("b.docx", docx("The cat sat."))
    one, other = evaluated(capsys, ckpt=base, data=f"{as_text},{as_docx}")
    assert one["loss"] == other["loss"]
    assert sampled(capsys, ckpt=base, prompt_file=as_docx, max_new_tokens=1)[0]["prompt"] == "The cat sat."

    write_jsonl("corpus/papers/rows.jsonl", pairs(20))
    sft.main(base=base, data="corpus/papers", dry_run=True, **CPU)
    assert "unread, since they do not look like data beside the rest: corpus/papers/0.pdf" in capsys.readouterr().err


def test_a_run_that_began_on_raw_pages_resumes_on_them():
    for number in range(20):
        write(f"pile/{number}.html", page(article(number)))
    flags = {"vocab_size": 300, "schedule": "constant", "markup": True}
    train("pile", max_steps=2, **flags)
    shutil.copytree("out", "whole")
    train("pile", max_steps=4, out="whole", **flags)
    saved = load()
    for name in ("reads_documents", "mix"):
        del saved["resume"]["choices"][name]
    write_checkpoint(saved, Path("out/last.pt"))
    write("pile/unread.pdf", pdf([sentences(9, 0)]))
    train("pile", max_steps=4, **flags | {"markup": False})
    assert_same_weights("out/last.pt", "whole/last.pt")
    assert json.loads(Path("out/settings.json").read_text())["markup"] is False

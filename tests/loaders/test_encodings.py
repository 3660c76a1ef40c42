"""Encodings are guessed and named, or given."""

import gzip
import zipfile
from pathlib import Path

import pytest

import core
from loaders.encode.examples import Reading
from loaders.read.source import Source
from loaders.tokenizing import CachedSource
from tests.helpers import BYTES, sampled

TEXTS = {
    "cp1250": "Wieczorem pójdziemy na długi spacer, bo księżyc świeci nad rzeką i słychać żaby.\n",
    "iso8859-2": "Wieczorem pójdziemy na długi spacer, bo księżyc świeci nad rzeką i słychać żaby.\n",
    "cp1254": "Akşam olunca çocuklar bahçede oynadı, sonra ışıkları söndürüp yatağa gittiler.\n",
    "cp1251": "Вечером мы пойдём гулять вдоль реки, потому что светит луна.\n",
    "gbk": "We walk along the river in the evening. 晚上我们沿着河边散步。\n",
    "shift_jis": "夕方、私たちは川沿いを散歩します。\n",
    "cp1252": "It’s a “café” by the river – and it costs 5€.\n",
    "utf-32": "नमस्ते दुनिया\n",
}
OPENING = "Nothing but ASCII is in this line.\n" * 4000


def read(content, name="a.txt", **source):
    Path(name).write_bytes(content)
    got = CachedSource(Source(name, **source), BYTES, Reading(), Path("cache"))
    return BYTES.decode(got.parts[0].span.ids().tolist()), "\n".join(got.report.lines())


@pytest.mark.parametrize("encoding", TEXTS)
def test_a_guess_is_right_and_named(encoding):
    text, report = read((TEXTS[encoding] * 9).encode(encoding))
    assert text == TEXTS[encoding] * 9
    assert report.startswith("read as ") and report.endswith("--encoding, or save as UTF-8): a.txt")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (OPENING + TEXTS["cp1252"], "cp1252"),
        (OPENING + TEXTS["utf-32"], "utf-8"),
        ("\x1b[31mred\x1b[0m\n" * 9, "utf-8"),
    ],
    ids=["late cp1252", "late UTF-8", "a coloured log"],
)
def test_a_long_ascii_opening_or_control_characters_mislead_nothing(text, encoding):
    got, report = read(text.encode(encoding))
    assert (got, bool(report)) == (text, encoding != "utf-8")


def test_a_stray_byte_is_refused_with_its_line_and_the_remedy_works():
    hindi = TEXTS["utf-32"] * 3000
    early, late = b"It\x92s\n" + (OPENING + hindi).encode(), hindi.encode() + b"It\x92s\n"
    for content, line in ((early, 1), (late, 3001), ("café\nNoël\n".encode() + b"\xe9 \n", 3)):
        with pytest.raises(core.UserError, match=rf"a\.txt, line {line}: .* not utf-8.*--encoding=utf-8"):
            read(content)
    for content in (early, late):
        text, report = read(content, encoding="utf-8")
        assert hindi in text and "It\ufffds" in text and report.startswith("1 have \ufffd")


def test_a_given_encoding_overrides_the_guess():
    assert read(b"\xa35", encoding="cp1252") == ("£5", "")
    assert read("a".encode("utf-8-sig"), encoding="UTF8") == ("a", "")
    with pytest.raises(core.UserError, match="--encoding=utf-9 is unknown"):
        read(b"a", encoding="utf-9")


def test_a_prompt_file_is_read_likewise(base, capsys):
    Path("p.txt").write_text(TEXTS["cp1250"], "cp1250")
    for flags, encoding in (({}, "cp1250"), ({"encoding": "cp1252"}, "cp1252")):
        (sample,) = sampled(capsys, ckpt=base, prompt_file="p.txt", max_new_tokens=1, **flags)
        assert sample["prompt"] + "\n" == Path("p.txt").read_text(encoding)


def test_the_content_tells_the_compression():
    with zipfile.ZipFile("b.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.txt", "zipped")
    assert read(Path("b.zip").read_bytes(), "a.txt.zip")[0] == "zipped"
    assert read(b"unpacked by a browser", "a.txt.gz")[0] == "unpacked by a browser"
    assert read(gzip.compress(b"one ") + gzip.compress(b"two"), "a.txt.gz")[0] == "one two"

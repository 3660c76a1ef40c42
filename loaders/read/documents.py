"""The text of a web page, a PDF, a Word file or an EPUB, each by a library. Nothing is fetched or run."""

import importlib
import io
import logging
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from loaders.read.pdf_pages import text_of_pages
from runtime.console import is_out_of_memory, needs
from runtime.files import guess_encoding

MOST_BYTES = {"text": 2**25, "html": 2**25, "pdf": 2**30, "docx": 2**30, "epub": 2**30}  # Once it is unpacked
DAMAGED = "damaged or cut short"
_ENCRYPTED = "encrypted"
_MOST_XML_BYTES = 2**27  # Within a DOCX or an EPUB. A library's tree of it takes many times as much.
_INLINE_TAGS = (
    "a abbr b big cite code dfn em font i img ins kbd mark q s samp small span strong sub sup tt u var".split()
)
_HEAD_BYTES = 2048  # Of a page, in which it may declare its encoding
_SHORT_PAGE_CHARS = 1000
_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".tif", ".tiff", ".emf", ".mp3", ".mp4")
_LIBRARIES = {
    "html": ["trafilatura", "pypdfium2"],
    "pdf": ["pypdfium2"],
    "docx": ["mammoth", "html_text"],
    "epub": ["fast_ebook", "html_text"],
    "warc": ["warcio", "brotlicffi", "trafilatura", "pypdfium2"],
}
# The libraries collapse spacing. In code and verse, three signs of Byzantine music stand in for it meanwhile.
_SPACING = " \t\n"
_STAND_INS = "\U0001d0f0\U0001d0f1\U0001d0f2"
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_EXTRA = "trafilatura pypdfium2 mammoth fast-ebook html-text warcio brotlicffi py3langid"
INSTALL_REMEDY = f"install the documents extra (pip install {_EXTRA})"


class Unreadable(Exception):
    """A document gives no text. The message says what it is, as in "encrypted"."""


def import_libraries(kind: str, name: object) -> None:
    with needs(f"reading {name}", INSTALL_REMEDY), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # trafilatura's downloader, which is never used, misses a proxy library.
        for library in _LIBRARIES[kind]:
            importlib.import_module(library)
    for library in ("trafilatura", "warcio"):  # The plan says what could not be read.
        logging.getLogger(library).setLevel(logging.CRITICAL)


def too_large(n_bytes: int) -> str:
    return f"over {n_bytes // 2**20:,} MB when unpacked"


def text_of_document(content: bytes, kind: str, encoding: str = "") -> tuple[str, str]:
    """Its text, and a note if a part of it gave none. `encoding` is that of a page or a text."""
    if len(content) > MOST_BYTES[kind]:
        raise Unreadable(too_large(MOST_BYTES[kind]))
    note = ""
    with _explained():
        if kind == "pdf" or content.startswith(b"%PDF-"):
            text, note = _pdf_text(content)
        elif kind == "docx":
            text = _docx_text(content)
        elif kind == "epub":
            text = _epub_text(content)
        else:
            text = _decoded(content, encoding)
            text = _main_text(text) if kind == "html" else text
    if not text.strip():
        raise Unreadable("without text")
    return text.strip("\n"), note


@contextmanager
def _explained() -> Iterator[None]:
    """On a damaged file, a parser may raise anything. A panic in Rust is not even an Exception."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Unreadable | KeyboardInterrupt | ImportError) or is_out_of_memory(error):
            raise
        raise Unreadable(DAMAGED) from None


def _decoded(content: bytes, encoding: str = "") -> str:
    telling = re.search(rb"[\x80-\xff]", content)  # It may come after megabytes of scripts.
    start = max(_HEAD_BYTES, telling.start() - 64) if telling else _HEAD_BYTES
    text = content.decode(encoding or guess_encoding(content[:_HEAD_BYTES] + content[start:]), "replace")
    if "\0" in text[:1024] or text.count("\ufffd") > len(text) / 10:
        raise Unreadable(DAMAGED)
    return re.sub(r"\r\n?", "\n", text)


def _main_text(page: str) -> str:
    """Where trafilatura finds little, it takes the whole page. If even that is short, it has only added the menus."""
    from trafilatura import extract
    from trafilatura.settings import Extractor

    options = Extractor(recall=True)
    text = _text_by(partial(extract, options=options), page)
    if len(text) > _SHORT_PAGE_CHARS:
        return text
    options.min_extracted_size = 10
    return _text_by(partial(extract, options=options), page) or text


def _all_text(page: str) -> str:
    """A book has no menus, so all of it counts."""
    from html_text import extract_text
    from lxml import etree

    def extract(tree: Any) -> str:
        etree.strip_tags(tree, *_INLINE_TAGS)  # The library would put a space at each, even within a word.
        return extract_text(etree.fromstring(etree.tostring(tree), tree.getroottree().parser))  # This joins the texts.

    return _text_by(extract, page)


def _text_by(extract: Callable[[Any], str | None], page: str) -> str:
    from lxml import etree, html

    if not page.strip():
        return ""
    parser = html.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    tree = html.document_fromstring(_NOT_IN_XML.sub("", page).encode(), parser)
    etree.strip_elements(tree, "title", with_tail=False)
    for block in list(tree.iter("pre")):
        for line in block.iter("br", "div"):
            if not (line.text_content().endswith("\n") or (line.tag == "div" and (line.tail or "").startswith("\n"))):
                line.tail = "\n" + _NOT_IN_XML.sub("", line.tail or "")
        text = _NOT_IN_XML.sub("", block.text_content()).strip("\n")
        del block[:]
        block.text = f"\n{text}\n".translate(str.maketrans(_SPACING, _STAND_INS))
    text = extract(tree) or ""
    text = re.sub(f"[ \n]?([{_STAND_INS[-1]}])[ \n]?", r"\1", text)  # The library may add a break of its own.
    return text.translate(str.maketrans(_STAND_INS, _SPACING))


def _pdf_text(content: bytes) -> tuple[str, str]:
    import pypdfium2

    try:
        document = pypdfium2.PdfDocument(content)
    except pypdfium2.PdfiumError as error:
        raise Unreadable(_ENCRYPTED if re.search("password|security", str(error), re.I) else DAMAGED) from None
    pages = []
    with closing(document):
        for page in document:
            with closing(page):
                pages.append(page.get_textpage().get_text_range())
    text = text_of_pages(pages)
    if not text.strip():
        raise Unreadable("scanned, with no text (add it by OCR, as ocrmypdf does)")
    is_mostly_scanned = sum(not page.strip() for page in pages) > len(pages) / 2
    return text, "most pages have no text, and may be scans" if is_mostly_scanned else ""


def _names_within(content: bytes) -> list[str]:
    """The sizes that the archive states are checked before anything is unpacked."""
    members = zipfile.ZipFile(io.BytesIO(content)).infolist()
    if any(member.flag_bits & 1 for member in members):
        raise Unreadable(_ENCRYPTED)
    if sum(member.file_size for member in members) > MOST_BYTES["epub"]:
        raise Unreadable(too_large(MOST_BYTES["epub"]))
    if sum(m.file_size for m in members if not m.filename.lower().endswith(_PICTURES)) > _MOST_XML_BYTES:
        raise Unreadable(too_large(_MOST_XML_BYTES))
    return [member.filename for member in members]


def _docx_text(content: bytes) -> str:
    import mammoth

    if content.startswith(b"\xd0\xcf\x11\xe0"):  # Word's older container, in which it also keeps an encrypted file
        raise Unreadable(f"{_ENCRYPTED}, or in Word's old format")
    _names_within(content)
    without_pictures = mammoth.images.img_element(lambda _: {})
    return _all_text(mammoth.convert_to_html(io.BytesIO(content), convert_image=without_pictures).value)


def _epub_text(content: bytes) -> str:
    from fast_ebook import epub

    may_be_encrypted = "META-INF/encryption.xml" in _names_within(content)  # It may concern only the fonts.
    book = epub.read_epub(content, {"lazy": True, "ignore_ncx": True, "ignore_nav": True})
    items = (book.get_item_with_id(name) for name, _ in book.get_spine())
    chapters = [item.get_content() for item in items if item and "html" in item.get_media_type()]
    if may_be_encrypted and not all(b"<html" in chapter for chapter in chapters):
        raise Unreadable(_ENCRYPTED)
    return "\n\n".join(filter(None, (_all_text(_decoded(chapter)) for chapter in chapters)))

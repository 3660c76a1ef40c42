"""Opens text files in any usual encoding, line ending and compression."""

import codecs
import importlib.util
import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from itertools import dropwhile
from pathlib import Path
from typing import IO, Any

from loaders.read.report import Report
from runtime.console import UserError, needs
from runtime.files import file_stamps, guess_encoding

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
_ARCHIVE_ERRORS = ("BadZipFile", "IsalError", "LZMAError", "ZstdError", "error")  # of whichever libraries xopen finds
_SAMPLE_BYTES = 2**16
_MOST_ASCII_BYTES = 2**24  # to read past, in search of a sample that tells encodings apart


def content_suffix(path: Path) -> str:
    """The suffix that says what a file holds, under any that says how it is compressed."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED_SUFFIXES else path).suffix.lower()


@lru_cache
def _has_xopen() -> bool:
    return importlib.util.find_spec("xopen") is not None


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    with ExitStack() as stack:
        file: Any = stack.enter_context(path.open("rb"))
        if path.suffix.lower() == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(file))
            if len(names := [name for name in archive.namelist() if not name.startswith("__MACOSX")]) != 1:
                raise UserError(f"{path} holds {len(names)} files: unpack it, and give the folder.")
            file = stack.enter_context(archive.open(names[0]))
        elif _has_xopen() or path.suffix.lower() in COMPRESSED_SUFFIXES:  # a bundle reads plain files without it
            with needs(f"reading {path}", "pip install xopen"):
                from xopen import xopen
            nameless = stack.enter_context(open(file.fileno(), "rb", closefd=False))  # so that the content decides
            file = stack.enter_context(xopen(nameless, "rb", threads=0))
        yield file


@lru_cache(256)
def _guessed_encoding(path: Path, _stamp: object) -> str:
    with open_bytes(path) as file:
        blocks = [file.read(_SAMPLE_BYTES)]
        # A stray byte says little, so read on until a character of UTF-8 turns up.
        while blocks[-1] and blocks[-1].decode("utf-8", "ignore").isascii() and file.tell() < _MOST_ASCII_BYTES:
            blocks.append(file.read(_SAMPLE_BYTES))
        rest_of_character = file.read(16)
    not_ascii = dropwhile(bytes.isascii, blocks)
    telling = b"".join(not_ascii)
    sample = telling + rest_of_character if telling else blocks[0]
    encoding = guess_encoding(sample)
    if "\0" in sample.decode(encoding, "ignore"):
        raise UserError(f"{path} is not text, or has NUL bytes in it: take those out, or remove the file.")
    return encoding


def given_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise UserError(f"--encoding={name} is unknown: give one such as utf-8, cp1252 or gb18030.") from None
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


def _first_bad_line(path: Path, encoding: str) -> int:
    line = 1
    with open_bytes(path) as file, suppress(UnicodeError):  # UTF-16 cannot escape every byte.
        text = io.TextIOWrapper(file, encoding, "surrogateescape")
        while block := text.read(_SAMPLE_BYTES):
            good, *bad = re.split("[\udc80-\udcff]", block, maxsplit=1)
            line += good.count("\n")
            if bad:
                break
    return line


@contextmanager
def open_text(path: Path, encoding: str = "", report: Report | None = None) -> Iterator[IO[str]]:
    """Every line ending is read as a newline. Bytes that belie a guessed encoding are an error."""
    used = encoding and given_encoding(encoding)
    try:
        used = used or _guessed_encoding(path, file_stamps([path]))
        if report is not None and not encoding and used != "utf-8-sig":
            report.name(f"read as {used}, a guess (if it is wrong, give --encoding, or save as UTF-8)", [path])
        with open_bytes(path) as file:
            yield io.TextIOWrapper(file, used, "replace" if encoding else "strict")
    except UnicodeError:
        guess = used.removesuffix("-sig")
        raise UserError(
            f"{path}, line {_first_bad_line(path, used)}: a byte that is not {guess}, unlike the rest: "
            "fix it, or give the encoding, as in --encoding=utf-8. Bytes that do not fit then become \ufffd."
        ) from None
    except Exception as error:
        if reason := getattr(error, "strerror", None):
            raise UserError(f"cannot read {path} ({reason}): check the path and its permissions.") from None
        if isinstance(error, EOFError | OSError) or type(error).__name__ in _ARCHIVE_ERRORS:
            raise UserError(f"{path} is a truncated or damaged archive: download or compress it again.") from None
        raise


def read_text(path: Path) -> str:
    """A small file that goes with the data, such as a chat template."""
    report = Report()
    with open_text(path, report=report) as file:
        report.warn(path.name)
        return file.read()

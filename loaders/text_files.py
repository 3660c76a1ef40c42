"""Opens text files in any usual encoding, line ending and compression."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import core
from core import UserError

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")


def _as_cp1252(error: Any) -> tuple[str, int]:
    """A stray Windows byte in a UTF-8 file means what Windows meant by it."""
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("as_cp1252", _as_cp1252)


def _encoding_of(head: bytes, name: Path) -> str:
    """The encoding of a text that begins with these bytes."""
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "utf-32" if head.startswith(b"\xff\xfe\0\0") else "utf-16"
    for encoding, high, low in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
        if 2 * high.count(0) > len(high) and 0 not in low:
            return encoding
    text = head.decode("utf-8", "surrogateescape")[:-3]  # the end may be part of a character
    n_broken = len(re.findall("[\udc80-\udcff]", text))
    if 0 in head:
        raise UserError(f"{name} is not text, or has NUL bytes in it: take those out, or remove the file.")
    if n_broken > 0.2 * len(text) + 4:  # too many for accents: Cyrillic, say, which cp1252 would garble
        raise UserError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252: save it as UTF-8, or remove it.")
    return "cp1252" if 2 * n_broken > len(re.findall("[^\0-\x7f]", text)) else "utf-8-sig"


def content_suffix(path: Path) -> str:
    """The suffix that says what a file holds, under any that says how it is compressed."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED_SUFFIXES else path).suffix.lower()


def _open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        magic = file.read(10)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    if re.match(rb"BZh\d1AY&SY", magic):
        return bz2.open(path)
    if magic.startswith(b"\xfd7zXZ"):
        return lzma.open(path)
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        with core.needs(f"the zstd file {path}", "pip install datasets"):
            import pyarrow
        return pyarrow.input_stream(path, "zstd")
    if magic.startswith(b"PK\x03\x04") and path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            if len(names := [name for name in archive.namelist() if not name.startswith("__MACOSX")]) != 1:
                raise UserError(f"{path} holds {len(names)} files: unpack it, and give the folder.")
            return archive.open(names[0])
    return path.open("rb")


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Every line ending is read as a newline."""
    try:
        with _open_bytes(path) as stream:
            encoding = _encoding_of(stream.read(2**16), path)
        with _open_bytes(path) as stream:
            yield io.TextIOWrapper(stream, encoding, "as_cp1252" if encoding == "utf-8-sig" else "replace")
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if reason := getattr(error, "strerror", None):
            raise UserError(f"cannot read {path} ({reason}): check the path and its permissions.") from None
        raise UserError(f"{path} is a truncated or damaged archive: download or compress it again.") from None

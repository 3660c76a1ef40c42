"""Writes small documents in each format."""

import io
import random
import zipfile
from pathlib import Path

_WORDS = (
    "river mountain window garden letter morning people number market winter kitchen doctor engine paper silver "
    "journey island harbour candle forest village teacher bridge orange shadow thunder pocket mirror ladder carpet"
).split()


def sentences(count, seed):
    """English that is no copy of any other seed's."""
    rng = random.Random(seed)
    return [f"The {' '.join(rng.sample(_WORDS, 4))} is in the {' '.join(rng.sample(_WORDS, 4))}." for _ in range(count)]


def article(seed):
    return "\n".join(" ".join(sentences(3, 10 * seed + number)) for number in range(3))


def page(text, head=""):
    paragraphs = "".join(
        line if line.startswith("<") else f"<p>{line}</p>" for line in text.split("\n\n" if "<" in text else "\n")
    )
    return (
        f"<!DOCTYPE html><html><head>{head}<title>A tab</title><script>var tracker = 1;</script></head><body>"
        '<nav><ul><li><a href="/">Home</a></li><li><a href="/shop">Shop</a></li></ul></nav>'
        f"<article>{paragraphs}</article><footer>All rights reserved</footer></body></html>"
    )


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def pdf(pages, trailer=""):
    """Each page is a list of lines."""
    kids = " ".join(f"{4 + 2 * number} 0 R" for number in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    objects.append("<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>")
    for lines in pages:
        drawn = "BT /F 10 Tf 14 TL 40 760 Td " + " ".join(f"({line}) Tj T*" for line in lines) + " ET"
        resources = "/MediaBox[0 0 612 792]/Resources<</Font<</F 3 0 R>>>>"
        objects.append(f"<</Type/Page/Parent 2 0 R{resources}/Contents {len(objects) + 2} 0 R>>")
        objects.append(f"<</Length {len(drawn)}>>stream\n{drawn}\nendstream")
    body = "%PDF-1.4\n"
    table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    return (
        f"{body}{table}trailer<</Size {len(objects) + 1}/Root 1 0 R{trailer}>>\nstartxref\n{len(body)}\n%%EOF".encode()
    )


PASSWORD = f"/ID[<00><00>]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'ab' * 32}>/U<{'cd' * 32}>>>"


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


def docx(text, cell=""):
    def paragraphs(own):
        return "".join(f"<w:p><w:r><w:t>{line}</w:t></w:r></w:p>" for line in own.split("\n"))

    table = f"<w:tbl><w:tr><w:tc>{paragraphs(cell)}</w:tc></w:tr></w:tbl>" if cell else ""
    space = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    return zipped(
        {"word/document.xml": f'<w:document xmlns:w="{space}"><w:body>{paragraphs(text)}{table}</w:body></w:document>'}
    )


def epub(chapters, **others):
    """The files are stored and named in the opposite order to that of reading."""
    names = [f"c{len(chapters) - number}" for number in range(len(chapters))]
    manifest = "".join(f'<item id="{n}" href="{n}.xhtml" media-type="application/xhtml+xml"/>' for n in sorted(names))
    spine = "".join(f'<itemref idref="{name}"/>' for name in names)
    about = '<metadata xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:title>T</dc:title></metadata>'
    space = 'xmlns="urn:oasis:names:tc:opendocument:xmlns:container"'
    root = '<rootfile full-path="book.opf" media-type="application/oebps-package+xml"/>'
    members = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": f"<container {space}><rootfiles>{root}</rootfiles></container>",
    }
    members["book.opf"] = (
        f'<package xmlns="http://www.idpf.org/2007/opf">{about}<manifest>{manifest}</manifest><spine>{spine}</spine></package>'
    )
    for name, text in sorted(zip(names, chapters, strict=True)):
        body = "".join(f"<p>{line}</p>" for line in text.split("\n"))
        members[f"{name}.xhtml"] = f'<?xml version="1.0"?><html><head><title>T</title></head><body>{body}</body></html>'
    return zipped(members | others)


def warc(responses):
    """Each is a URL, a status, a type and a body."""
    records = []
    for url, status, kind, body in responses:
        for name, head, content in (("request", "GET / HTTP/1.1", b""), ("response", f"HTTP/1.1 {status} X", body)):
            block = f"{head}\r\nContent-Type: {kind}\r\n\r\n".encode() + content
            about = f"WARC/1.0\r\nWARC-Type: {name}\r\nWARC-Target-URI: {url}\r\nContent-Length: {len(block)}\r\n\r\n"
            records.append(about.encode() + block + b"\r\n\r\n")
    return b"".join(records)

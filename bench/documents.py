"""How well and how fast documents are read, and how the time of tools.clean grows with the pile.

python -m bench.documents --web=web/ --debian=unpacked/
"""

import gzip
import os
import re
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from json import loads
from pathlib import Path
from typing import Any

import core
from bench.harness import compete, peak_mib, print_row, python_sources, report, spread, write_jsonl
from loaders.read.documents import import_libraries, text_of_document
from loaders.read.text_files import content_suffix, open_bytes
from tools import clean

web: str = ""  # a folder with pages/ and main_content.jsonl
debian: str = ""  # a folder into which the Debian packages are unpacked
megabytes: core.Positive = 10.0  # of Python's sources; they are cleaned, and then ten times as much
rounds: core.Count = 3  # of each timing
pile: str = ""  # be the process that cleans this
filters: str = ""  # with these filters


def _content(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read()


def _ours(path: Path) -> str:
    return text_of_document(_content(path), content_suffix(path)[1:])[0]


def _by_the_plain_library(path: Path) -> str:
    import pypdfium2
    import trafilatura

    if path.suffix == ".pdf":
        return "\n".join(page.get_textpage().get_text_range() for page in pypdfium2.PdfDocument(path))
    return trafilatura.extract(_content(path)) or ""


def visible_text(path: Path) -> str:
    """All that a browser or a viewer shows, a block on each line."""
    import html_text

    if path.suffix == ".pdf":
        return _by_the_plain_library(path).replace("\r\n", "\n")
    return re.sub("\n+", "\n", html_text.extract_text(_content(path).decode(errors="replace")))


def word_f1(text: str, reference: str) -> float:
    ours, theirs = (Counter(re.findall(r"\w+", own.lower())) for own in (text, reference))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def _tests(settings: core.Settings) -> Iterator[tuple[str, list[tuple[Sequence[Path], str]]]]:
    """Each is a list of cases: some files, and the text that they should give."""
    rows = map(loads, Path(settings.web, "main_content.jsonl").read_text().splitlines())
    yield "Web pages", [([Path(settings.web, "pages", row["page"])], row["text"]) for row in rows]
    books = Path(settings.debian, "usr/share")
    reference = gzip.decompress((books / "debian-reference/debian-reference.en.txt.gz").read_bytes()).decode()
    yield "Debian Reference, PDF", [([books / "debian-reference/debian-reference.en.pdf"], reference)]
    yield "Debian Reference, HTML", [(sorted(books.glob("debian-reference/*.en.html")), reference)]


def _mean_f1(read: Callable[[Path], str], cases: Sequence[tuple[Sequence[Path], str]]) -> str:
    return f"{statistics.mean(word_f1(' '.join(map(read, files)), text) for files, text in cases):.3f}"


def _be_the_process(settings: core.Settings) -> None:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        clean.main(data=settings.pile, out=Path(folder, "clean"), filters=settings.filters, split="all")
        seconds = time.perf_counter() - started
    report(seconds=seconds, mib=peak_mib())


def _print_speeds(settings: core.Settings, folder: Path) -> None:
    piles = {
        "Web pages": Path(settings.web, "pages"),
        "The handbook": Path(settings.debian, "usr/share/doc/debian-handbook/html"),
    }
    for size in (settings.megabytes, 10 * settings.megabytes):
        rows = ({"text": text} for text in python_sources(size * 1e6))
        piles[f"JSONL, {size:g} MB"] = write_jsonl(folder / f"{size}.jsonl", rows)
    cases = [(name, "") for name in piles] + [(name, "site_lines,junk,repetition,fineweb") for name in list(piles)[2:]]
    runs: dict[tuple[str, str], list[dict[str, float]]] = {case: [] for case in cases}
    for _ in range(settings.rounds):
        for name, used in cases:
            runs[name, used].append(compete("bench.documents", {"pile": piles[name].resolve(), "filters": used}))
    print_row(
        f"On {len(os.sched_getaffinity(0))} cores", "Seconds", "Pages a second", "MB a second", "MiB", heading=True
    )
    for (name, used), own in runs.items():
        pages = list(piles[name].rglob("*.html*"))
        n_bytes = sum(len(_content(path)) for path in pages or [piles[name]])
        seconds = [run["seconds"] for run in own]
        rates = (
            spread([count / time for time in seconds], ".1f") if count else "" for count in (len(pages), n_bytes / 1e6)
        )
        print_row(name + ", all filters" * bool(used), spread(seconds, ".1f"), *rates, f"{own[0]['mib']:.0f}")


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=())
    if settings.pile:
        _be_the_process(settings)
        return
    if not (settings.web and settings.debian):
        raise core.UserError("give --web and --debian: bench/README.md says what they hold.")
    import_libraries("warc", "documents")
    print_row("Word F1", "Ours", "The plain library", "All visible text", heading=True)
    for name, cases in _tests(settings):
        print_row(name, *(_mean_f1(read, cases) for read in (_ours, _by_the_plain_library, visible_text)))
    with tempfile.TemporaryDirectory() as folder:
        _print_speeds(settings, Path(folder))


if __name__ == "__main__":
    core.run_script(main)

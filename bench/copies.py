"""What it costs to find copies and overlaps, beside tokenizing alone, on a corpus and on ten times as much.

python -m bench.copies --data=manuals.jsonl

The larger corpus is ten versions of the given one, each with other words of like frequency. So it has ten times the
copies, and no version is a copy of another.
"""

import re
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any, Literal

import numpy as np

import core
from bench.harness import peak_mib, print_row, python_sources, race, ratios, report, spread, write_jsonl
from loaders.corpus import Corpus, TextSource
from loaders.encode import examples
from loaders.encode.bpe import train_bpe
from loaders.read.schema import text_of
from loaders.read.source import Source
from loaders.select.selector import SelectOptions
from loaders.select.sketches import SKETCH
from loaders.tokenizing import CachedSource, sample_examples

data: str = ""  # documents; by default Python's standard library
rounds: core.Count = 3  # of each timing
tokenizer: str = ""  # for one measurement's process
part: Literal["all", "tokenizing", "selecting"] = "all"  # the rest are for one measurement's process


def _measure(settings: core.Settings, cache: Path) -> None:
    source = Source(settings.data)
    tokenizer = core.Tokenizer.from_file(Path(settings.tokenizer))
    counts: Counter[str] = Counter()
    started = time.perf_counter()
    if settings.part == "tokenizing":
        examples.sketch = lambda contents, stride: (np.zeros(len(contents), SKETCH), np.empty(0, np.uint64))
        list(CachedSource(source, tokenizer, examples.Reading(), cache).parts_from(0, lambda: True))
    else:
        text = TextSource(source, examples.Reading(), tokenizer, cache, SelectOptions())
        Corpus([text], tokenizer, cache, SelectOptions())
        text.read()
        counts = text.sides.split.report.counts
    n_copies = sum(count for reason, count in counts.items() if "copies" in reason)
    report(seconds=time.perf_counter() - started, peak_mib=peak_mib(), copies=n_copies)


def _versions(texts: list[str], count: int) -> list[dict[str, str]]:
    pieces = [re.split(r"([^\W\d_]+)", text) for text in texts]  # Every second one is a word.
    words = [word for word, _ in Counter(word for own in pieces for word in own[1::2]).most_common()]
    rows = []
    for shift in range(count):
        other = dict(zip(words, words[shift:] + words[:shift], strict=True))
        rows += [{"text": "".join(other.get(piece, piece) for piece in own)} for own in pieces]
    return rows


def _compare(settings: core.Settings, folder: Path) -> None:
    texts = list(python_sources(2e7))
    if settings.data:
        texts = list(map(text_of, sample_examples(Source(settings.data), examples.Reading(), folder)))
    (folder / "tokenizer.json").write_text(train_bpe(texts, 8192), encoding="utf-8")
    print_row(
        "MB", "documents", "copies", "seconds to tokenize", "with selection", "peak MiB", "with selection", heading=True
    )
    for count in (1, 10):
        path = write_jsonl(folder / "corpus.jsonl", _versions(texts, count))
        flags = {"data": path, "tokenizer": folder / "tokenizer.json"}
        results = race(
            "bench.copies", {name: flags | {"part": name} for name in ("tokenizing", "selecting")}, settings.rounds
        )
        alone, selecting = results.values()
        print_row(
            f"{path.stat().st_size / 1e6:.0f}",
            f"{count * len(texts):,}",
            f"{selecting[0]['copies']:,}",
            spread([run["seconds"] for run in alone], ".1f"),
            spread(ratios(results, "selecting", "tokenizing", "seconds")) + "×",
            *(spread([run["peak_mib"] for run in runs], ".0f") for runs in (alone, selecting)),
        )


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=())
    with tempfile.TemporaryDirectory() as folder:
        (_compare if settings.part == "all" else _measure)(settings, Path(folder))


if __name__ == "__main__":
    core.run_script(main)

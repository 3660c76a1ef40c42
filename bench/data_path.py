"""The data path: how true the mix is, how full the rows are, and how fast caching and packing go.

python -m bench.data_path --data=books/    # any text; by default the source of Python's standard library
"""

import sysconfig
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from fractions import Fraction
from json import dumps
from pathlib import Path
from typing import Any

import numpy as np

import core
from bench.harness import spread
from loaders.dealing import Mixed
from loaders.encode.bpe import train_bpe
from loaders.encode.examples import Reading
from loaders.mixing import Mix, MixOptions
from loaders.packing import Chained, best_fit
from loaders.read.schema import text_of
from loaders.read.source import Source
from loaders.read.spans import Span
from loaders.tokenizing import CachedSource, sample_examples
from loaders.windows import Windows
from runtime.batches import read_rows

data: str = ""  # text to cut the benchmark's documents from
rounds: core.Count = 5  # of each timing

_SEQ_LEN = 2048
_REQUEST = {"A": (0.6, 5.5), "B": (0.3, 7.0), "C": (0.1, 8.5)}  # weight, and the log of a typical document's length


def _seconds(work: Callable[..., object], *arguments: Any, **options: Any) -> float:
    started = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - started


def _write_source(folder: Path, name: str, text: str) -> tuple[Source, list[str]]:
    """About 10 MB of documents of log-normal lengths."""
    (weight, log_length), rng = _REQUEST[name], np.random.default_rng(ord(name))
    lengths = rng.lognormal(log_length, 1.0, int(6e6 / np.exp(log_length))).astype(int) + 1
    starts = rng.integers(len(text), size=len(lengths))
    documents = [text[start : start + length] for start, length in zip(starts, lengths, strict=True)]
    (folder / f"{name}.jsonl").write_text("".join(dumps({"text": document}) + "\n" for document in documents))
    return Source(str(folder / f"{name}.jsonl"), name, weight), documents


def _measure_mix(sources: list[Source], tokenizer: core.Tokenizer, cache: Path, unit: str) -> None:
    """Counts the tokens and documents that are really in the first 4,000 rows."""
    options = MixOptions(seed=0, mix_by=unit, val_docs=64, val_data="", best_on="")
    mix = Mix(sources, tokenizer, Reading(), cache, options)
    mix.pack(_SEQ_LEN)
    measured, n_tokens, n_rows = Counter[str](), 0, 4000
    for number in range(n_rows):
        row, turn = mix[number], np.subtract(mix.counts(number + 1), mix.counts(number)).argmax()
        n_documents = int((row.targets == tokenizer.eos_id).sum())
        in_row = int((row.inputs != tokenizer.eos_id).sum()) + n_documents  # padding is EOS's id too
        measured[sources[turn].name] += in_row if unit == "tokens" else n_documents
        n_tokens += in_row
    shares = ", ".join(f"{measured[s.name] / measured.total():.2%} for {s.weight:.0%}" for s in sources)
    print(f"mix by {unit}: {shares}; rows {n_tokens / (n_rows * _SEQ_LEN):.2%} full")


def _measure_mixed_windows(folder: Path, rounds: int) -> None:
    """Pretraining's rows, read in micro-batches of 16 from one token file, and from a mix of three."""
    windows = []
    for name in _REQUEST:
        path = folder / f"{name}.bin"
        np.random.default_rng(0).integers(2**15, size=2**24, dtype="<u2").tofile(path)
        windows.append(Windows([Span(path, "<u2", 0, 2**24)], _SEQ_LEN, 2**15))
    shares = [Fraction(str(weight)) for weight, _ in _REQUEST.values()]
    mixed = Mixed([Chained([own]) for own in windows], shares, [0, 0, 0], 0)

    def read(rows: core.Rows) -> None:
        for start in range(0, 2**15, 16):
            read_rows(rows, range(start, start + 16))

    times = [(_seconds(read, windows[0]), _seconds(read, mixed)) for _ in range(rounds)]
    speeds = [2**15 * _SEQ_LEN / 1e6 / own for _, own in times]
    shares_of_one = [one / own for one, own in times]
    print(f"pretraining's mix: {spread(speeds, '.0f')}M tok/s, {spread(shares_of_one)} of one source's")


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=())
    with tempfile.TemporaryDirectory() as name:
        folder, origin = Path(name), Source(settings.data or str(Path(sysconfig.get_path("stdlib"), "*.py")))
        pieces = list(map(text_of, sample_examples(origin, Reading(), folder)))
        tokenizer = core.Tokenizer(train_bpe(pieces, 16384), eos_id=0)
        written = [_write_source(folder, name, "".join(pieces)) for name in _REQUEST]
        for unit in ("tokens", "documents"):
            _measure_mix([source for source, _ in written], tokenizer, folder / "cache", unit)
        _measure_mixed_windows(folder, settings.rounds)
        for source, documents in written:
            speeds: dict[str, list[float]] = {"encode_batch": [], "encode_batch_fast": []}
            for number in range(settings.rounds):
                ours = _seconds(CachedSource, source, tokenizer, Reading(), folder / f"cache{number}")
                for method, ratios in speeds.items():
                    ratios.append(_seconds(getattr(tokenizer.backend, method), documents) / ours)
            against = "; ".join(f"{spread(ratios)} of {method}" for method, ratios in speeds.items())
            print(f"caching documents of {sum(map(len, documents)) // len(documents):,} characters: {against}")
    lengths = np.random.default_rng(0).lognormal(5.5, 1.0, 10**6).astype(np.int64) % _SEQ_LEN + 1
    times = [_seconds(best_fit, lengths, _SEQ_LEN) for _ in range(settings.rounds)]
    print(f"packing a million documents: {spread(times)} s")


if __name__ == "__main__":
    core.run_script(main)

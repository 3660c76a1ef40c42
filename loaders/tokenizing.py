"""Turns a source's records into cached documents: on all cores, in constant memory, and only as far as needed."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from json import dumps, loads
from pathlib import Path

from loaders.encode.examples import Encoder, Pending, Reading
from loaders.encode.workers import encode_all
from loaders.part_writer import PartWriter
from loaders.prompts import content_as_row
from loaders.read.cache import Documents, build_once, cache_folder, cache_lock
from loaders.read.readers import ReadOptions, Record
from loaders.read.report import Report
from loaders.read.samples import Sample
from loaders.read.schema import Conversation, Example, text_of
from loaders.read.source import OVERLAP_REMEDY, Source
from loaders.read.values import BadRow, EmptyRow
from loaders.select.lines import LINES_LEFT_OUT, validation_lines, without_lines
from loaders.select.shingles import stride_for
from loaders.select.sketches import Content
from runtime.console import UserError, printable
from runtime.files import check_stamps, digest, file_stamps
from runtime.plan import power_of_two_below
from runtime.tokenizer import Tokenizer

_READER_VERSION = "4"  # raise it whenever the same input would be cached differently
_FIRST_PART_CHARS = 2**23  # of a huge source; later parts double, and a stream's up to 128 times this
_BLOCK_CHARS = 2**21  # part of how the digest is made, so it must not change
_BATCH_CHATS = 128
N_LAPS = 64  # A sample of a huge corpus comes from so many stretches of it, or more.


class CachedSource:
    """A source's documents in the cache. A huge source comes in parts, so a larger budget only adds to them.

    Each part is an even sample of the whole. Only a stream has to be read from the start of its shards.
    Instruction data is read whole, unless `may_sample`.
    """

    def __init__(
        self,
        source: Source,
        tokenizer: Tokenizer,
        reading: Reading,
        cache: Path,
        may_sample: bool = False,
        from_start: bool = False,
        drops_val_lines: bool = True,
    ) -> None:
        self.source = source
        self.parts = list[Documents]()
        self._tokenizer = tokenizer
        self._reading = reading
        self._cache = cache
        self._is_interleaved = bool(source.streaming) or from_start
        is_huge_text = source.is_huge(cache) and not reading.conversations_only and not self._is_interleaved
        self.was_read_from_start = is_huge_text  # By earlier releases
        self._share = 1.0  # Of the records, in the parts so far
        if is_huge_text or (may_sample and not self._is_interleaved):
            n_bytes = source.stored_bytes(cache)
            if n_bytes > 2 * _FIRST_PART_CHARS:
                self._share = 1 / power_of_two_below(2 * n_bytes / _FIRST_PART_CHARS)
        self.in_parts = self._is_interleaved or self._share < 1
        self._stamps = file_stamps(source.files)
        self._content_key = source.content_key(cache)
        how = (_READER_VERSION, source.encoding, self._is_interleaved, self._share)
        self._val_lines = validation_lines(source) if drops_val_lines else frozenset()
        layout = (source.document_size, list(source.folder_numbers.values()), digest(*sorted(self._val_lines)))
        self._key = [self._content_key, repr(tokenizer), repr(reading), repr(how), repr(layout)]
        self._records: Iterator[Record] = iter(())
        self._position = -1  # In `_records`
        self._n_chars = 0  # In the part that is being written
        self._ended = False
        self._report = Report()
        self._reader_lengths = dict[int, int]()
        self._kind_of_file = dict[str, str]()
        (first,) = self.parts_from(0, wanted=lambda: not self.parts)
        self.first_share = first.share
        if not len(first.lengths):
            reasons = ", ".join(self.report.lines()) or "it holds no text"
            remedy = OVERLAP_REMEDY if LINES_LEFT_OUT in self.report.counts else "check the data"
            raise UserError(f"nothing in {source.path} can be trained on ({reasons}): {remedy}.")

    def alike(self, source: Source, from_start: bool = False) -> "CachedSource":
        """Validation data, read in the same way."""
        same = (self._tokenizer, self._reading, self._cache)
        return CachedSource(source, *same, from_start=from_start, drops_val_lines=False)

    @property
    def is_complete(self) -> bool:
        return bool(self.parts) and self.parts[-1].is_last

    @property
    def origin(self) -> str:
        """A fingerprint covers only the first part. This digest also covers the files of the later parts."""
        return digest(self._content_key) if self.in_parts and not self.source.is_on_hub else ""

    @property
    def report(self) -> Report:
        total = Report()
        for part in self.parts:
            total.add(part.report)
        return total

    def notes(self) -> list[str]:
        """The lines of its report, and how much of it has been read."""
        if self.is_complete:
            return self.report.lines()
        extent = "the start of some of its shards" if self._is_interleaved else "an even sample"
        return [*self.report.lines(), f"only {extent} is read, since the budget needs no more"]

    def parts_from(self, first: int, wanted: Callable[[], bool]) -> Iterator[Documents]:
        """Yields the parts from index `first` on, and tokenizes further ones while `wanted()` is true."""
        yield from self.parts[first:]
        with ExitStack() as held:
            while not self.is_complete and wanted():
                key = [*self._key, str(len(self.parts))]
                if not cache_folder(self._cache, key).is_dir():
                    # Keep the lock between parts: another rank would have to open the source anew.
                    held.enter_context(cache_lock(self._cache))
                self.parts.append(Documents(build_once(self._cache, key, self._write_part)))
                yield self.parts[-1]

    def _pending(self, record: Record) -> Pending:
        if self._val_lines and record.is_plain_text:
            text, n_lines = without_lines(record.columns["text"], self._val_lines)
            record = record._replace(columns={"text": text})
            if n_lines:
                self._report.count(LINES_LEFT_OUT, n_lines)
        found = self._reading.example(record, self.source, self._report)
        folder = self.source.folder_numbers.get(record.origin, 0)
        max_chars = self._reading.max_chars
        place = record._replace(columns={}, given=None)
        if isinstance(found, str):
            as_row = content_as_row(record, self._reading)
            content = as_row._replace(text=found) if as_row else Content(found)
            is_whole = not max_chars or len(found) <= max_chars or record.is_plain_text
            if not is_whole:
                self._report.count("cut at max_chars")
                found = found[:max_chars]
            return Pending(place, found, found, is_whole, content, folder)
        if isinstance(found, Conversation):
            kind = "pair" if found.is_pair else "conversation"
            if (first_kind := self._kind_of_file.setdefault(record.origin, kind)) != kind:
                raise BadRow(f"a {kind} in a file of {first_kind}s")
        return Pending(place, found, text_of(found), folder=folder)

    def _batches(self, wanted_chars: float, files_read: set[str], ends_blocks: deque[bool]) -> Iterator[list[Pending]]:
        """Chats come in small batches, to keep many workers busy. None spans the end of a block."""
        batch = []
        self._n_chars = 0
        block_end = _BLOCK_CHARS
        for record in self._records:
            self._position += 1
            try:
                batch.append(self._pending(record))
            except (BadRow, EmptyRow) as error:
                self._reading.drop(record, error, self._report)
                continue
            self._n_chars += len(batch[-1].text)
            files_read.add(record.origin)
            if self._n_chars >= wanted_chars:
                break
            ends_block = self._n_chars >= block_end
            if ends_block or (len(batch) >= _BATCH_CHATS and isinstance(batch[-1].example, Conversation)):
                ends_blocks.append(ends_block)
                yield batch
                batch = []
            if ends_block:
                block_end = self._n_chars + _BLOCK_CHARS
        self._ended = self._n_chars < wanted_chars
        ends_blocks.append(True)
        yield batch

    def _open_at(self, start: int) -> Iterator[Record]:
        options = self._reading.options(self.source, self._report)
        if self._is_interleaved:
            self._reader_lengths = dict(self.parts[-1].reader_lengths) if self.parts else {}
            return self.source.interleave(self.source.readers(self._cache, options), start, self._reader_lengths)
        return self._next_sample(options)

    def _next_sample(self, options: ReadOptions) -> Iterator[Record]:
        """As large as all before it. If most records are filtered out, the first grows until it has some text."""
        low = self.parts[-1].share if self.parts else 0.0
        n_laps = 0 if self._reading.conversations_only else N_LAPS  # Instruction data has too many tasks for stretches.
        least_chars = 1 if self._reading.conversations_only else _FIRST_PART_CHARS // 8
        while True:
            self._share = 2 * low or self._share
            sampled = replace(options, sample=Sample(low, self._share, n_laps))
            yield from self.source.records(self._cache, sampled, interleaved=False)
            if self.parts or self._share == 1 or self._n_chars >= least_chars:
                return
            low = self._share

    def _write_part(self, folder: Path) -> None:
        start = sum(part.n_records for part in self.parts)
        if self._position != start or not self._is_interleaved:
            self._records = self._open_at(start)
            self._position = start
        from tqdm.auto import tqdm

        wanted_chars = _FIRST_PART_CHARS << min(len(self.parts), 7) if self._is_interleaved else math.inf
        stride = stride_for(self.source.stored_bytes(self._cache))
        encoder = Encoder(self._tokenizer, self._reading, stride)
        files_read = set[str]()
        ends_blocks = deque[bool]()
        with ExitStack() as stack:
            writer = PartWriter(folder, encoder.dtype, not self._reading.train_on_prompt, stack)
            label = printable(f"tokenizing {self.source.name or self.source.path}")
            bar = stack.enter_context(tqdm(desc=label, unit=" tokens", unit_scale=True, leave=False, disable=None))
            batches = self._batches(wanted_chars, files_read, ends_blocks)
            for batch in stack.enter_context(closing(encode_all(encoder, batches))):
                writer.write(batch)
                if ends_blocks.popleft():
                    writer.hash_block()
                bar.update(len(batch.ids))
        check_stamps(self._stamps)  # or new text would be cached under the old text's key
        is_last = self._ended if self._is_interleaved else self._share == 1
        if is_last and not self.parts and not self.source.needs_datasets and files_read:
            self._report.name("NOTHING came of", (path for path in self.source.files if str(path) not in files_read))
        self._report.add(writer.report)
        about = {"records": self._position - start, "last": is_last, "reader lengths": [*self._reader_lengths.items()]}
        about |= {"share": self._share, "stride": stride}
        (folder / "about.json").write_text(dumps(about | vars(self._report) | writer.about()))
        self._report.clear()


def first_conversations(source: Source, reading: Reading, cache: Path) -> list[Conversation]:
    """Those among a source's first 8 examples. They are cached, so that a cached Hub dataset needs no network."""

    def build(folder: Path) -> None:
        first = [e for e in islice(sample_examples(source, reading, cache), 8) if isinstance(e, Conversation)]
        (folder / "first.json").write_text(dumps(first, default=str))

    key = ["first", _READER_VERSION, source.content_key(cache), source.encoding, repr(reading)]
    folder = build_once(cache, key, build)
    return [Conversation(*fields) for fields in loads((folder / "first.json").read_text())]


def sample_examples(source: Source, reading: Reading, cache: Path, sample: Sample | None = None) -> Iterator[Example]:
    """Yields the valid examples of the sample, or else all, without caching. Tokenizing reports the bad rows."""
    report = Report()
    options = replace(reading.options(source, report), sample=sample or Sample())
    is_interleaved = source.is_huge(cache) and not sample
    for number, record in enumerate(source.records(cache, options, interleaved=is_interleaved)):
        try:
            yield reading.example(record, source, report)
        except BadRow as error:
            if number == 0 and not reading.skip_bad_rows:  # all may be bad, and the end may be far off
                raise record.refusal(error) from None
        except EmptyRow:
            continue

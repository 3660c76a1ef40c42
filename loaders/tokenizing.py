"""Turns a source's records into cached documents: on all cores, in constant memory, and only as far as needed."""

import hashlib
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import chain, groupby, islice
from json import dumps, loads
from pathlib import Path
from typing import Any

import numpy as np

from loaders.encode.examples import EncodedBatch, Encoder, Pending, Reading
from loaders.encode.workers import encode_all
from loaders.read.cache import Documents, build_once, cache_folder, cache_lock
from loaders.read.readers import Record
from loaders.read.report import Report
from loaders.read.schema import Conversation, Example, text_of
from loaders.read.source import Source
from loaders.read.values import BadRow, EmptyRow
from runtime.console import UserError, printable
from runtime.files import check_stamps, digest, file_stamps
from runtime.plan import power_of_two_below
from runtime.tokenizer import Tokenizer

_READER_VERSION = "2"  # raise it whenever the same input would be cached differently
_FIRST_PART_CHARS = 2**23  # of a huge source; each later part is twice as long, up to 128 times this
_BLOCK_CHARS = 2**21  # part of how the digest is made, so it must not change
_BATCH_CHATS = 128
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class CachedSource:
    """A source's documents in the cache. A huge source comes in parts, so a larger budget only adds to them.

    Instruction data is often sorted by task, so its parts cannot be stretches of it. It is read whole or, if
    `may_sample` and it is large, in parts that are each an even sample of the whole.
    """

    def __init__(
        self, source: Source, tokenizer: Tokenizer, reading: Reading, cache: Path, may_sample: bool = False
    ) -> None:
        self.source = source
        self.parts = list[Documents]()
        self._tokenizer = tokenizer
        self._reading = reading
        self._cache = cache
        self.first_share = 1.0  # of the records, in the first part
        if may_sample and not source.streaming and (n_bytes := source.stored_bytes(cache)) > 2 * _FIRST_PART_CHARS:
            self.first_share = 1 / power_of_two_below(2 * n_bytes / _FIRST_PART_CHARS)
        self._is_interleaved = bool(source.streaming) or (source.is_huge and not reading.conversations_only)
        self.in_parts = self._is_interleaved or self.first_share < 1
        self._stamps = file_stamps(source.files)
        how = (_READER_VERSION, source.encoding, self._is_interleaved, self.first_share)
        self._key = [source.content_key, repr(tokenizer), repr(reading), repr(how)]
        self._records: Iterator[Record] = iter(())
        self._position = -1  # In `_records`
        self._ended = False
        self._report = Report()
        self._reader_lengths = dict[int, int]()
        self._kind_of_file = dict[str, str]()
        (first,) = self.parts_from(0, wanted=lambda: not self.parts)
        if not len(first.lengths):
            reasons = ", ".join(self.report.lines()) or "it holds no text"
            raise UserError(f"nothing in {source.path} can be trained on ({reasons}): check the data.")

    @property
    def is_complete(self) -> bool:
        return bool(self.parts) and self.parts[-1].is_last

    @property
    def origin(self) -> str:
        """A fingerprint covers only the first part. This digest also covers the files of the later parts."""
        return digest(self.source.content_key) if self.in_parts and not self.source.is_on_hub else ""

    @property
    def report(self) -> Report:
        total = Report()
        for part in self.parts:
            total.add(part.report)
        return total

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
        found = self._reading.example(record, self.source, self._report)
        max_chars = self._reading.max_chars
        place = record._replace(columns={})
        if isinstance(found, str) and max_chars and len(found) > max_chars and not record.is_plain_text:
            self._report.count("cut at max_chars")
            return Pending(place, found[:max_chars], found[:max_chars], is_whole=False)
        if isinstance(found, Conversation):
            kind = "pair" if found.is_pair else "conversation"
            if (first_kind := self._kind_of_file.setdefault(record.origin, kind)) != kind:
                raise BadRow(f"a {kind} in a file of {first_kind}s")
        return Pending(place, found, text_of(found))

    def _batches(self, wanted_chars: float, files_read: set[str], ends_blocks: deque[bool]) -> Iterator[list[Pending]]:
        """Chats come in small batches, to keep many workers busy. None spans the end of a block."""
        batch = []
        n_chars = 0
        block_end = _BLOCK_CHARS
        for record in self._records:
            self._position += 1
            try:
                batch.append(self._pending(record))
            except (BadRow, EmptyRow) as error:
                self._reading.drop(record, error, self._report)
                continue
            n_chars += len(batch[-1].text)
            files_read.add(record.origin)
            if n_chars >= wanted_chars:
                break
            ends_block = n_chars >= block_end
            if ends_block or (len(batch) >= _BATCH_CHATS and isinstance(batch[-1].example, Conversation)):
                ends_blocks.append(ends_block)
                yield batch
                batch = []
            if ends_block:
                block_end = n_chars + _BLOCK_CHARS
        self._ended = n_chars < wanted_chars
        ends_blocks.append(True)
        yield batch

    def _open_at(self, start: int) -> Iterator[Record]:
        options = self._reading.options(self.source, self._report)
        if self._is_interleaved:
            self._reader_lengths = dict(self.parts[-1].reader_lengths) if self.parts else {}
            return self.source.interleave(self.source.readers(self._cache, options), start, self._reader_lengths)
        high = self.first_share * 2 ** len(self.parts)
        low = high / 2 if self.parts else 0

        def takes(reader: int, row: int) -> bool:
            """The multiples of the golden ratio spread evenly, whatever the period of the data."""
            return low <= (row + 7919 * reader) * _GOLDEN_RATIO % 1 < high

        readers = self.source.readers(self._cache, options, takes if self.in_parts else None)
        return chain.from_iterable(read(0) for read in readers)

    def _write_part(self, folder: Path) -> None:
        start = sum(part.n_records for part in self.parts)
        if self._position != start or not self._is_interleaved:
            self._records = self._open_at(start)
            self._position = start
        from tqdm.auto import tqdm

        wanted_chars = _FIRST_PART_CHARS << min(len(self.parts), 7) if self._is_interleaved else math.inf
        encoder = Encoder(self._tokenizer, self._reading)
        files_read = set[str]()
        ends_blocks = deque[bool]()
        with ExitStack() as stack:
            writer = _PartWriter(folder, encoder.dtype, not self._reading.train_on_prompt, stack)
            label = printable(f"tokenizing {self.source.name or self.source.path}")
            bar = stack.enter_context(tqdm(desc=label, unit=" tokens", unit_scale=True, leave=False, disable=None))
            batches = self._batches(wanted_chars, files_read, ends_blocks)
            for batch in stack.enter_context(closing(encode_all(encoder, batches))):
                writer.write(batch)
                if ends_blocks.popleft():
                    writer.hash_block()
                bar.update(len(batch.ids))
        check_stamps(self._stamps)  # or new text would be cached under the old text's key
        is_last = self._ended if self._is_interleaved else self.first_share * 2 ** len(self.parts) >= 1
        if is_last and not self.parts and not self.source.needs_datasets and files_read:
            self._report.name("NOTHING came of", (path for path in self.source.files if str(path) not in files_read))
        self._report.add(writer.report)
        about = {"records": self._position - start, "last": is_last, "reader lengths": [*self._reader_lengths.items()]}
        (folder / "about.json").write_text(dumps(about | vars(self._report) | writer.about()))
        self._report.clear()


class _PartWriter:
    def __init__(self, folder: Path, dtype: str, is_masked: bool, stack: ExitStack) -> None:
        self._dtype = dtype
        self._is_masked = is_masked
        self.report = Report()
        self._files = {
            name: stack.enter_context((folder / name).open("wb")) for name in ("ids", "mask", "lengths", "hashes")
        }
        self._n_tokens = self._n_documents = self._n_targets = 0
        self._text_files: list[tuple[str, int, int]] = []
        self._content = hashlib.sha256()
        self._unhashed = list[dict[str, np.ndarray]]()

    def write(self, batch: EncodedBatch) -> None:
        if batch.is_target is not None and not self._is_masked:  # the data itself rules out some tokens
            self._is_masked = True
            for start in range(0, self._n_tokens, 2**24):
                self._files["mask"].write(b"\1" * min(2**24, self._n_tokens - start))
        mask = np.ones(len(batch.ids) * self._is_masked, "u1") if batch.is_target is None else batch.is_target
        arrays = {"ids": batch.ids, "mask": mask, "lengths": batch.lengths, "hashes": batch.hashes}
        for name, array in arrays.items():
            self._files[name].write(array.tobytes())
        self._unhashed.append(arrays)
        self._n_tokens += len(batch.ids)
        self._n_targets += int(mask.sum()) if self._is_masked else len(batch.ids) - len(batch.lengths)
        for name, pieces in groupby(batch.text_files):
            first = self._n_documents
            self._n_documents = self._n_documents + len(list(pieces))
            if self._text_files and self._text_files[-1][::2] == (name, first):
                first = self._text_files.pop()[1]
            if name:
                self._text_files.append((name, first, self._n_documents))
        self.report.add(batch.report)

    def hash_block(self) -> None:
        """The digest takes the four arrays in turn for each block of text. Stored runs know their data by it."""
        for name in self._files:
            for arrays in self._unhashed:
                self._content.update(arrays[name].tobytes())
        self._unhashed.clear()

    def about(self) -> dict[str, Any]:
        about = {"dtype": self._dtype, "masked": self._is_masked, "targets": self._n_targets}
        return about | {"digest": self._content.hexdigest(), "text files": self._text_files}


def first_conversations(source: Source, reading: Reading, cache: Path) -> list[Conversation]:
    """Those among a source's first 8 examples. They are cached, so that a cached Hub dataset needs no network."""

    def build(folder: Path) -> None:
        first = [e for e in islice(sample_examples(source, reading, cache), 8) if isinstance(e, Conversation)]
        (folder / "first.json").write_text(dumps(first, default=str))

    folder = build_once(cache, ["first", _READER_VERSION, source.content_key, source.encoding, repr(reading)], build)
    return [Conversation(*fields) for fields in loads((folder / "first.json").read_text())]


def sample_examples(source: Source, reading: Reading, cache: Path) -> Iterator[Example]:
    """Yields the source's valid examples, without caching. Bad rows are reported when it is tokenized."""
    report = Report()
    for number, record in enumerate(source.records(cache, reading.options(source, report), interleaved=source.is_huge)):
        try:
            yield reading.example(record, source, report)
        except BadRow as error:
            if number == 0 and not reading.skip_bad_rows:  # all may be bad, and the end may be far off
                raise record.refusal(error) from None
        except EmptyRow:
            continue

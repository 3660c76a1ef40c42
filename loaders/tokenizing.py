"""Turns a source's records into cached documents: on all cores, in constant memory, and only as far as needed."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice
from json import dumps, loads
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

import core
from core import UserError
from loaders.cache import Documents, build_once, cache_folder, cache_lock
from loaders.chat import ChatFormat, Encoded
from loaders.readers import Record
from loaders.shapes import BadRow, Conversation, EmptyRow, fill_template, recognise
from loaders.sources import Source

_FIRST_PART_CHARS = 2**23  # of a huge source; each later part is twice as long, up to 128 times this
_BATCH_CHARS = 2**21


@dataclass(frozen=True)
class Reading:
    """How records become examples. Its repr is part of the cache key, so a rename invalidates every cache."""

    conversations_only: bool = False
    prompt_field: str = ""
    response_field: str = ""
    train_on_prompt: bool = True
    max_tokens: int | None = None  # of a conversation
    min_chars: int = 0  # of a table's text; plain text is never dropped or cut
    max_chars: int = 0
    skip_bad_rows: bool = False

    def example(self, record: Record, source: Source) -> str | Conversation:
        if record.fault:
            raise BadRow(record.fault)
        if not source.keeps(record):
            raise EmptyRow("filtered out by `where`")
        if self.conversations_only and record.is_plain_text:
            raise UserError(f"{record.origin} is plain text, with no prompts and responses: use cpt.py for it.")
        if source.template:
            found: str | Conversation = fill_template(source.template, record.columns)
        else:
            fields = self.prompt_field, self.response_field
            found = recognise(record.columns, *fields, prefer_text=not self.conversations_only)
        if isinstance(found, str) and not found.strip():
            raise EmptyRow("empty text")
        if isinstance(found, str) and len(found) < self.min_chars and not record.is_plain_text:
            raise EmptyRow("shorter than min_chars")
        return found


class _Example(NamedTuple):
    text: str
    encoded: Encoded | None = None  # a conversation's; documents are encoded later, in batches
    is_whole: bool = True  # a document that was cut gets no EOS


def text_of(example: str | Conversation) -> str:
    if isinstance(example, str):
        return example
    return "\n".join(message["content"] + str(message.get("tool_calls", "")) for message in example.messages)


class CachedSource:
    """A source's documents in the cache. A huge source comes in parts, so a larger budget only adds to them."""

    def __init__(self, source: Source, tokenizer: core.Tokenizer, reading: Reading, cache: Path) -> None:
        self.source, self.parts = source, list[Documents]()
        self._tokenizer, self._reading, self._cache = tokenizer, reading, cache
        # Instruction data is often sorted by task, so it is read whole, to be shuffled whole.
        self.in_parts = source.streaming or (source.is_huge and not reading.conversations_only)
        self._stamps = core.file_stamps(source.files)
        self._key = [source.content_key, repr(tokenizer), repr(reading), str(self.in_parts)]
        self._records: Iterator[Record] = iter(())
        self._position, self._ended = -1, False  # of `_records`
        self._kind_of_file: dict[str, str] = {}
        (first,) = self.parts_from(0, wanted=lambda: not self.parts)
        if not len(first.lengths):
            reasons = ", ".join(f"{count:,} {note}" for note, count in self.notes.most_common(3)) or "it holds no text"
            raise UserError(f"nothing in {source.path} can be trained on ({reasons}): check the data.")

    @property
    def is_complete(self) -> bool:
        return bool(self.parts) and self.parts[-1].is_last

    @property
    def origin(self) -> str:
        """A fingerprint covers only the first part. This digest also covers the files of the later parts."""
        return core.digest(self.source.content_key) if self.in_parts and not self.source.is_on_hub else ""

    @property
    def notes(self) -> Counter[str]:
        return sum((part.notes for part in self.parts), Counter())

    def parts_from(self, first: int, wanted: Callable[[], bool]) -> Iterator[Documents]:
        """Yields the parts from index `first` on, and tokenizes further ones while `wanted()` is true."""
        yield from self.parts[first:]
        with ExitStack() as held:
            while not self.is_complete and wanted():
                key = [*self._key, str(len(self.parts))]
                if not cache_folder(self._cache, key).is_dir():
                    # Keep the lock between parts: another rank would have to read the source from its start.
                    held.enter_context(cache_lock(self._cache))
                self.parts.append(Documents(build_once(self._cache, key, self._write_part)))
                yield self.parts[-1]

    def _example(self, record: Record, chat: ChatFormat, notes: Counter[str]) -> _Example:
        found, reading = self._reading.example(record, self.source), self._reading
        if isinstance(found, str):
            if reading.max_chars and len(found) > reading.max_chars and not record.is_plain_text:
                notes["cut at max_chars"] += 1
                return _Example(found[: reading.max_chars], is_whole=False)
            return _Example(found)
        kind = "pair" if found.is_pair else "conversation"
        if (first_kind := self._kind_of_file.setdefault(record.origin, kind)) != kind:
            raise BadRow(f"a {kind} in a file of {first_kind}s")
        encoded = chat.encode(found, reading.max_tokens)
        if not any(encoded.is_target[1:]):
            raise EmptyRow("no targets")
        notes.update(encoded.cuts)
        return _Example(text_of(found), encoded)

    def _batches(self, wanted_chars: float, notes: Counter[str]) -> Iterator[list[_Example]]:
        chat, batch, n_chars, batch_end = ChatFormat(self._tokenizer), [], 0, _BATCH_CHARS
        for record in self._records:
            self._position += 1
            try:
                batch.append(self._example(record, chat, notes))
                n_chars += len(batch[-1].text)
            except (BadRow, EmptyRow) as error:
                if not isinstance(error, EmptyRow) and not self._reading.skip_bad_rows:
                    raise record.refusal(error) from None
                notes[f"dropped: {error if len(notes) < 20 else 'other faults'}"] += 1
            if n_chars >= wanted_chars:
                break
            if n_chars >= batch_end:
                yield batch
                batch, batch_end = [], n_chars + _BATCH_CHARS
        self._ended = n_chars < wanted_chars
        yield batch

    def _write_part(self, folder: Path) -> None:
        start = sum(part.n_records for part in self.parts)
        if self._position != start:
            records = self.source.records(self._cache, interleaved=self.in_parts)
            self._records, self._position = islice(records, start, None), start
        wanted_chars = _FIRST_PART_CHARS << min(len(self.parts), 7) if self.in_parts else math.inf
        notes: Counter[str] = Counter()
        with ExitStack() as stack:
            writer = _PartWriter(folder, self._tokenizer, not self._reading.train_on_prompt, stack)
            label = core.printable(f"tokenizing {self.source.name or self.source.path}")
            bar = stack.enter_context(tqdm(desc=label, unit=" tokens", unit_scale=True, leave=False, disable=None))
            # Two threads: while one converts and writes its batch, the other keeps the tokenizer's cores busy.
            pool, pending = stack.enter_context(ThreadPoolExecutor(2)), []
            for batch in self._batches(wanted_chars, notes):
                pending.append(pool.submit(writer.encode, batch))
                if len(pending) > 1:
                    bar.update(writer.write(pending.pop(0).result()))
            writer.write(pending.pop().result())
        core.check_stamps(self._stamps)  # or new text would be cached under the old text's key
        about = {"records": self._position - start, "last": self._ended, "notes": notes}
        (folder / "about.json").write_text(dumps(about | writer.about()))


class _PartWriter:
    def __init__(self, folder: Path, tokenizer: core.Tokenizer, masked: bool, stack: ExitStack) -> None:
        self._tokenizer, self._masked = tokenizer, masked
        self._dtype = "<u2" if tokenizer.size <= 2**16 else "<u4"
        self._files = {
            name: stack.enter_context((folder / name).open("wb")) for name in ("ids", "mask", "lengths", "hashes")
        }
        self._content, self._n_targets = hashlib.sha256(), 0

    def encode(self, batch: Sequence[_Example]) -> dict[str, np.ndarray]:
        tokenizer = self._tokenizer
        bos = tokenizer.start_ids
        texts = iter(tokenizer.encode([example.text for example in batch if not example.encoded]))
        documents = []
        for example in batch:
            if example.encoded:
                documents.append(example.encoded.ids)
            elif example.is_whole and tokenizer.eos_id is not None:
                documents.append([*bos, *next(texts), tokenizer.eos_id])
            else:
                documents.append(bos + next(texts))
        masks = (
            e.encoded.is_target if e.encoded else [True] * len(ids) for e, ids in zip(batch, documents, strict=True)
        )
        return {
            "ids": np.fromiter(chain.from_iterable(documents), self._dtype),
            "mask": np.fromiter(chain.from_iterable(masks) if self._masked else (), "u1"),
            "lengths": np.array([len(ids) for ids in documents], "<u4"),
            "hashes": np.frombuffer(b"".join(hashlib.sha256(e.text.encode()).digest()[:8] for e in batch), "<u8"),
        }

    def write(self, arrays: dict[str, np.ndarray]) -> int:
        for name, array in arrays.items():
            self._files[name].write(array.tobytes())
            self._content.update(array.tobytes())
        self._n_targets += int(arrays["mask"].sum()) if self._masked else len(arrays["ids"]) - len(arrays["lengths"])
        return len(arrays["ids"])

    def about(self) -> dict[str, object]:
        digest = self._content.hexdigest()
        return {"dtype": self._dtype, "masked": self._masked, "targets": self._n_targets, "digest": digest}


def first_conversations(source: Source, reading: Reading, cache: Path) -> list[Conversation]:
    """A source's first 8 conversations. They are cached, so that a run on a cached Hub dataset needs no network."""

    def build(folder: Path) -> None:
        (folder / "first.json").write_text(dumps(list(islice(sample_examples(source, reading, cache), 8)), default=str))

    folder = build_once(cache, ["first", source.content_key, repr(reading)], build)
    return [Conversation(*fields) for fields in loads((folder / "first.json").read_text())]


def sample_examples(source: Source, reading: Reading, cache: Path) -> Iterator[str | Conversation]:
    """Yields the source's valid examples, without caching. Bad rows are reported when it is tokenized."""
    for number, record in enumerate(source.records(cache, interleaved=source.is_huge)):
        try:
            yield reading.example(record, source)
        except BadRow as error:
            if number == 0 and source.is_huge and not reading.skip_bad_rows:  # all may be bad, and the end is far off
                raise record.refusal(error) from None
        except EmptyRow:
            continue

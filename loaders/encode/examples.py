"""Turns records into examples, and examples into the token ids of documents."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from loaders.encode.chat import END_CUT, TOO_LONG, ChatFormat, Encoded, fitted, special_pattern, text_backend
from loaders.encode.encoders import PIECE_CHARS, encode_in_pieces
from loaders.encode.preferences import encode_pair, prompt_text, recognise_pair
from loaders.read.dialogues import count_shapes
from loaders.read.readers import ReadOptions, Record
from loaders.read.report import Report
from loaders.read.schema import Cells, Conversation, Example, TokenIds, recognise
from loaders.read.source import Source
from loaders.read.turns import MARKED_BAD, NO_TARGET
from loaders.read.values import BadRow, EmptyRow, fill_template, template_columns
from loaders.select.sketches import Content, sketch
from runtime.console import UserError
from runtime.tokenizer import Tokenizer

KWARGS_STAY_UNREAD = "have chat_template_kwargs, which stay unread as they were when the run began"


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
    allow_special: bool = False
    template_date: str = ""  # for a chat template that writes one
    reads_template_kwargs: bool = True  # a row's own; a run that began without them goes on without

    def options(self, source: Source, report: Report) -> ReadOptions:
        named = [self.prompt_field, self.response_field, *source.where, *template_columns(source.template)]
        return ReadOptions(named_columns={name.strip().lower() for name in named if name}, report=report)

    def example(self, record: Record, source: Source, report: Report) -> Example:
        if record.fault:
            raise BadRow(record.fault)
        if not source.keeps(record):
            raise EmptyRow("filtered out by `where`")
        if self.conversations_only and record.is_plain_text:
            raise UserError(f"{record.origin} is plain text, with no prompts and responses: use cpt.py for it.")
        cells = Cells(record.columns, report)
        cells.taken.update(name.strip().lower() for name in source.where)
        if source.template:
            found: Example = fill_template(source.template, record.columns)
            cells.taken.update(template_columns(source.template))
        else:
            found = self.recognise(cells)
        cells.name_unread()
        if isinstance(found, Conversation) and found.template_kwargs and not self.reads_template_kwargs:
            report.count(KWARGS_STAY_UNREAD)
            found = found._replace(template_kwargs=None)
        if isinstance(found, str) and not found.strip():
            raise EmptyRow("empty text")
        if isinstance(found, str) and len(found) < self.min_chars and not record.is_plain_text:
            raise EmptyRow("shorter than min_chars")
        return found

    def recognise(self, cells: Cells) -> Example:
        return recognise(cells, self.prompt_field, self.response_field, prefer_text=not self.conversations_only)

    def drop(self, record: Record, error: Exception, report: Report) -> None:
        """Counts a row that gives nothing, or stops at it."""
        if isinstance(error, BadRow) and not self.skip_bad_rows:
            raise record.refusal(error) from None
        report.count(f"dropped: {error}")


class PairReading(Reading):
    """Each example is a preference pair, and becomes two documents: the chosen side, then the rejected."""

    def example(self, record: Record, source: Source, report: Report) -> Example:
        if source.template:
            raise UserError(f"a template makes one text of a row, and not a pair: leave it out for {source.path}.")
        return super().example(record, source, report)

    def recognise(self, cells: Cells) -> Example:
        return recognise_pair(cells, self.prompt_field)


class Pending(NamedTuple):
    """An example that waits to be encoded."""

    record: Record  # without its columns
    example: Example
    text: str
    is_whole: bool = True  # a document that was cut gets no EOS
    content: Content | None = None  # if the record tells more of it than the example does
    folder: int = 0  # see SKETCH


class EncodedBatch(NamedTuple):
    ids: np.ndarray  # of its documents, end to end
    is_target: np.ndarray | None  # None if all are
    lengths: np.ndarray
    sketches: np.ndarray  # one for each example, even if it gave no document
    shingles: np.ndarray
    report: Report


class _Document(NamedTuple):
    ids: Sequence[int] | np.ndarray
    is_target: list[bool] | None = None


class Encoder:
    def __init__(self, tokenizer: Tokenizer, reading: Reading, stride: int = 1) -> None:
        """`stride` is that of the shingles."""
        self._stride = stride
        self._tokenizer = tokenizer
        self._reading = reading
        self._chat = ChatFormat(tokenizer, reading.allow_special, reading.template_date)
        self._backend = text_backend(tokenizer, reading.allow_special)
        self._special = special_pattern(tokenizer)
        self.dtype = "<u2" if tokenizer.size <= 2**16 else "<u4"

    def encode(self, batch: Sequence[Pending]) -> EncodedBatch:
        with self._tokenizer.naming_unknown([item.text for item in batch]):
            return self._encode(batch)

    def _encode(self, batch: Sequence[Pending]) -> EncodedBatch:
        report = Report()
        documents = list[_Document]()
        hashes = []
        n_documents = []
        short = [item.text for item in batch if isinstance(item.example, str) and len(item.text) <= 4 * PIECE_CHARS]
        encodings = iter(self._backend.encode_batch_fast(short, add_special_tokens=False))
        for record, example, text, is_whole, *_ in batch:
            try:
                if isinstance(example, Conversation):
                    found = self._conversation(example, report)
                elif isinstance(example, TokenIds):
                    found = [self._given_ids(example, report)]
                elif len(text) <= 4 * PIECE_CHARS:
                    found = [self._document([next(encodings).ids], is_whole)]
                else:
                    pieces = [np.array(ids, self.dtype) for ids in encode_in_pieces(self._backend, text)]
                    found = [self._document(pieces, is_whole)]
            except (BadRow, EmptyRow) as error:
                self._reading.drop(record, error, report)
                hashes.append(_hash_of(example, text) if str(error) == TOO_LONG else bytes(8))
                n_documents.append(0)
                continue
            self._inspect(text, report)
            documents += found
            hashes.append(_hash_of(example, text))
            n_documents.append(len(found))
        sketches, shingles = sketch([item.content or Content.of(item.example) for item in batch], self._stride)
        sketches["hash"] = np.frombuffer(b"".join(hashes), "<u8")
        sketches["n_documents"] = n_documents
        sketches["folder"] = [item.folder for item in batch]
        ids = np.concatenate([np.empty(0, self.dtype), *(np.asarray(d.ids, self.dtype) for d in documents)])
        is_target = None
        if any(document.is_target is not None for document in documents):
            masks = (
                np.ones(len(d.ids), "u1") if d.is_target is None else np.frombuffer(bytes(d.is_target), "u1")
                for d in documents
            )
            is_target = np.concatenate(list(masks))
        lengths = np.array([len(document.ids) for document in documents], "<u4")
        return EncodedBatch(ids, is_target, lengths, sketches, shingles, report)

    def _inspect(self, text: str, report: Report) -> None:
        if spelled := self._special.findall(text):
            if self._reading.allow_special:
                report.count("have special tokens in their text")
                report.name("special tokens that became ids", dict.fromkeys(spelled))
            else:
                report.count("spell special tokens, which stay text; --allow_special makes them ids")
                report.name("special tokens that stay text", dict.fromkeys(spelled))
        if "\ufffd" in text:
            report.count("have \ufffd, the mark of bytes that could not be decoded")

    def _document(self, pieces: Sequence[Sequence[int] | np.ndarray], is_whole: bool) -> _Document:
        bos = self._tokenizer.start_ids
        eos = [self._tokenizer.eos_id] if is_whole else []
        if self._reading.allow_special:  # the text may bring its own
            bos = [] if list(pieces[0][:1]) == bos else bos
            eos = [] if list(pieces[-1][-1:]) == eos else eos
        parts = [bos, *pieces, [] if eos == [None] else eos]
        return _Document(np.concatenate([np.asarray(part, self.dtype) for part in parts]))

    def _conversation(self, conversation: Conversation, report: Report) -> list[_Document]:
        if conversation.rejected:
            rows = encode_pair(self._chat, conversation, self._reading.max_tokens)
        else:
            rows = self._chat.encode(conversation, self._reading.max_tokens)
        if TOO_LONG in rows[0].cuts:
            raise EmptyRow(TOO_LONG)
        if not (rows := [row for row in rows if any(row.is_target[1:])]):
            raise EmptyRow("no targets")
        report.name("unread keys of a turn", sorted(self._chat.unread_keys(conversation)))
        self._chat.count_unread_kwargs(conversation.template_kwargs, report)
        count_shapes(conversation.messages, conversation.tools, report)
        for cut in dict.fromkeys(chain.from_iterable(row.cuts for row in rows)):
            report.count(cut)
        if len(rows) > 1 and not conversation.rejected:
            report.count("became several documents, since the chat template rewrites earlier turns")
        is_masked = not self._reading.train_on_prompt
        if not is_masked and any(message.get(NO_TARGET) == MARKED_BAD for message in conversation.messages):
            report.count("have only their responses as targets, since the data rules out a turn")
            is_masked = True
        return [_Document(row.ids, row.is_target if is_masked else None) for row in rows]

    def _given_ids(self, example: TokenIds, report: Report) -> _Document:
        is_text = all((example.is_target or [])[1:]) and not self._reading.conversations_only  # It may span rows.
        row = fitted_ids(example, self._tokenizer, None if is_text else self._reading.max_tokens)
        if not any(row.is_target[1:]):
            raise EmptyRow(TOO_LONG if TOO_LONG in row.cuts else "no targets")
        report.name("taken as this tokenizer's ids", ["input_ids"])
        for cut in row.cuts:
            report.count(cut)
        return _Document(row.ids, None if example.is_target is None else row.is_target)


def _hash_of(example: Example, text: str) -> bytes:
    """It orders the documents, so stored runs depend on it. A pair's high half is its prompt's."""
    own = hashlib.sha256(text.encode()).digest()[:8]
    if isinstance(example, Conversation) and example.rejected:
        return own[:4] + hashlib.sha256(prompt_text(example).encode()).digest()[:4]  # little-endian
    return own


def fitted_ids(example: TokenIds, tokenizer: Tokenizer, limit: int | None) -> Encoded:
    ids = example.ids
    if outside := [number for number in ids if not 0 <= number < tokenizer.size]:
        raise BadRow(f"'input_ids' has {outside[0]}, outside this tokenizer's {tokenizer.size:,} ids")
    is_target = [True] * len(ids) if example.is_target is None else example.is_target
    if not all(is_target[1:]):  # It has a prompt and a response.
        return fitted(Encoded(ids, is_target), tokenizer.stop_ids, limit)
    return Encoded(ids[:limit], is_target[:limit], (END_CUT,) if limit and len(ids) > limit else ())

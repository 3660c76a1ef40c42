"""A weighted mix of packed sources, each with documents held out of it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

import numpy as np

from loaders.dealing import Dealer, deal, weighted_mean
from loaders.encode.chat import TOO_LONG
from loaders.encode.examples import PairReading, Reading
from loaders.packing import Chained, Packed, PackedPairs, read_from
from loaders.read.report import Report
from loaders.read.source import Source
from loaders.read.source_flags import VAL_DATA, check_names, check_sizes_are_known, cut_as_one_corpus, val_data_source
from loaders.select.selector import SelectOptions, Selector, nothing_left
from loaders.split_source import Chosen, SplitSource
from loaders.tokenizing import CachedSource
from runtime.batches import Row
from runtime.console import UserError
from runtime.files import digest
from runtime.migrations import continued_data, hashes_held_by_tuning
from runtime.tokenizer import Tokenizer

_LEAST_TOKENS_FOR_BLOCKS = 512  # Of fewer, the blocks would be too short to score.


@dataclass(frozen=True, kw_only=True)
class MixOptions(SelectOptions):
    """The recipes' settings say what most of these mean."""

    mix_by: str
    val_data: str
    val_docs: int
    best_on: str
    seed: int
    doc_mask: bool = True
    streams: bool = True  # Whether a Hub dataset that does not say may be streamed
    samples: bool = False  # Whether the budget needs only a sample of a large source of conversations


class MixSource:
    """One source in a mix."""

    def __init__(
        self, source: Source, tokenizer: Tokenizer, reading: Reading, cache: Path, options: MixOptions
    ) -> None:
        streams_if_large = source.streaming is None
        source = replace(source, streaming=source.streaming is not False)
        self.name = source.name
        self.spec = source
        self._options = options
        source.say_files("train" if source.weight != 0 else "only evaluated")
        self.cached = CachedSource(source, tokenizer, reading, cache, options.samples and source.weight != 0)
        self._text_bytes = source.text_bytes(cache)
        if streams_if_large and self.cached.parts[0].is_last:
            self.cached.in_parts = False  # so its size is known, and sets the defaults
        self.sides = SplitSource(self.cached, options, cache, is_validation=source.path == options.val_data)
        are_pairs = isinstance(reading, PairReading)
        if options.migration:
            is_all_held = self.sides.has_own_validation or source.weight == 0
            self.sides.keep_held_out(
                lambda _, val: hashes_held_by_tuning(val.hashes, options.val_docs, is_all_held, are_pairs)
            )
        if self.sides.has_few_documents and len(self.sides.val_documents.span) >= _LEAST_TOKENS_FOR_BLOCKS:
            self.sides.hold_out_blocks()
        self.validation = self.sides.validation(options.val_docs)
        self.packing = PackedPairs if are_pairs else Packed
        self.packed: list[Packed] = []
        self.rows = Chained(self.packed)
        self.share = Fraction(0)  # of the mix's rows

    def pack(self, selector: Selector, seq_len: int, n_rows: float) -> None:
        """Reads and packs until there are `n_rows` training rows, or the source ends."""
        is_trained = self.spec.weight != 0
        for part in self.cached.parts_from(len(self.packed), wanted=lambda: is_trained and len(self.rows) < n_rows):
            nothing = Chosen(part, np.zeros(len(part.lengths), bool))
            self.add(self.sides.training(part, selector) if is_trained else nothing, seq_len)

    def add(self, chosen: Chosen, seq_len: int) -> None:
        self.packed.append(self.packing(*chosen, seq_len, seed=self._options.seed, isolated=self._options.doc_mask))

    def val_rows(self, seq_len: int) -> Packed:
        return self.packing(*self.validation, seq_len, seed=0, isolated=self._options.doc_mask)

    def per_row(self, unit: str) -> Fraction:
        """Mean "tokens" or "documents" per row. Measured on the first part, so that the budget cannot change it."""
        first = self.packed[0]
        return Fraction(first.n_tokens if unit == "tokens" else first.n_documents, len(first) or 1)

    @property
    def weight(self) -> float:
        """Its share of the mix's tokens or documents, as `mix_by` says. Not normalised."""
        return float(self.share * self.per_row(self._options.mix_by))

    def wanted_rows(self, seq_len: int) -> Fraction:
        """Its share of the mix's rows, not normalised: from its weight if it has one, else from its size."""
        if self.spec.weight is not None:
            return Fraction(self.spec.weight) / (self.per_row(self._options.mix_by) or 1)
        if self.cached.first_share < 1:
            return len(self.packed[0]) / Fraction(self.cached.first_share)
        if self.cached.in_parts and not math.isinf(self._text_bytes):
            return Fraction(self._text_bytes) / (4 * seq_len)  # about 4 bytes to a token
        return Fraction(len(self.packed[0]))


class Mix:
    """Rows drawn from each source in turn, evenly and by weight. An epoch is one pass over the heaviest source.

    The constructor fills the cache. Rows exist only after `pack`, since `seq_len` may depend on the documents.
    """

    def __init__(
        self, sources: Sequence[Source], tokenizer: Tokenizer, reading: Reading, cache: Path, options: MixOptions
    ) -> None:
        if not options.streams or (len(sources) > 1 and any(source.weight is None for source in sources)):
            sources = [replace(source, streaming=bool(source.streaming)) for source in sources]
        self._best_on = options.best_on
        if self._best_on.startswith("eval/") and self._best_on not in (source.name for source in sources):
            self._best_on = ""  # a task's score picks best.pt
        sources = [replace(s, val_path=options.val_data, shares_val_path=len(sources) > 1) for s in sources]
        if options.val_data and len(sources) > 1:
            sources.append(val_data_source(sources[0], options.val_data))
            self._best_on = self._best_on or VAL_DATA
        if self._best_on:
            check_names([self._best_on], sources, "--best_on")
        check_sizes_are_known(sources)
        if not options.migration:
            sources = cut_as_one_corpus(sources)
        self.sources = [MixSource(source, tokenizer, reading, cache, options) for source in sources]
        self.rows_per_group = self.sources[0].packing.rows_per_group  # sources take turns by whole groups
        self._selector = Selector([source.sides.split for source in self.sources], options, cache)
        self._migration = options.migration
        self._epoch_scale = 1.0  # A stored run's epoch keeps its length, and so its schedule does.
        self.fingerprint = ""
        self.origin = ""
        self.val_sets: dict[str, Packed] = {}
        self._seq_len = 0

    def pack(self, seq_len: int) -> None:
        """Cuts what has been read into rows, and fixes each source's share of them."""
        self._seq_len = seq_len
        earlier = self._pack_as_before() if self._migration else None
        for source in self.sources:
            source.pack(self._selector, seq_len, 1)
        trained = [source for source in self.sources if source.spec.weight != 0]
        empty = [source for source in trained if not len(source.packed[0])]
        if empty == trained or any(source.spec.weight for source in empty):
            raise nothing_left(empty[0].sides.split)
        self._fix_shares()
        self.val_sets = {s.name: s.val_rows(seq_len) for s in self.sources if s.validation.mask.any()}
        if not self.val_sets or self._best_on not in ("", *self.val_sets):
            raise UserError("one distinct document is too few to hold any out: give more data, or --val_data.")
        if earlier:
            fingerprint, epoch_rows = earlier
            is_read_otherwise = any(source.sides.is_read_otherwise for source in trained)
            known_as = continued_data(self._migration, self.fingerprint, self.origin, fingerprint, is_read_otherwise)
            self.fingerprint, self.origin = known_as
            self._epoch_scale = max(1.0, epoch_rows / len(self))

    def _fix_shares(self) -> None:
        total = sum(source.wanted_rows(self._seq_len) for source in self.sources) or 1
        for source in self.sources:
            source.share = source.wanted_rows(self._seq_len) / total
        self.fingerprint = digest(repr([(s.rows.fingerprint, s.share) for s in self.sources if s.share]))
        self.origin = "".join(source.cached.origin for source in self.sources if source.share)

    def _pack_as_before(self) -> tuple[str, int]:
        """The fingerprint and the epoch's rows that a stored run had. Each example that is too long now took a row."""
        held_hashes = np.concatenate([source.sides.held_hashes for source in self.sources])
        for source in self.sources:
            source.add(source.sides.trained_before(held_hashes), self._seq_len)
        self._fix_shares()
        n_too_long = sum(source.cached.report.counts[f"dropped: {TOO_LONG}"] for source in self.sources)
        epoch_rows = len(self) + self.rows_per_group * n_too_long if self.heaviest.share else 0
        for source in self.sources:
            source.packed.clear()
        return self.fingerprint, epoch_rows

    @property
    def heaviest(self) -> MixSource:
        return max(self.sources, key=lambda source: source.weight)

    def counts(self, n_rows: int) -> list[int]:
        n_groups = math.ceil(n_rows / self.rows_per_group)
        return [self.rows_per_group * count for count in deal(n_groups, [source.share for source in self.sources])]

    @property
    def reports(self) -> list[Report]:
        """What reading has found so far in each source."""
        return [source.cached.report for source in self.sources]

    def read_for(self, n_rows: float, epochs: float = math.inf) -> None:
        """Reads huge sources as far as `n_rows` of the mix need, and far enough to tell if `epochs` ends sooner."""
        self.heaviest.pack(self._selector, self._seq_len, n_rows * self.heaviest.share / min(1, epochs) + 1)
        counts = self.counts(math.ceil(min(n_rows, epochs * len(self))))
        for source, count in zip(self.sources, counts, strict=True):
            source.pack(self._selector, self._seq_len, count + len(counts))

    def __len__(self) -> int:
        n_groups = len(self.heaviest.rows) / self.heaviest.share / self.rows_per_group
        return self.rows_per_group * round(round(n_groups) * self._epoch_scale)

    def __getitem__(self, number: int) -> Row:
        return self.__getitems__([number])[0]

    def __getitems__(self, numbers: Sequence[int]) -> list[Row]:
        dealer = Dealer([source.share for source in self.sources])

        def place(number: int) -> tuple[int, int]:
            group, offset = divmod(number, self.rows_per_group)
            source, own = dealer.place(group)
            return source, own * self.rows_per_group + offset

        return read_from([source.rows for source in self.sources], map(place, numbers))

    @property
    def deciding(self) -> list[str]:
        """The sources whose validation picks best.pt."""
        return [self._best_on] if self._best_on else list(self.val_sets)

    def weighted_mean(self, by_source: Mapping[str, float]) -> float:
        return weighted_mean(by_source, {source.name: source.weight for source in self.sources})

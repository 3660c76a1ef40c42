"""A weighted mix of packed sources, each with documents held out of it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

import core
from core import Settings, UserError
from loaders.cache import Documents, cache_dir_of
from loaders.choices import data_choices
from loaders.examples import PairReading
from loaders.leaks import LeakCheck
from loaders.packing import Chained, Packed, PackedPairs, read_from
from loaders.sources import Source, check_names, with_flags
from loaders.tokenizing import CachedSource, Reading


def deal(n_rows: int, shares: Sequence[Fraction]) -> list[int]:
    """How many of the first `n_rows` come from each source.

    Each takes its rounded share of the rows that the earlier ones leave. So one more row raises exactly one count, and
    all along the run every count stays within a few rows of its share.
    """
    return _deal(n_rows, _shares_of_remainder(shares))


def _shares_of_remainder(shares: Sequence[Fraction]) -> list[tuple[int, int]]:
    """shares[n] / sum(shares[n:]) as (numerator, denominator): Fraction is too slow to use for every row."""
    return [(share / sum(shares[n:])).as_integer_ratio() if share else (0, 1) for n, share in enumerate(shares)]


def _deal(n_rows: int, parts: Sequence[tuple[int, int]]) -> list[int]:
    counts = []
    for numerator, denominator in parts:
        counts.append((2 * n_rows * numerator + denominator) // (2 * denominator))  # rounded half up
        n_rows -= counts[-1]
    return counts


def _to_end_of_prompt(hashes: np.ndarray, n_held: int) -> int:
    """Of pairs' sorted hashes, whose high half is the prompt's. The last prompt of all is left for training."""
    prompts = hashes >> 32
    end = int(np.searchsorted(prompts, prompts[n_held - 1], side="right"))
    return end if end < len(hashes) else n_held


class MixSource:
    """One source in a mix."""

    def __init__(
        self, source: Source, tokenizer: core.Tokenizer, reading: Reading, settings: Settings, may_sample: bool
    ) -> None:
        streams_if_large, source = source.streaming is None, replace(source, streaming=source.streaming is not False)
        self.name, self.spec, self._settings = source.name, source, settings
        source.say_files("train" if source.weight != 0 else "only evaluated")
        self.cached = CachedSource(
            source, tokenizer, reading, cache_dir_of(settings), may_sample and source.weight != 0
        )
        if streams_if_large and self.cached.parts[0].is_last:
            self.cached.in_parts = False  # so its size is known, and sets the defaults
        self.val_documents = self.cached.parts[0]
        if source.validation:
            self.val_documents = CachedSource(source.validation, tokenizer, reading, cache_dir_of(settings)).parts[0]
        # Holding out the lowest hashes samples the whole source, ignores the seed, and also removes exact duplicates.
        distinct = np.unique(self.val_documents.hashes)
        n_held = len(distinct)
        if not source.validation and source.weight != 0:  # the same documents are needed for training
            n_held = min(len(distinct) - 1, max(1, len(distinct) // 10))
        n_held = min(n_held, settings.val_docs)
        if isinstance(reading, PairReading):
            n_held = _to_end_of_prompt(distinct, n_held)
        self.held_hashes = distinct[:n_held]
        self.has_own_validation = bool(source.validation) or source.path == settings.val_data
        self.unseen_hashes = distinct if self.has_own_validation else self.held_hashes
        self.packing = PackedPairs if isinstance(reading, PairReading) else Packed
        self._is_isolated = isinstance(reading, PairReading) or settings.doc_mask
        self.packed: list[Packed] = []
        self.rows = Chained(self.packed)
        self.share = Fraction(0)  # of the mix's rows

    def pack(self, trained: Callable[[Documents], np.ndarray], n_rows: float) -> None:
        """Reads and packs until there are `n_rows` training rows, or the source ends."""
        seq_len, seed, isolated = self._settings.seq_len, self._settings.seed, self._is_isolated
        for part in self.cached.parts_from(len(self.packed), wanted=lambda: len(self.rows) < n_rows):
            chosen = trained(part) if self.spec.weight != 0 else ~np.isin(part.hashes, self.unseen_hashes)
            self.packed.append(self.packing(part, chosen, seq_len, seed=seed, isolated=isolated))

    def val_rows(self) -> Packed:
        held = np.isin(self.val_documents.hashes, self.held_hashes)
        return self.packing(self.val_documents, held, self._settings.seq_len, seed=0, isolated=self._is_isolated)

    def per_row(self, unit: str) -> Fraction:
        """Mean "tokens" or "documents" per row. Measured on the first part, so that the budget cannot change it."""
        first = self.packed[0]
        return Fraction(first.n_tokens if unit == "tokens" else first.n_documents, len(first) or 1)

    @property
    def weight(self) -> float:
        """Its share of the mix's tokens or documents, as `mix_by` says. Not normalised."""
        return float(self.share * self.per_row(self._settings.mix_by))

    def wanted_rows(self) -> Fraction:
        """Its share of the mix's rows, not normalised: from its weight if it has one, else from its size."""
        if self.spec.weight is not None:
            return Fraction(self.spec.weight) / (self.per_row(self._settings.mix_by) or 1)
        if self.cached.first_share < 1:
            return len(self.packed[0]) / Fraction(self.cached.first_share)
        if self.cached.in_parts and not math.isinf(self.spec.text_bytes):
            return Fraction(self.spec.text_bytes) / (4 * self._settings.seq_len)  # about 4 bytes to a token
        return Fraction(len(self.packed[0]))


class Mix:
    """Rows drawn from each source in turn, evenly and by weight. An epoch is one pass over the heaviest source.

    The constructor fills the cache. Rows exist only after `pack`, since `seq_len` may depend on the documents.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        tokenizer: core.Tokenizer,
        reading: Reading,
        settings: Settings,
        may_sample: bool = False,
    ) -> None:
        """`may_sample` says that the budget needs little of a large source of conversations."""
        self.choices = data_choices(settings, tokenizer, may_sample)  # `core.Run` keeps them
        reading = replace(reading, template_date=self.choices["template_date"])
        sources = with_flags(sources, settings)
        if not self.choices["streams"] or (len(sources) > 1 and any(source.weight is None for source in sources)):
            sources = [replace(source, streaming=bool(source.streaming)) for source in sources]
        self._settings, self._best_on = settings, settings.best_on
        if self._best_on.startswith("eval/") and self._best_on not in (source.name for source in sources):
            self._best_on = ""  # a task's score picks best.pt
        sources = [replace(s, val_path=settings.val_data, shares_val_path=len(sources) > 1) for s in sources]
        if settings.val_data and len(sources) > 1:
            held = replace(sources[0], template="", where={}, val_split="").held_out_by(settings.val_data)
            sources.append(replace(held, name="val_data", weight=0.0))
            self._best_on = self._best_on or "val_data"
        if self._best_on:
            check_names([self._best_on], sources, "--best_on")
        if len(sources) > 1 and any(s.weight is None and math.isinf(s.text_bytes) for s in sources):
            raise UserError("the size of a stream is unknown, so shares cannot follow size: give --mix.")
        self.sources = [MixSource(source, tokenizer, reading, settings, self.choices["samples"]) for source in sources]
        self.ingredients = self.sources  # the name that copies of the released sft.py use
        self.rows_per_group = self.sources[0].packing.rows_per_group  # sources take turns by whole groups
        self._unseen = np.concatenate([source.unseen_hashes for source in self.sources])
        own = [((s.spec.validation or s.spec).path, s.val_documents) for s in self.sources if s.has_own_validation]
        self._leaks = LeakCheck(own, tokenizer)
        self.val_sets: dict[str, Packed] = {}

    def _trained(self, part: Documents) -> np.ndarray:
        """A mask of the documents that are neither validation data nor copies of it."""
        return self._leaks.without_copies(part, ~np.isin(part.hashes, self._unseen))

    def pack(self) -> None:
        """Cuts what has been read into rows of `settings.seq_len`, and fixes each source's share of them."""
        for source in self.sources:
            source.pack(self._trained, 1)
            if not len(source.packed[0]) and source.spec.weight != 0:
                raise UserError(f"all of {source.spec.path} is also validation data: give other data for one.")
        total = sum(source.wanted_rows() for source in self.sources)
        for source in self.sources:
            source.share = source.wanted_rows() / total
        self.val_sets = {s.name: s.val_rows() for s in self.sources if len(s.held_hashes)}
        if not self.val_sets or self._best_on not in ("", *self.val_sets):
            raise UserError("one document is too few to hold any out: give more data, or --val_data.")

    @property
    def fingerprint(self) -> str:
        return core.digest(repr([(s.rows.fingerprint, s.share) for s in self.sources if s.share]))

    @property
    def origin(self) -> str:
        return "".join(source.cached.origin for source in self.sources if source.share)

    @property
    def heaviest(self) -> MixSource:
        return max(self.sources, key=lambda source: source.weight)

    def counts(self, n_rows: int) -> list[int]:
        n_groups = math.ceil(n_rows / self.rows_per_group)
        return [self.rows_per_group * count for count in deal(n_groups, [source.share for source in self.sources])]

    def read_for(self, n_rows: float) -> None:
        """Reads huge sources as far as `n_rows` of the mix need, and far enough to tell if `epochs` ends sooner."""
        epochs = self._settings.epochs or math.inf
        self.heaviest.pack(self._trained, n_rows * self.heaviest.share / min(1, epochs) + 1)
        counts = self.counts(math.ceil(min(n_rows, epochs * len(self))))
        for source, count in zip(self.sources, counts, strict=True):
            source.pack(self._trained, count + len(counts))

    def __len__(self) -> int:
        return self.rows_per_group * round(len(self.heaviest.rows) / self.heaviest.share / self.rows_per_group)

    def __getitem__(self, number: int) -> core.Row:
        return self.__getitems__([number])[0]

    def __getitems__(self, numbers: Sequence[int]) -> list[core.Row]:
        parts = _shares_of_remainder([source.share for source in self.sources])

        def place(number: int) -> tuple[int, int]:
            """The source whose count grows at this row, and the row's number within it."""
            group, offset = divmod(number, self.rows_per_group)
            before, after = _deal(group, parts), _deal(group + 1, parts)
            source = next(source for source, count in enumerate(before) if after[source] > count)
            return source, before[source] * self.rows_per_group + offset

        return read_from([source.rows for source in self.sources], map(place, numbers))

    @property
    def deciding(self) -> list[str]:
        """The sources whose validation picks best.pt."""
        return [self._best_on] if self._best_on else list(self.val_sets)

    def weighted_mean(self, by_source: Mapping[str, float]) -> float:
        members = [source for source in self.sources if source.name in by_source]
        weights = [source.weight for source in members]
        return float(np.average([by_source[s.name] for s in members], weights=weights if any(weights) else None))

    def evaluate(self, run: core.Run, groups: Mapping[str, Sequence[str]] | None = None) -> dict[str, float]:
        """`val_loss/NAME` for each source and group, and `val_loss`: that of `best_on`, or the mean by weight."""
        with run.evaluating():  # a sharded run then gathers its weights once
            results = {name: run.evaluate(rows) for name, rows in self.val_sets.items()}

        def mean(names: Sequence[str], key: str = "val_loss") -> float:
            return self.weighted_mean({name: results[name][key] for name in names if name in results})

        metrics = {
            key: mean(self.deciding, key) for key in ("val_loss", "val_bpb") if all(key in r for r in results.values())
        }
        metrics |= {f"val_loss/{name}": result["val_loss"] for name, result in results.items()}
        for group, names in (groups or {}).items():
            if any(name in results for name in names):
                metrics[f"val_loss/{group}"] = mean(names)
        return metrics

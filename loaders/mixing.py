"""A weighted mix of packed sources, each with documents held out of it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

import core
from core import Settings, UserError
from loaders.cache import cache_dir_of
from loaders.packing import Chained, Packed
from loaders.sources import Source, check_names
from loaders.tokenizing import CachedSource, Reading


def deal(n_rows: int, shares: Sequence[Fraction]) -> list[int]:
    """How many of the first `n_rows` come from each source.

    Each takes its rounded share of the rows that the earlier ones leave. So one more row raises exactly one count, and
    all along the run every count stays within a few rows of its share.
    """
    counts, share_left = [], sum(shares)
    for share in shares:
        counts.append(math.floor(n_rows * share / share_left + Fraction(1, 2)) if share else 0)
        n_rows, share_left = n_rows - counts[-1], share_left - share
    return counts


class Ingredient:
    """One source in a mix."""

    def __init__(self, source: Source, tokenizer: core.Tokenizer, reading: Reading, settings: Settings) -> None:
        self.name, self.source, self._settings = source.name, source, settings
        self.cached = CachedSource(source, tokenizer, reading, cache_dir_of(settings))
        own = source.validation and CachedSource(source.validation, tokenizer, reading, cache_dir_of(settings))
        self.val_documents = (own or self.cached).parts[0]
        # The lowest hashes lie all over the data, do not depend on the seed, and take their exact copies with them.
        distinct = np.unique(self.val_documents.hashes)
        spare = len(distinct) if own or source.weight == 0 else min(len(distinct) - 1, max(1, len(distinct) // 10))
        self.held_hashes = distinct[: min(spare, settings.val_docs)]
        self.unseen_hashes = distinct if own else self.held_hashes
        self.packed: list[Packed] = []
        self.rows = Chained(self.packed)

    def pack(self, unseen_hashes: np.ndarray, n_rows: float) -> None:
        """Reads and packs until there are `n_rows` training rows, or the source ends."""
        seq_len, seed, isolated = self._settings.seq_len, self._settings.seed, self._settings.doc_mask

        def has_enough() -> bool:
            for part in self.cached.parts[len(self.packed) :]:
                trained = ~np.isin(part.hashes, unseen_hashes)
                self.packed.append(Packed(part, trained, seq_len, seed=seed, isolated=isolated))
            return len(self.rows) >= n_rows

        self.cached.read_until(has_enough)
        has_enough()

    def val_rows(self) -> Packed:
        held = np.isin(self.val_documents.hashes, self.held_hashes)
        return Packed(self.val_documents, held, self._settings.seq_len, seed=0, isolated=self._settings.doc_mask)


class Mix:
    """Rows drawn from each source in turn, evenly and by weight. An epoch is one pass over the heaviest source."""

    def __init__(
        self, sources: Sequence[Source], tokenizer: core.Tokenizer, reading: Reading, settings: Settings
    ) -> None:
        self._settings = settings
        if settings.val_data and len(sources) == 1:
            sources = [replace(sources[0], val_path=settings.val_data)]
        elif settings.val_data:
            sources = [*sources, Source(settings.val_data, "val_data", weight=0.0)]
            settings.best_on = settings.best_on or "val_data"
        check_names([settings.best_on] if settings.best_on else [], sources, "--best_on")
        if len(sources) > 1 and any(s.weight is None and math.isinf(s.text_bytes) for s in sources):
            raise UserError("the size of a stream is unknown, so shares cannot follow size: give each source a weight.")
        self.ingredients = [Ingredient(source, tokenizer, reading, settings) for source in sources]
        self._unseen = np.concatenate([ingredient.unseen_hashes for ingredient in self.ingredients])

    def pack(self) -> None:
        """Cuts what has been read into rows of `settings.seq_len`, and fixes each source's share of them."""
        for ingredient in self.ingredients:
            ingredient.pack(self._unseen, 1)
            if not len(ingredient.packed[0]) and ingredient.source.weight != 0:
                raise UserError(f"all of {ingredient.source.path} is also validation data: give other data for one.")
        rows = [self._row_weight(ingredient) for ingredient in self.ingredients]
        self.shares = [weight / sum(rows) for weight in rows]
        self.val_sets = {i.name: i.val_rows() for i in self.ingredients if len(i.held_hashes)}
        self._weights = {
            ingredient.name: float(share * self._per_row(ingredient))
            for ingredient, share in zip(self.ingredients, self.shares, strict=True)
        }
        if not self.val_sets or self._settings.best_on not in ("", *self.val_sets):
            raise UserError("one document is too few to hold any out: give more data, or --val_data.")
        self.fingerprint = core.digest(
            repr([(i.rows.fingerprint, s) for i, s in zip(self.ingredients, self.shares, strict=True) if s])
        )

    def _per_row(self, ingredient: Ingredient) -> Fraction:
        """Tokens or documents in one of its rows. By the first part alone, so that the budget has no say."""
        first = ingredient.packed[0]
        return Fraction(first.n_tokens if self._settings.mix_by == "tokens" else first.n_documents, len(first) or 1)

    def _row_weight(self, ingredient: Ingredient) -> Fraction:
        weight, source = ingredient.source.weight, ingredient.source
        if weight is not None:
            return Fraction(weight) / self._per_row(ingredient) if weight else Fraction(0)
        if ingredient.cached.in_parts and not math.isinf(source.text_bytes):
            return Fraction(source.text_bytes) / (4 * self._settings.seq_len)  # about 4 bytes to a token
        return Fraction(len(ingredient.packed[0]))

    @property
    def heaviest(self) -> tuple[Fraction, Ingredient]:
        pairs = zip(self.shares, self.ingredients, strict=True)
        return max(pairs, key=lambda pair: self._weights[pair[1].name])

    @property
    def documents_per_row(self) -> float:
        firsts = [ingredient.packed[0] for ingredient in self.ingredients]
        return float(sum(s * first.n_documents / len(first) for s, first in zip(self.shares, firsts, strict=True) if s))

    def read_for(self, n_rows: float) -> None:
        """Reads huge sources as far as `n_rows` of the mix need. If that is infinite, as far as the epochs do."""
        if math.isinf(n_rows):
            self.heaviest[1].pack(self._unseen, math.inf)
            n_rows = math.ceil(self._settings.epochs * len(self))
        for ingredient, count in zip(self.ingredients, deal(int(n_rows), self.shares), strict=True):
            ingredient.pack(self._unseen, count + len(self.shares))

    def __len__(self) -> int:
        share, ingredient = self.heaviest
        return round(len(ingredient.rows) / share)

    def __getitem__(self, number: int) -> core.Row:
        turns = zip(self.ingredients, deal(number, self.shares), deal(number + 1, self.shares), strict=True)
        return next(ingredient.rows[before] for ingredient, before, after in turns if after > before)

    def evaluate(self, run: core.Run, groups: Mapping[str, Sequence[str]] | None = None) -> dict[str, float]:
        """`val_loss/NAME` for each source and group, and `val_loss`: that of `best_on`, or the mean by weight."""
        results = {name: run.evaluate(rows) for name, rows in self.val_sets.items()}

        def mean(names: Sequence[str], key: str = "val_loss") -> float:
            weights = [self._weights[name] for name in names]
            return float(np.average([results[name][key] for name in names], weights=weights if any(weights) else None))

        deciding = [self._settings.best_on] if self._settings.best_on else list(results)
        metrics = {
            key: mean(deciding, key) for key in ("val_loss", "val_bpb") if all(key in r for r in results.values())
        }
        metrics |= {f"val_loss/{name}": result["val_loss"] for name, result in results.items()}
        for group, names in (groups or {}).items():
            if members := [name for name in names if name in results]:
                metrics.setdefault(f"val_loss/{group}", mean(members))
        return metrics

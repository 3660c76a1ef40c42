"""The one rule for what is held out and what is trained on, in every recipe.

Examples that give each other away form a *group*: all rows with one prompt, or a document and its copies. A group
is held out if its key, a hash of that content, is among the lowest twentieth of all possible keys. So it is on the same
side whatever the recipe, tokenizer or seed, and whatever else the source holds.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from loaders.read.report import Report
from loaders.read.source import OVERLAP_REMEDY, Source
from loaders.select.copies import find_copies
from loaders.select.overlap import Held
from loaders.select.sketches import Content, Sketches
from runtime.console import UserError, warn
from runtime.flags import Options

_HELD_KEYS = np.uint64(2**64 // 20)
_HELD_KEYS_LATE = np.uint64(2**64 // 160)  # Enough for a later stage that takes one file of a huge corpus
_LATE_PART = 6  # Parts double, so this one begins some 200 MB into a source.
_LEAST_ROWS = 32  # If a twentieth is fewer, so many are held out, but at most a tenth.
_LEAST_DOCUMENTS = 2
_COMMON_PROMPT_ROWS = 32
OVERLAP_WARNING = "--allow_overlap trains on the validation data and the tasks too, so their scores are no test."


@dataclass(frozen=True, kw_only=True)
class SelectOptions(Options):
    dedup: bool = True
    allow_overlap: bool = False
    tasks: Mapping[str, Sequence[Content]] = field(default_factory=dict)  # Their examples, by their names
    migration: dict[str, Any] = field(default_factory=dict)  # Of a run from an earlier release


class Split:
    """A source's held-out examples, and what has become of the others so far."""

    def __init__(self, source: Source, first: Sketches, cache: Path, validation: Sketches | None = None) -> None:
        """Without `validation`, a share of the `first` part is held out."""
        self.source = source
        self.first = first
        self.parts: list[Sketches] = []  # Those that the selector has seen
        self.report = Report()
        self.n_copies = 0
        self.n_overlaps = 0
        self.holds_out = validation is None
        self.val = first if validation is None else validation
        self.held_name = "what is held out" if validation is None else "the validation data"
        (self.first_copies,) = find_copies([first], [], cache)
        self._common_keys = _common_keys(first, ~self.first_copies)
        self.is_held = self._lowest_groups() if self.holds_out else np.ones(len(self.val), bool)  # A mask of `val`

    def keep_held_out(self, val: Sketches, is_held: np.ndarray) -> None:
        """Takes a stored run's examples in place of the rule's."""
        self.val = val
        self.is_held = is_held
        self.holds_out = False

    def groups(self, part: Sketches) -> np.ndarray:
        """Each example's group. Where many rows open alike, as with "Hi", what follows tells them apart."""
        groups = part.keys[:, 0]
        for next_keys in part.keys.T[1:]:
            groups = np.where(np.isin(groups, self._common_keys), next_keys, groups)
        return groups

    def _lowest_groups(self) -> np.ndarray:
        """Each sub-folder has some, since another recipe may take it as a source of its own."""
        first = self.first
        groups = self.groups(first)
        is_original = ~self.first_copies
        distinct = np.unique(groups[is_original])
        n_held = max(_count_held(distinct, first.is_row), 1)
        n_held = min(n_held, len(distinct) // 2)
        usable = np.unique(groups[is_original & (first.n_documents > 0)])
        if len(usable) < 2:
            return np.zeros(len(first), bool)
        # If many rows could not be encoded, one is still needed on each side.
        n_held = np.clip(n_held, np.searchsorted(distinct, usable[0]) + 1, np.searchsorted(distinct, usable[-1]))
        held = [distinct[:n_held]]
        if first.folders.any():
            originals = np.flatnonzero(is_original)
            originals = originals[np.argsort(first.folders[originals], kind="stable")]
            for own in np.split(originals, 1 + np.flatnonzero(np.diff(first.folders[originals]))):
                in_folder = np.unique(groups[own])
                held.append(in_folder[: min(_count_held(in_folder, first.is_row[own]), len(in_folder) // 2)])
        return is_original & np.isin(groups, np.concatenate(held))

    def scored(self, limit: int) -> np.ndarray:
        """A mask of `val`: at most so many distinct held-out examples, those of the lowest groups."""
        usable = np.flatnonzero(self.is_held & (self.val.n_documents > 0))
        distinct = usable[np.unique(self.val.keys[usable, -1], return_index=True)[1]]
        lowest = distinct[np.argsort(self.groups(self.val)[distinct], kind="stable")[:limit]]
        return np.isin(np.arange(len(self.val)), lowest)

    def unscored_held_out(self, part: Sketches) -> np.ndarray:
        """A mask of a later part's examples that a later stage may validate on."""
        if not self.holds_out:
            return np.zeros(len(part), bool)
        return self.groups(part) < (_HELD_KEYS if len(self.parts) < _LATE_PART else _HELD_KEYS_LATE)


def _count_held(groups: np.ndarray, is_row: np.ndarray) -> int:
    """How many of these distinct, sorted groups are held out."""
    least = _LEAST_ROWS if is_row.mean() > 0.5 else _LEAST_DOCUMENTS
    return max(int(np.searchsorted(groups, _HELD_KEYS)), min(least, len(groups) // 10))


def _common_keys(part: Sketches, is_original: np.ndarray) -> np.ndarray:
    """Those that too many examples have for all to be on one side: a usual prompt's, or a shingle of boilerplate."""
    values, counts = np.unique(part.keys[is_original & ~part.is_row, 0], return_counts=True)
    common = [values[counts > max(1, counts.sum() / 200)]]
    distinct = np.unique(part.keys[:, -1], return_index=True)[1]
    keys = part.keys[distinct[part.is_row[distinct]]]
    for own in keys.T[:-1]:
        values, counts = np.unique(own, return_counts=True)
        common.append(values[(counts > max(_COMMON_PROMPT_ROWS, len(keys) / 4)) | (counts >= max(2, len(keys)))])
    return np.concatenate(common)


class Selector:
    """Chooses the examples to train on, given all that a run validates on."""

    def __init__(self, splits: Sequence[Split], options: SelectOptions, cache: Path) -> None:
        self._options = options
        self._cache = cache
        trained = (split for split in splits if split.source.weight != 0 and not split.source.is_on_hub)
        local = sorted(trained, key=lambda split: split.source.text_bytes(cache))  # The smaller keeps a document.
        firsts = [split.first for split in local] if options.dedup else []
        self._smaller = {split: firsts[:number] for number, split in enumerate(local) if options.dedup}
        self._copies_across = dict(zip(local, find_copies(firsts, [], cache), strict=True)) if len(firsts) > 1 else {}

        alike = defaultdict(list)  # All that share a name and a stride are looked for at once.
        for split in splits:
            alike[split.held_name, split.val.stride].append((split.val, split.is_held))
        for name, contents in options.tasks.items():
            task = Sketches.of(contents)
            alike[f"the task {name}", task.stride].append((task, np.ones(len(task), bool)))
        self._held = [(name, Held(parts)) for (name, _), parts in alike.items()]
        if options.allow_overlap:
            warn(OVERLAP_WARNING)

    def trained(self, split: Split, part: Sketches) -> np.ndarray:
        """A mask of the examples in the split's next part. Its report counts the others."""
        is_trained = np.ones(len(part), bool)
        is_held = split.is_held if part is split.val else split.unscored_held_out(part)
        is_first = part is split.first
        is_copy = split.first_copies if is_first else np.zeros(len(part), bool)
        if not is_first and not split.source.is_on_hub:
            (is_copy,) = find_copies([part], split.parts, self._cache)

        def leave_out(examples: np.ndarray, reason: str) -> int:
            if count := part.count(examples & is_trained):
                split.report.count(reason, count)
            is_trained[examples] = False
            return count

        if not self._options.allow_overlap:
            if part is not split.val:
                leave_out(is_held, "more are held out, for later stages to validate on")
            is_trained[is_held] = False
        if split in self._smaller:
            remedy = "; --dedup=false keeps them"
            split.n_copies += leave_out(is_copy & ~is_held, f"left out, as copies of other documents{remedy}")
            if smaller := self._smaller[split]:
                elsewhere = self._copies_across[split] if is_first else find_copies([part], smaller, self._cache)[0]
                split.n_copies += leave_out(elsewhere, f"left out, as copies of another source's documents{remedy}")
        if not self._options.allow_overlap:
            groups = split.groups(part)
            is_first_of_group = np.isin(np.arange(len(part)), np.unique(groups, return_index=True)[1])
            is_original = is_first_of_group & ~is_copy & ~is_held
            for name, held in self._held:
                overlaps = held.given_away_by(part, groups, is_trained, is_original)
                split.n_overlaps += leave_out(overlaps, f"left out, as they overlap {name}")
        split.parts.append(part)
        return is_trained


def nothing_left(split: Split) -> UserError:
    reasons = ", ".join(split.report.lines())
    remedy = OVERLAP_REMEDY if split.n_overlaps > split.n_copies else "leave it out, or give --dedup=false"
    return UserError(f"nothing of {split.source.path} is left to train on ({reasons}): {remedy}.")

"""Finds the training examples that would give away validation data or a task.

A *segment* is an example's prompt or its text. Sizes are in letters: shingles times their stride.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loaders.select.shingles import WIDTH, Index, is_sampled
from loaders.select.sketches import Sketches

_MOST_OWNERS = 8  # A shingle that more examples have is boilerplate: a licence, a menu, a system prompt.
_MOST_WHOLE_OWNERS = 64  # More documents may have a whole prompt, each with another solution, or most of a text.
_PASSAGE_LETTERS = 64  # Of shingles in a row. A shorter match may be a common phrase.


class _Matches(NamedTuple):
    """The shingles that the two sides share, sorted by held segment, and then by their order in the training data."""

    segment: np.ndarray  # The held one
    shingle: np.ndarray  # Its number among the held ones
    example: np.ndarray  # The training one
    place: np.ndarray  # The number of its shingle among the training ones

    def where(self, mask: np.ndarray) -> "_Matches":
        return _Matches(*(values[mask] for values in self))


class _Shingles:
    """The held ones that a stride samples, sorted by their hashes."""

    def __init__(self, hashes: np.ndarray, segments: np.ndarray, stride: int) -> None:
        sampled = np.flatnonzero(is_sampled(hashes, stride))
        sampled = sampled[np.argsort(hashes[sampled], kind="stable")]
        self.segments = segments[sampled]
        self._stride = stride
        distinct, self._firsts, self._n_held = np.unique(hashes[sampled], return_index=True, return_counts=True)
        self._index = Index(distinct)

    def count_owners(self, part: Sketches, chosen: np.ndarray) -> np.ndarray:
        """For each, how many of the chosen examples have it."""
        n_owners = np.zeros(len(self._firsts), np.int64)
        for theirs, _ in part.shingles(chosen, self._stride):
            np.add.at(n_owners, self._index.find(theirs)[1], 1)
        return np.repeat(n_owners, self._n_held)

    def match(self, part: Sketches, chosen: np.ndarray, is_wanted: np.ndarray) -> _Matches:
        """A shingle that several held segments have matches once for each, up to a limit."""
        found = [np.empty((3, 0), np.int64)]
        n_before = 0
        for theirs, their_segments in part.shingles(chosen, self._stride):
            places, own = self._index.find(theirs)
            match, nth = np.nonzero(np.arange(_MOST_OWNERS) < self._n_held[own, None])
            shingles = self._firsts[own[match]] + nth
            places = places[match]
            found.append(np.stack([shingles, their_segments[places] // 2, n_before + places])[:, is_wanted[shingles]])
            n_before += len(theirs)
        shingle, example, place = np.concatenate(found, axis=1)
        matches = _Matches(self.segments[shingle], shingle, example, place)
        return matches.where(np.argsort(matches.segment, kind="stable"))


class Held:
    """Examples that training must not see: those that a mask chooses of each part. The parts have one stride."""

    def __init__(self, parts: Sequence[tuple[Sketches, np.ndarray]]) -> None:
        self._stride = parts[0][0].stride
        self._keys = np.unique(np.concatenate([part.exact_keys[chosen].ravel() for part, chosen in parts]))
        self._is_row = np.concatenate([part.is_row[chosen] for part, chosen in parts])
        blocks = [(np.empty(0, np.uint64), np.empty(0, np.int64))]
        n_before = 0
        for part, chosen in parts:
            numbers = n_before + np.cumsum(chosen) - 1
            blocks += [(own, 2 * numbers[s // 2] + s % 2) for own, s in part.shingles(chosen, self._stride)]
            n_before += int(chosen.sum())
        self._hashes, self._segments = map(np.concatenate, zip(*blocks, strict=True))
        self._by_stride: dict[int, _Shingles] = {}

    def given_away_by(
        self, part: Sketches, groups: np.ndarray, is_trained: np.ndarray, is_original: np.ndarray
    ) -> np.ndarray:
        """A mask of the part's examples. Only originals count toward boilerplate, so that no copies can pass for it."""
        has_key = np.isin(groups, self._keys) | np.isin(part.keys[:, -1], self._keys)
        return is_trained & (has_key | self._share_text(part, is_trained & ~has_key, is_original))

    def _share_text(self, part: Sketches, is_trained: np.ndarray, is_original: np.ndarray) -> np.ndarray:
        stride = max(self._stride, part.stride)
        if stride not in self._by_stride:
            self._by_stride[stride] = _Shingles(self._hashes, self._segments, stride)
        held = self._by_stride[stride]
        segments = held.segments
        n_owners = held.count_owners(part, is_original)
        quarter = is_original.sum() // 4
        is_own = n_owners <= np.clip(quarter, 1, _MOST_OWNERS)
        is_telling = is_own if part.is_row.any() else n_owners <= np.clip(quarter, 1, _MOST_WHOLE_OWNERS)
        matches = held.match(part, is_trained, is_telling)
        # Two rows may well have one response, as when a question is asked in several ways.
        are_rows = self._is_row[matches.segment // 2] & part.is_row[matches.example]
        matches = matches.where((matches.segment % 2 == 0) | ~are_rows)

        # A pair is a held segment and a training example that share shingles.
        pairs, pair_of_match = np.unique(matches.segment * len(part) + matches.example, return_inverse=True)
        telling_shared = stride * np.bincount(pair_of_match, minlength=len(pairs))
        pair_of_match = pair_of_match[is_own[matches.shingle]]
        matches = matches.where(is_own[matches.shingle])
        own_shared = stride * np.bincount(pair_of_match, minlength=len(pairs))
        segment, example = np.divmod(pairs, len(part))

        def letters_in(of_shingles: np.ndarray) -> np.ndarray:
            """For each pair, how much of its held segment these held shingles are."""
            return stride * np.bincount(segments[of_shingles], minlength=2 * len(self._is_row))[segment]

        size = letters_in(np.ones(len(segments), bool))
        own_size = letters_in(is_own)
        is_text = segment % 2 == 1
        least = np.minimum(size, WIDTH)
        # All that tells a prompt must match: it may differ from another only in a number, or in a short question.
        has_the_prompt = ~is_text & (telling_shared >= np.maximum(letters_in(is_telling), least))
        has_the_text = is_text & (telling_shared >= 0.75 * size)
        has_a_quarter = is_text & (own_shared >= np.maximum(own_size / 4, least))
        # Passages that are scattered over many examples give a text away, if together they are a tenth of it.
        in_passage = _in_passages(matches, pair_of_match, _PASSAGE_LETTERS // stride)
        is_covered = letters_in(np.unique(matches.shingle[in_passage])) >= own_size / 10
        has_a_passage = is_text & is_covered & (np.bincount(pair_of_match[in_passage], minlength=len(pairs)) > 0)
        # An example may be small, and lie within held text.
        in_text = matches.where(matches.segment % 2 == 1)
        n_inside = np.bincount(in_text.example[np.unique(in_text.place, return_index=True)[1]], minlength=len(part))
        lies_within = is_text & (stride * n_inside[example] >= 0.75 * part.stride * part.n_shingles[example].sum(1))

        gives_away = has_the_prompt | has_the_text | has_a_quarter | has_a_passage | lies_within
        # A copy that was cut elsewhere leaves its ends in the examples next to it.
        is_next = np.isin(pairs + 1, pairs[gives_away]) | np.isin(pairs - 1, pairs[gives_away])
        gives_away |= is_text & is_next & (own_shared > 0)
        return np.isin(np.arange(len(part)), example[gives_away])


def _in_passages(matches: _Matches, pair_of_match: np.ndarray, length: int) -> np.ndarray:
    """A mask of the matches that lie in a run of more than `length`."""
    starts_run = (np.diff(matches.place, prepend=-2) != 1) | (np.diff(pair_of_match, prepend=-1) != 0)
    run = np.cumsum(starts_run)
    return np.bincount(run)[run] > length

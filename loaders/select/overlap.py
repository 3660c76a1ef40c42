"""Finds the training examples that would give away validation data or a task.

A *segment* is an example's prompt or its text. Sizes are in letters: shingles times their stride.
"""

from typing import NamedTuple

import numpy as np

from loaders.select.shingles import WIDTH, Index, is_sampled
from loaders.select.sketches import Sketches

_MOST_OWNERS = 8  # A shingle that more examples have is boilerplate: a licence, a menu, a system prompt.
_PROMPT_LETTERS = 200  # A prompt is known by its end, since a passage with many questions may come before.
_PASSAGE_LETTERS = 64  # Of shingles in a row. A shorter match may be a common phrase.


class _Matches(NamedTuple):
    """The shingles that the two sides share, sorted by held segment, and then by their order in the training data."""

    segment: np.ndarray  # The held one
    shingle: np.ndarray  # Its number among the held ones
    example: np.ndarray  # The training one
    place: np.ndarray  # The number of its shingle among the training ones


class Held:
    """Examples that training must not see."""

    def __init__(self, name: str, sketches: Sketches, chosen: np.ndarray | None = None) -> None:
        self.name = name
        chosen = np.ones(len(sketches), bool) if chosen is None else chosen
        self._keys = np.unique(sketches.keys[chosen])
        self._is_row = sketches.is_row
        self._stride = sketches.stride
        blocks = [(np.empty(0, np.uint64), np.empty(0, np.int64)), *sketches.shingles(chosen, sketches.stride)]
        hashes, segments = map(np.concatenate, zip(*blocks, strict=True))
        n_to_end = np.searchsorted(segments, segments, "right") - np.arange(len(segments))
        kept = np.flatnonzero((segments % 2 == 1) | (n_to_end * self._stride <= _PROMPT_LETTERS))
        kept = kept[np.argsort(hashes[kept])]
        self._hashes = hashes[kept]
        self._segments = segments[kept]

    def given_away_by(
        self, part: Sketches, groups: np.ndarray, is_trained: np.ndarray, is_original: np.ndarray
    ) -> np.ndarray:
        """A mask of the part's examples. Only originals count toward boilerplate, so that no copies can pass for it."""
        has_key = np.isin(groups, self._keys) | np.isin(part.keys[:, -1], self._keys)
        return is_trained & (has_key | self._share_text(part, is_trained & ~has_key, is_original))

    def _share_text(self, part: Sketches, is_trained: np.ndarray, is_original: np.ndarray) -> np.ndarray:
        stride = max(self._stride, part.stride)
        sampled = is_sampled(self._hashes, stride)
        segments = self._segments[sampled]
        matches, is_boilerplate = _match(self._hashes[sampled], segments, part, stride, is_trained, is_original)
        # Two rows may well have one response, as when a question is asked in several ways.
        are_rows = self._is_row[matches.segment // 2] & part.is_row[matches.example]
        counts = (matches.segment % 2 == 0) | ~are_rows
        matches = _Matches(*(values[counts] for values in matches))

        # A pair is a held segment and a training example that share shingles.
        pairs, pair_of_match, n_shared = np.unique(
            matches.segment * len(part) + matches.example, return_inverse=True, return_counts=True
        )
        segment, example = np.divmod(pairs, max(1, len(part)))
        n_segments = 2 * len(self._is_row)
        size = stride * np.bincount(segments, minlength=n_segments)[segment]
        own_size = stride * np.bincount(segments[~is_boilerplate], minlength=n_segments)[segment]
        shared = stride * n_shared
        is_text = segment % 2 == 1

        has_the_prompt = ~is_text & (shared >= 0.9 * size)
        has_a_quarter = is_text & (shared >= np.maximum(own_size / 4, np.minimum(size, WIDTH)))
        # Passages that are scattered over many examples give a text away, if together they are a tenth of it.
        in_passage = _in_passages(matches, pair_of_match, _PASSAGE_LETTERS // stride)
        covered = segments[np.unique(matches.shingle[in_passage])]
        is_covered = stride * np.bincount(covered, minlength=n_segments)[segment] >= own_size / 10
        has_a_passage = is_text & is_covered & (np.bincount(pair_of_match[in_passage], minlength=len(pairs)) > 0)
        # An example may be small, and lie within held text.
        in_text = np.unique(matches.place[matches.segment % 2 == 1], return_index=True)[1]
        inside = stride * np.bincount(matches.example[matches.segment % 2 == 1][in_text], minlength=len(part))
        lies_within = is_text & (inside[example] >= 0.75 * part.stride * part.n_shingles[example].sum(1))

        gives_away = has_the_prompt | has_a_quarter | has_a_passage | lies_within
        # A copy that was cut elsewhere leaves its ends in the examples next to it.
        gives_away |= is_text & (np.isin(pairs + 1, pairs[gives_away]) | np.isin(pairs - 1, pairs[gives_away]))
        return np.isin(np.arange(len(part)), example[gives_away])


def _match(
    hashes: np.ndarray,
    segments: np.ndarray,
    part: Sketches,
    stride: int,
    is_trained: np.ndarray,
    is_original: np.ndarray,
) -> tuple[_Matches, np.ndarray]:
    """Given the held shingles, sorted: their matches, and a mask of those that are boilerplate, which have none."""
    distinct, firsts, n_held = np.unique(hashes, return_index=True, return_counts=True)
    index = Index(distinct)
    n_owners = np.zeros(len(distinct), np.int64)
    for theirs, _ in part.shingles(is_original, stride):
        n_owners += np.bincount(index.find(theirs)[1], minlength=len(distinct))
    is_boilerplate = n_owners > np.clip(is_original.sum() // 4, 1, _MOST_OWNERS)

    found = [np.empty((3, 0), np.int64)]
    n_before = 0
    for theirs, their_segments in part.shingles(is_trained, stride):
        places, own = index.find(theirs)
        found.append(np.stack([own, their_segments[places] // 2, n_before + places])[:, ~is_boilerplate[own]])
        n_before += len(theirs)
    own, example, place = np.concatenate(found, axis=1)

    # A shingle matches once for each held segment that has it, up to a limit.
    match, nth = np.nonzero(np.arange(_MOST_OWNERS) < n_held[own, None])
    shingle = firsts[own[match]] + nth
    order = np.argsort(segments[shingle], kind="stable")
    matches = _Matches(segments[shingle][order], shingle[order], example[match][order], place[match][order])
    return matches, np.repeat(is_boilerplate, n_held)


def _in_passages(matches: _Matches, pair_of_match: np.ndarray, length: int) -> np.ndarray:
    """A mask of the matches that lie in a run of more than `length`."""
    starts_run = (np.diff(matches.place, prepend=-2) != 1) | (np.diff(pair_of_match, prepend=-1) != 0)
    run = np.cumsum(starts_run)
    return np.bincount(run)[run] > length

"""Cuts out of training tokens the stretches that held-out tokens have too. Token files have no documents to drop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from loaders.read.cache import build_once, edit_marks
from loaders.read.source import OVERLAP_REMEDY
from loaders.read.spans import Span
from loaders.select.shingles import Index, shingles_of
from loaders.select.sketches import Content
from runtime.console import UserError, say
from runtime.files import digest
from runtime.plan import power_of_two_below
from runtime.tokenizer import Tokenizer

_WIDTH = 32  # Tokens. So long a stretch seldom recurs by chance; of characters, it takes twice as many.
_BLOCK_TOKENS = 2**21
_DENSE_TOKENS = 2**22  # Up to so many, every window is compared.
_SCANNED_TOKENS = 2**27  # Up to so many, all are read. More are probed, so that a run starts in seconds.
_N_PROBES = 4096
_PROBE_TOKENS = 2048
_LONGEST_PATTERN = 1024  # Tokens that repeat a shorter one are a toy, of which nothing can be held out.
_MOST_REPEATS = 8  # A window that recurs more often, and in the held-out tokens too, is boilerplate.


def without_held_tokens(
    spans: list[Span], val: list[Span], tokenizer: Tokenizer | None, tasks: Mapping[str, Sequence[Content]], cache: Path
) -> list[Span]:
    """What is left of the spans of token files. It says how much is not."""
    paths = {str(span.path) for span in spans}
    name = paths.pop() if len(paths) == 1 else "the training tokens"
    held: dict[str, Sequence[Span | np.ndarray]] = {"the validation data": val}
    if tokenizer:
        for task, contents in tasks.items():
            texts = [text for content in contents for text in (content.prompt, content.text)]
            encodings = tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)
            held[f"the task {task}"] = [np.array(encoding.ids) for encoding in encodings]
    for what, tokens in held.items():
        kept = without_overlap(spans, tokens, cache)
        n_cut = sum(map(len, spans)) - sum(map(len, kept))
        if n_cut and not kept:
            raise UserError(f"all of {name} is also in {what}: {OVERLAP_REMEDY}.")
        if n_cut:
            say(f"overlap   {n_cut:,} tokens of {name} are left out, as {what} has them too")
        spans = kept
    return spans


def without_overlap(spans: Sequence[Span], held: Sequence[Span | np.ndarray], cache: Path) -> list[Span]:
    """`held` has spans of validation tokens, or the ids of a task's examples, which need match only half as far."""
    n_tokens = max(sum(map(len, spans)), sum(map(len, held)))
    stride = power_of_two_below(min(32, n_tokens / _DENSE_TOKENS))
    if stride == 1:
        return _cut_out(spans, _shared_stretches(spans, held, stride))

    def build(folder: Path) -> None:
        (folder / "stretches").write_bytes(_shared_stretches(spans, held, stride).tobytes())

    files = sorted({span.path for span in (*spans, *held) if isinstance(span, Span)})
    key = [repr(span) if isinstance(span, Span) else digest(span.tobytes()) for span in (*spans, *held)]
    folder = build_once(cache, ["overlap", edit_marks(files), *key], build)
    return _cut_out(spans, np.fromfile(folder / "stretches", np.int64).reshape(-1, 3))


def _windows(tokens: Span | np.ndarray, stride: int, width: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """In blocks: where the sampled windows start, and their hashes."""
    for start in range(0, len(tokens), _BLOCK_TOKENS):
        stop = start + _BLOCK_TOKENS + width - 1
        ids = tokens.cut(start, stop).ids() if isinstance(tokens, Span) else tokens[start:stop]
        starts, hashes = shingles_of(ids.astype("<u2").tobytes(), stride, width, unit=2)
        yield start + starts, hashes


def _shared_stretches(spans: Sequence[Span], held: Sequence[Span | np.ndarray], stride: int) -> np.ndarray:
    """(n, 3): the number of a span, and a start and a stop in it. They are in order."""
    are_characters = all(span.cut(0, 2**12).ids().max(initial=0) < 512 for span in spans[:8])
    width = _WIDTH * (2 if are_characters else 1) // (1 if all(isinstance(own, Span) for own in held) else 2)
    hashes = [hashes for tokens in held for _, hashes in _windows(tokens, stride, width)]
    distinct, n_held = np.unique(np.concatenate([np.empty(0, np.uint64), *hashes]), return_counts=True)
    index = Index(distinct)

    def is_copied(probe: Span) -> bool:
        _, theirs = next(_windows(probe, stride, width))
        n_shared = int(np.sum(n_held[index.find(theirs)[1]] <= _MOST_REPEATS))
        return n_shared > len(theirs) / 2

    def matches() -> Iterator[np.ndarray]:
        """In blocks of (3, n): the span, the start in it, and the held window."""
        for number, first, stop in worth_reading:
            for starts, theirs in _windows(spans[number].cut(first, stop + width - 1), stride, width):
                places, own = index.find(theirs)
                yield np.stack([np.full(len(own), number), first + starts[places], own])

    worth_reading = list(_worth_reading(spans, is_copied))
    n_trained = np.zeros(len(distinct), np.int64)
    for block in matches():
        np.add.at(n_trained, block[-1], 1)
    recurs = n_trained > _MOST_REPEATS
    is_cut = (n_trained > 0) & ~(recurs & (n_held > 1))
    if stride * recurs.sum() > _LONGEST_PATTERN and n_held[recurs].sum() > 0.9 * n_held.sum():
        is_cut = n_trained > 0  # That is no boilerplate, but one text many times over.
    found = [block[:, is_cut[block[-1]]] for block in matches()] if is_cut.any() else []
    numbers, starts, _ = np.concatenate([np.empty((3, 0), np.int64), *found], axis=1)

    reach = 8 * (stride - 1)  # The match may go on between the sampled windows.
    is_first = (np.diff(numbers, prepend=-1) != 0) | (np.diff(starts, prepend=0) > width + 2 * reach)
    is_last = np.roll(is_first, -1)
    return np.stack([numbers[is_first], starts[is_first] - reach, starts[is_last] + width + reach], axis=1)


def _worth_reading(spans: Sequence[Span], is_copied: Callable[[Span], bool]) -> Iterator[tuple[int, int, int]]:
    """Stretches, as in `_shared_stretches`. Of very many tokens, only those with a copy at either end."""
    n_tokens = sum(map(len, spans))
    for number, span in enumerate(spans):
        if n_tokens <= _SCANNED_TOKENS or len(span) <= _PROBE_TOKENS:
            yield number, 0, len(span)
            continue
        last = len(span) - _PROBE_TOKENS
        starts = [*range(0, last, n_tokens // _N_PROBES), last]
        are_copied = [is_copied(span.cut(start, start + _PROBE_TOKENS)) for start in starts]
        for (first, stop), ends in zip(pairwise([*starts[:-1], len(span)]), pairwise(are_copied), strict=True):
            if any(ends):
                yield number, first, stop


def _cut_out(spans: Sequence[Span], stretches: np.ndarray) -> list[Span]:
    kept = []
    firsts = np.searchsorted(stretches[:, 0], np.arange(1, len(spans)))
    for span, own in zip(spans, np.split(stretches, firsts), strict=False):
        edges = [0, *own[:, 1:].ravel(), len(span)]
        kept += [span.cut(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
    return [span for span in kept if len(span)]

"""Holds out blocks of tokens, where there are no documents to hold out: in token files, or in a few huge texts."""

from collections.abc import Sequence

import numpy as np

from loaders.read.spans import Span


def hold_out(spans: Sequence[Span]) -> tuple[list[Span], list[Span]]:
    """Splits spans into training and validation, which takes blocks from all over: a book ends in its licence."""
    total = sum(map(len, spans))
    n_held = min(total // 20, 2**22)
    n_blocks = min(256, max(2, n_held // 2048))
    size = max(2, n_held // n_blocks)
    starts = [(2 * block + 1) * total // (2 * n_blocks) for block in range(n_blocks)]
    edges = np.array([0, *(edge for start in starts for edge in (start, start + size)), total])
    sides: tuple[list[Span], list[Span]] = ([], [])
    for span in spans:
        for piece in np.flatnonzero((edges[:-1] < len(span)) & (edges[1:] > 0)):
            sides[piece % 2].append(span.cut(edges[piece], edges[piece + 1]))
        edges -= len(span)
    return sides

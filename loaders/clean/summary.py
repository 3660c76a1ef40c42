"""What each step of cleaning has removed, with examples to read."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence

from loaders.clean.chunks import Document
from runtime.console import some_names

SITE_LINES = "site_lines"
_N_EXAMPLES = 3
_EXAMPLE_CHARS = 200
_MOST_LINES = 2**16  # That are counted each by itself


class Summary:
    def __init__(self, steps: Sequence[str]) -> None:
        """`steps` names those that are on, so that one which removes nothing is listed too."""
        self._steps = steps
        self.n_documents = Counter[str]()  # For each step, and for "read" and "kept"
        self._n_bytes = Counter[str]()
        self._reasons = defaultdict[str, Counter[str]](Counter)
        self._examples = defaultdict[str, list[tuple[int, str]]](list)
        self._lines = Counter[str]()
        self._n_masked = Counter[str]()

    def add(self, document: Document) -> None:
        text = (document.prompt + document.text).encode()
        n_line_bytes = sum(len(line.encode()) + 1 for line in document.lines_gone)
        self.n_documents.update(["read", document.step or "kept"])
        self._n_bytes.update({"read": len(text) + n_line_bytes, document.step or "kept": len(text)})
        self._n_bytes[SITE_LINES] += n_line_bytes
        self._lines.update(
            line for line in document.lines_gone if line in self._lines or len(self._lines) < _MOST_LINES
        )
        if not document.step:
            self._n_masked.update(document.n_masked)
        if document.reason:
            self._reasons[document.step][document.reason] += 1
        if document.step:
            examples = self._examples[document.step]
            reason = f" ({document.reason})" if document.reason else ""
            shown = f"  {document.url or document.file}{reason}\n    | {_start_of(document.prompt or document.text)}"
            examples[:] = sorted({*examples, (zlib.crc32(text), shown)})[:_N_EXAMPLES]  # The hash picks them at random.

    def table(self) -> list[str]:
        lines = [f"{'':<12} {'documents':>11} {'MB':>10} {'of the text':>12}"]
        for step in ("read", *self._steps, "kept"):
            name = step if step in ("read", "kept") else f"- {step}"
            documents = "" if step == SITE_LINES else f"{self.n_documents[step]:,}"
            share = self._n_bytes[step] / self._n_bytes["read"]
            reasons = some_names((f"{reason} {count:,}" for reason, count in self._reasons[step].most_common()), 6)
            if step == SITE_LINES and self._lines:
                reasons = f"{self._lines.total():,} lines"
            lines.append(f"{name:<12} {documents:>11} {self._n_bytes[step] / 1e6:>10,.2f} {share:>12.1%}  {reasons}")
        if self._n_masked:
            lines.append("masked: " + ", ".join(f"{count:,} {kind}" for kind, count in self._n_masked.items()))
        return [line.rstrip() for line in lines]

    def examples(self) -> list[str]:
        lines = []
        if self._lines:
            lines += ["", f"Removed by {SITE_LINES}, most often:"]
            lines += [f"  {count:>7,} | {_start_of(line)}" for line, count in self._lines.most_common(2 * _N_EXAMPLES)]
        for step in filter(self._examples.__contains__, self._steps):
            lines += ["", f"Removed by {step}, for example:", *(shown for _, shown in self._examples[step])]
        return lines


def _start_of(text: str) -> str:
    return " ".join(text[: 4 * _EXAMPLE_CHARS].split())[:_EXAMPLE_CHARS]

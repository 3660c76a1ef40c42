"""What became of a source's input: the rows dropped or changed, and whatever was guessed or left unread."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from runtime.console import some_names, warn

# Broken data can have a new fault, or a new key, in every row.
_MOST_COUNTS = 40
_MOST_NAMES = 1000


@dataclass
class Report:
    counts: Counter[str] = field(default_factory=Counter)  # of rows, by what happened to them
    names: dict[str, list[str]] = field(default_factory=dict)  # of files, columns or keys, under a heading

    def count(self, note: str, n_rows: int = 1) -> None:
        has_room = note in self.counts or len(self.counts) < _MOST_COUNTS
        self.counts[note if has_room else "dropped or changed in other ways"] += n_rows

    def name(self, heading: str, names: Iterable[object]) -> None:
        for name in map(str, names):
            listed = self.names.setdefault(heading, [])
            if len(listed) < _MOST_NAMES and name not in listed:
                listed.append(name)

    def add(self, other: "Report") -> None:
        for note, n_rows in other.counts.items():
            self.count(note, n_rows)
        for heading, names in other.names.items():
            self.name(heading, names)

    def clear(self) -> None:
        self.counts.clear()
        self.names.clear()

    def lines(self) -> list[str]:
        named = [f"{heading}: {some_names(names, 40)}" for heading, names in self.names.items()]
        return named + [f"{n_rows:,} {note}" for note, n_rows in self.counts.most_common()]

    def warn(self, subject: object) -> None:
        """For what has no plan to print it in."""
        for line in self.lines():
            warn(f"{subject}: {line}")

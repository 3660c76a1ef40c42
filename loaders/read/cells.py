"""A record's cells, and which of them have been read."""

from collections.abc import Mapping
from typing import Any

from loaders.read.report import Report
from loaders.read.values import column, find_column, is_blank, top_column


class Cells:
    def __init__(self, columns: Mapping[str, Any], report: Report | None = None) -> None:
        self.columns = columns
        self.report = report or Report()
        self.taken = set[str]()

    def peek(self, name: str) -> Any:
        """The value if there is one, which does not count as read."""
        return find_column(self.columns, name)

    def take(self, name: str) -> Any:
        value = column(self.columns, name)
        self.taken.add(name.strip().lower())
        return value

    def first_filled(self, *names: str) -> str:
        return next((name for name in names if not is_blank(self.peek(name))), "")

    def take_any(self, *names: str) -> Any:
        """The first of these that has a value, if any."""
        return self.take(name) if (name := self.first_filled(*names)) else None

    def name_unread(self) -> None:
        read = {top_column(self.columns, name) for name in self.taken}
        filled = [name for name, value in self.columns.items() if not is_blank(value)]
        self.report.name("unread columns", (name or "(unnamed)" for name in filled if name not in read))

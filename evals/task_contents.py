"""What training must not see of a task: its rows in the data's own words, as a training file would have them."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

from core import UserError
from evals.wordings import is_multiple_choice
from loaders.encode.examples import Reading
from loaders.prompts import content_as_row, prompt_of
from loaders.read.readers import Record
from loaders.read.report import Report
from loaders.read.source import Source
from loaders.read.values import BadRow, EmptyRow
from loaders.select.sketches import Content

_ASKED_COLUMNS = ("question", "question_stem", "goal", "ctx", "query", "sentence", "context")


class TaskContents:
    def __init__(self, source: Source, reading: Reading) -> None:
        self._source = source
        self._reading = reading
        # By their records, some of which are read twice
        self._whole: dict[object, Content] = {}
        self._bare: dict[object, str] = {}  # A question without its passage or options

    def add(self, record: Record) -> None:
        with suppress(BadRow, EmptyRow):
            if record.fault or not self._source.keeps(record):
                return
            key = record.origin, record.place or record.columns["text"]
            asked = next((name for name in _ASKED_COLUMNS if isinstance(record.columns.get(name), str)), "")
            content = self._whole[key] = self._content_of(record, asked)
            is_whole = not asked or content.prompt in ("", record.columns[asked])
            is_passage = asked == "context" and not is_multiple_choice(record.columns)
            if not is_whole and not is_passage and record.columns[asked].strip():
                self._bare[key] = record.columns[asked]

    def _content_of(self, record: Record, asked: str) -> Content:
        if content := content_as_row(record, self._reading):
            return content
        if not is_multiple_choice(record.columns):
            with suppress(BadRow, UserError):
                return Content.of(self._reading.example(record, self._source, Report()))
        if not asked:
            return prompt_of(record, self._source, self._reading, Report()).content
        return prompt_of(record, Source(""), replace(self._reading, prompt_field=asked), Report()).content

    def listed(self) -> list[Content]:
        """Training data may have a question without its options. One that several rows share gives nothing away."""
        counts = Counter(self._bare.values())
        return [*self._whole.values(), *(Content("", asked, asked) for asked, count in counts.items() if count == 1)]

"""The headers and quoting of CSV and TSV files."""

import csv
from pathlib import Path

import pytest

from loaders.read.source import Source
from tests.helpers import write_jsonl
from tests.loaders.helpers import cached, examples, rows_in


def test_a_csv_typed_with_spaces_after_its_commas():
    Path("a.csv").write_text('id, text\n1, "one, two"\n')
    assert examples(Source("a.csv")) == ["one, two"]


def test_a_tsv_that_never_quotes_keeps_its_rows_and_nan_is_not_text():
    Path("a.tsv").write_text('id\ttext\n1\t"No," he said\n2\tplain\n3\t"Yes\n')
    assert examples(Source("a.tsv")) == ['"No," he said', "plain", '"Yes']
    assert examples(Source(write_jsonl("a.jsonl", [{"text": "a"}, {"text": float("nan")}]))) == ["a"]


def write_table(path, rows, **options):
    with open(path, "w", newline="") as file:
        csv.writer(file, **options).writerows(rows)
    return path


@pytest.mark.parametrize("cell", ["Notes:\nprompt,response\nx,y", "Notes:\nquestion;answer\nend", "x\nInput\ny"])
@pytest.mark.parametrize("header", [("prompt", "response"), ("task", "solution")])
def test_the_header_is_never_found_inside_a_cell_or_among_the_rows(header, cell):
    write_table("a.csv", [header, (cell, "A"), ("question", "answer")])
    got = rows_in("a.csv", prompt_field=header[0], response_field=header[1])
    assert got == [f"user:{cell}|assistant:[A]|", "user:question|assistant:[answer]|"]


def test_a_title_above_the_header_is_named():
    write_table("a.csv", [("Export of May",), (), ("task", "solution"), ("Q", "A")])
    got = cached("a.csv", prompt_field="task", response_field="solution")
    assert got.report.lines() == ["unread above the header: a.csv to line 2"]


def test_two_stray_quotation_marks_merge_no_rows_in_silence():
    lines = ["prompt\tresponse", 'say\t"Hello', "a\tb", 'size\t3"']
    Path("a.tsv").write_text("\n".join(lines))
    assert len(rows_in("a.tsv")) == 3
    Path("a.csv").write_text("\n".join(lines).replace("\t", ","))
    assert "quotation marks above: a.csv:4" in cached("a.csv").report.lines()[0]
    write_table("b.tsv", [("prompt", "response"), ("Q", "one\n\ttwo")], delimiter="\t")
    assert rows_in("b.tsv") == ["user:Q|assistant:[one\n\ttwo]|"]

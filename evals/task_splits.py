"""Which split of a task is scored, and which gives the shots. For a known benchmark, they are lm-eval's."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from evals.wordings import is_lettered
from loaders.read.answers import label_column
from loaders.read.cells import Cells
from loaders.read.options import label_text
from loaders.read.readers import Record
from loaders.read.source import Source
from loaders.read.source_flags import held_out_part


def is_lambada(source: Source) -> bool:
    """On the Hub, nothing but its name tells it from text."""
    return "lambada" in Path(source.path).name.lower()


def scored_source(source: Source, first_record: Callable[[Source], Record | None]) -> Source:
    """ARC, OpenBookQA, MMLU and LAMBADA are scored on their test split, although they have one for validation."""
    held = held_out_part(source)
    if source.split or source.val_split or held.split == "test" or not {"test"} < source.split_names:
        return held
    test = replace(source, split="test")
    if is_lambada(source):
        return test
    first = first_record(test)
    if first is None or not (name := label_column(Cells(first.columns))):
        return held
    is_mmlu = is_lettered(first.columns) and not first.columns.keys().isdisjoint(["choices", "d"])
    return test if (is_mmlu or name == "answerkey") and label_text(first.columns[name]) else held


def shots_source(source: Source, scored: Source, columns: Mapping[str, Any]) -> Source:
    """The training split, if the dataset has one beside the part that is scored. Otherwise that part itself."""
    wanted = ["train"]
    if is_lettered(columns):
        wanted = ["dev", "train", "validation", "val"]  # MMLU's `dev` has five questions of each subject.
    elif is_lambada(source):
        wanted = ["validation", "val", "train"]  # Its training split is whole novels.
    others = set() if scored.split == "all" else source.split_names - {scored.split}
    return next((replace(scored, split=name) for name in wanted if name in others), scored)

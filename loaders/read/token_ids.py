"""Reads a record that is already tokenized, with its labels or masks."""

from typing import NamedTuple

from loaders.read.cells import Cells
from loaders.read.values import BadRow, decoded

_MASK_COLUMNS = ("completion_mask", "assistant_masks", "loss_mask")


class TokenIds(NamedTuple):
    ids: list[int]
    is_target: list[bool] | None  # None if the data does not say


def read_token_ids(cells: Cells) -> TokenIds:
    def numbers(name: str) -> list[int]:
        values = decoded(cells.take(name))
        if not isinstance(values, list) or not all(isinstance(value, int) for value in values):
            raise BadRow(f"{name!r} is not a list of whole numbers")
        if name != "input_ids" and len(values) != len(ids):
            raise BadRow(f"{name!r} and 'input_ids' differ in length")
        return values

    ids = numbers("input_ids")
    masks = [numbers(name) for name in _MASK_COLUMNS if cells.first_filled(name)]
    if cells.first_filled("labels") and isinstance(decoded(cells.columns["labels"]), list):  # else it is a class
        labels = numbers("labels")
        if any(label not in (number, -100) for number, label in zip(ids, labels, strict=True)):
            raise BadRow("each of 'labels' must be -100 or the id at the same place in 'input_ids', not shifted")
        masks.append([label != -100 for label in labels])
    attended = numbers("attention_mask") if cells.first_filled("attention_mask") else [1] * len(ids)
    places = [place for place, is_real in enumerate(attended) if is_real]  # the others are padding
    is_target = [all(mask[place] for mask in masks) for place in places] if masks else None
    return TokenIds([ids[place] for place in places], is_target)

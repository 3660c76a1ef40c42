"""Writes a part of a source into the cache, as `Documents` and `Sketches` read it."""

import hashlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from loaders.encode.examples import EncodedBatch
from loaders.read.report import Report

_HASHED_FILES = ("ids", "mask", "lengths", "hashes")


class PartWriter:
    def __init__(self, folder: Path, dtype: str, is_masked: bool, stack: ExitStack) -> None:
        self._dtype = dtype
        self._is_masked = is_masked
        self.report = Report()
        names = (*_HASHED_FILES, "sketches", "shingles")
        self._files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        self._n_tokens = 0
        self._n_targets = 0
        self._content = hashlib.sha256()
        self._unhashed = list[dict[str, np.ndarray]]()

    def write(self, batch: EncodedBatch) -> None:
        if batch.is_target is not None and not self._is_masked:  # the data itself rules out some tokens
            self._is_masked = True
            for start in range(0, self._n_tokens, 2**24):
                self._files["mask"].write(b"\1" * min(2**24, self._n_tokens - start))
        mask = np.ones(len(batch.ids) * self._is_masked, "u1") if batch.is_target is None else batch.is_target
        hashes = np.repeat(batch.sketches["hash"], batch.sketches["n_documents"])
        arrays = {"ids": batch.ids, "mask": mask, "lengths": batch.lengths, "hashes": hashes}
        for name, array in (arrays | {"sketches": batch.sketches, "shingles": batch.shingles}).items():
            self._files[name].write(array.tobytes())
        self._unhashed.append(arrays)
        self._n_tokens += len(batch.ids)
        self._n_targets += int(mask.sum()) if self._is_masked else len(batch.ids) - len(batch.lengths)
        self.report.add(batch.report)

    def hash_block(self) -> None:
        """The digest takes the four arrays in turn for each block of text. Stored runs know their data by it."""
        for name in _HASHED_FILES:
            for arrays in self._unhashed:
                self._content.update(arrays[name].tobytes())
        self._unhashed.clear()

    def about(self) -> dict[str, Any]:
        about = {"dtype": self._dtype, "masked": self._is_masked, "targets": self._n_targets}
        return about | {"digest": self._content.hexdigest()}

"""Chooses best.pt. Only scores on the same validation data compete, so when that changes, best.pt is scored again."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from runtime.checkpoint import read_checkpoint, write_checkpoint
from runtime.console import say
from runtime.distributed import broadcast, from_rank_0, on_rank_0, shard_like, to_local
from runtime.files import digest, writing
from runtime.metrics import as_loss
from runtime.parallel import ParallelModel
from runtime.saving import Checkpointer
from runtime.trainable import trained_weights


class Score(NamedTuple):
    """What best.pt stores of the evaluation that chose it."""

    deciding_loss: float = math.inf
    val_loss: float = math.nan
    best_by: str = ""
    validated_on: str = ""


class BestModel:
    """Every rank makes the same calls."""

    def __init__(self, checkpointer: Checkpointer, parallel: ParallelModel) -> None:
        self.path = checkpointer.folder.path / "best.pt"
        self.score = Score()  # It may be newer than last.pt.
        self.best_by = ""
        self.validation_sets: set[str] = set()
        self.is_in_the_model = False
        self._new_score: Score | None = None  # What the run records while best.pt is in the model
        self._waiting_score: Score | None = None  # It competes once best.pt has been scored on the same data.
        self._checkpointer = checkpointer
        self._parallel = parallel
        self._state = checkpointer.state

    def start(self, on_score: Callable[[float], None]) -> None:
        """A best.pt that does not tell what it was scored on goes by the last.pt beside it."""
        stored = from_rank_0(self._checkpointer.folder.best)
        self.score = Score(**{"validated_on": self._state.validated_on} | stored)
        self.best_by = self.score.best_by or "val_loss"
        self._on_score = on_score

    def record(self, metrics: Mapping[str, float], best_by: str) -> None:
        self.best_by = best_by
        validated_on = digest(*sorted(self.validation_sets), self._checkpointer.config.best_on)
        score = Score(as_loss(best_by, metrics[best_by]), metrics.get("val_loss", math.nan), best_by, validated_on)
        if self.is_in_the_model:
            self._new_score = score
        elif self._state.step and not self._is_comparable(score):
            self._waiting_score = score
        else:
            self._offer(score)

    def score_again(self) -> Iterator[int]:
        """Only the recipe knows how it evaluates. So its loop gets the same step again, with best.pt in the model."""
        if self._waiting_score:
            with self._in_the_model() as is_loaded:
                if is_loaded:
                    self._state.is_midway = True
                    yield self._state.step
            self.settle()

    def settle(self) -> None:
        """Lets a score that has waited compete."""
        if score := self._waiting_score:
            self._waiting_score = None
            self._take_new_score()
            self._offer(score)

    def _is_comparable(self, score: Score) -> bool:
        is_alike = self.score.validated_on == score.validated_on and self.score.best_by in ("", score.best_by)
        return is_alike or self.score.deciding_loss == math.inf

    def _offer(self, score: Score) -> None:
        """Saves the present weights if they are better. Before step 1 they are not trained, and never count."""
        state = self._state
        if state.validated_on not in ("", score.validated_on):
            state.best_loss = self.score.deciding_loss
            state.stale_evals = state.worse_evals = 0
            state.validated_since = state.step
        state.validated_on = score.validated_on
        if not state.step:
            return
        if score.deciding_loss < self.score.deciding_loss:
            self._checkpointer.save(self.path, wait=False, **score._asdict())
            self.score = score
        self._on_score(score.deciding_loss)

    @contextmanager
    def _in_the_model(self) -> Iterator[bool]:
        """Puts best.pt's weights in place of the trained ones, and tells whether that could be done."""
        checkpointer = self._checkpointer
        # With nothing left unsaved, no emergency save can take best.pt's weights for the run's.
        checkpointer.save_last(replace(self._state, is_midway=True))
        weights = self._weights()
        own = {name: to_local(weight).to("cpu", copy=True) for name, weight in weights.items()}
        try:
            self.is_in_the_model = self.load()
            yield self.is_in_the_model
        finally:  # It needs no other rank, which may have failed.
            self.is_in_the_model = False
            for name, weight in weights.items():
                to_local(weight).copy_(own[name])

    def load(self) -> bool:
        """Overwrites the trained weights with best.pt's, and tells whether that could be done."""
        self._checkpointer.wait()
        weights = self._weights()
        stored = on_rank_0(self._stored_weights) or {}
        if not from_rank_0(stored.keys() == weights.keys()):  # An early LoRA run's holds no adapters.
            return False
        for name, weight in weights.items():
            whole = broadcast(stored.pop(name, weight), self._parallel.device)
            to_local(weight).copy_(to_local(shard_like(weight, whole)))
        return True

    def _weights(self) -> dict[str, Tensor]:
        model = self._parallel.model
        weights = trained_weights(model) if model.frozen else model.network.state_dict()
        return {name: weight.detach() for name, weight in weights.items()}

    def _stored_weights(self) -> dict[str, Tensor]:
        if not self.path.is_file():  # The user has moved it away.
            return {}
        saved = read_checkpoint(self.path)
        return dict(saved.get("lora", {}).get("weights", {}) if self._parallel.model.frozen else saved["model"])

    def _take_new_score(self) -> None:
        """Stores it in best.pt. One that could not be scored again becomes a snapshot, so that it is not lost."""
        self._checkpointer.take_over()
        self._checkpointer.wait()
        self.score = self._new_score or Score()
        if math.isnan(self.score.deciding_loss):
            self.score = self.score._replace(deciding_loss=math.inf)
        on_rank_0(self._store_new_score)
        self._state.best_loss = self.score.deciding_loss
        self._new_score = None

    def _store_new_score(self) -> None:
        saved = read_checkpoint(self.path, mmap=False)
        cause = f"The validation changed, and best.pt, of step {saved['step']},"
        if score := self._new_score:
            write_checkpoint(saved | self.score._asdict(), self.path)
            say(f"{cause} now has {score.best_by} {as_loss(score.best_by, score.deciding_loss):.4f}.")
            return
        snapshot = self.path.with_name(f"earlier_best_{saved['step']}.pt")
        with writing(snapshot):
            self.path.replace(snapshot)
        say(f"{cause} cannot be scored again in this run: it is kept as {snapshot}.")

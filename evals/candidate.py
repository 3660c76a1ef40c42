"""A model that is being evaluated, and what the metrics of all tasks share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

import core
from evals.scoring import Score, Scored, score_rows
from loaders.encode.formats import with_template_kwargs
from runtime.console import printable

Metrics = dict[str, float]
Advance = Callable[[int], object]  # is told how many more items are done
Result = TypeVar("Result")


@dataclass(frozen=True)
class Candidate:
    name: str
    loaded: core.Pretrained
    seq_len: int
    seed: int = 0
    batch_size: int | None = None  # in generation
    keep_answer: Callable[[dict[str, Any]], object] = lambda answer: None  # gets each question with the model's answer

    @property
    def tokenizer(self) -> core.Tokenizer:
        return self.loaded.required_tokenizer(self.name)

    def under(self, template_kwargs: str) -> "Candidate":
        """With those variables in its chat template. It may be compared with models that have none."""
        if not template_kwargs:
            return self
        if not self.tokenizer.chat_template:
            core.warn(f"{self.name} has no chat template, so template_kwargs are unused.")
            return self
        tokenizer = with_template_kwargs(self.tokenizer, template_kwargs)
        return replace(self, loaded=self.loaded._replace(tokenizer=tokenizer))

    def progress(self, n_rows: int) -> Any:
        from tqdm.auto import tqdm

        return tqdm(total=n_rows, desc=printable(self.name), unit=" rows", leave=False, disable=None)

    def for_each(self, n_items: int, work: Callable[[range, Advance], list[Result]]) -> list[Result]:
        """A result for each item. `work` gives those of a range of them, so that ranks can share the items."""
        with self.progress(n_items) as bar:
            return work(range(n_items), bar.update)

    def score(self, rows: Sequence[Scored]) -> list[Score]:
        model = self.loaded.model
        return self.for_each(len(rows), lambda share, advance: score_rows(model, [rows[n] for n in share], advance))


def mean_with_error(name: str, by_question: Sequence[float] | np.ndarray) -> Metrics:
    """The mean, and its standard error."""
    values = np.asarray(by_question, float)
    error = values.std(ddof=1) / math.sqrt(len(values)) if len(values) > 1 else 0.0
    return {name: float(values.mean()), f"{name}_stderr": float(error)}

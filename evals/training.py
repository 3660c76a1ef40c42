"""Follows evaluation tasks during training. The ranks share the questions, and the scores go into log.csv."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import core
from core import Settings, UserError
from evals.candidate import Advance, Candidate, Metrics, Result
from evals.options import TaskOptions, listed_tasks
from evals.tasks import read_task

# By kind, the metrics that can pick best.pt. The first is the task's score.
_DECIDING = {
    "choices": ("accuracy", "accuracy_norm"), "last word": ("accuracy",), "generation": ("accuracy",),
    "text": ("loss",), "responses": ("response_loss",), "probes": ("known", "median"),
}  # fmt: skip
_PAUSES = 16  # in each task, at which a sharded run can be stopped


class EvalTasks:
    """Reads `settings.eval_tasks`. If `settings.best_on` names one of them, it becomes that task's column."""

    def __init__(self, settings: Settings, source_names: Sequence[str] = ()) -> None:
        self._tasks, self.best_by = [], "val_loss"
        if settings.eval_tasks:
            shared = {name: getattr(settings, name) for name in ("skip_bad_rows", "allow_special")}
            listed = listed_tasks(settings.eval_tasks, TaskOptions(generate=True, **shared), _only_encoding(settings))
            with tempfile.TemporaryDirectory() as cache:
                self._tasks = [read_task(source, options, Path(cache)) for source, options in listed]
        for task in self._tasks:
            core.say(f"task      {task.name}: {task.kind}, logged as eval/{task.name}/{_DECIDING[task.kind][0]}")
        self._choose_best_by(settings, source_names)

    def _choose_best_by(self, settings: Settings, source_names: Sequence[str]) -> None:
        columns: dict[str, str] = {}
        for task in self._tasks:
            own = [f"eval/{task.name}/{metric}" for metric in _DECIDING[task.kind]]
            columns |= {task.name: own[0]} | {name: name for name in own}
        if settings.best_on in source_names and settings.best_on in columns:
            remedy = f"for the task, give --best_on={columns[settings.best_on]}"
            core.warn(f"--best_on={settings.best_on} is taken as the source, whose loss picks best.pt: {remedy}.")
        elif settings.best_on in columns:
            self.best_by = settings.best_on = columns[settings.best_on]
        elif settings.best_on and settings.best_on not in (*source_names, "val_data" if source_names else ""):
            known = ", ".join([*source_names, *columns]) or "none, without --eval_tasks"
            raise UserError(f"--best_on names {settings.best_on!r}, but the sources and tasks are {known}: correct it.")

    def score(self, run: core.Run) -> Metrics:
        """Every rank must call it, and gets the same."""
        if not self._tasks:
            return {}
        loaded, seq_len = core.Pretrained(run.model, run.tokenizer), min(run.model.context, 2048)
        candidate = _CandidateInTraining("the run", loaded, seq_len, run.config.seed, run=run)
        columns: Metrics = {}
        with run.evaluating():
            for task in self._tasks:
                metrics = task.metrics(candidate)
                logged = [name for name in metrics if name in _DECIDING[task.kind] or name.startswith("pass@")]
                columns |= {f"eval/{task.name}/{name}": metrics[name] for name in logged if "_stderr" not in name}
                if self.best_by.startswith(f"eval/{task.name}/"):  # so scores on other questions are never compared
                    run.checkpointer.validation_sets.add(task.fingerprint)
        return columns


def _only_encoding(settings: Settings) -> Settings:
    """The run's subset and splits are those of its training data."""
    return Settings(encoding=settings.encoding)


@dataclass(frozen=True)
class _CandidateInTraining(Candidate):
    run: core.Run = field(kw_only=True)

    def for_each(self, n_items: int, work: Callable[[range, Advance], list[Result]]) -> list[Result]:
        """Neighbouring items go to one rank, as they may share a context."""
        rank, n_ranks = core.rank(), core.world_size()
        share = range(n_items * rank // n_ranks, n_items * (rank + 1) // n_ranks)
        n_done = n_pauses = 0

        def advance(n_more: int) -> None:
            """Under `shard` a pause is a collective, so all ranks make as many, however their work is batched."""
            nonlocal n_done, n_pauses
            n_done += n_more
            while n_pauses < min(_PAUSES, _PAUSES * n_done // max(1, len(share))):
                self.run.preemption.give_way(is_slow=True)
                n_pauses += 1

        results, refusal = [], ""
        try:
            results = work(share, advance)
        except UserError as error:  # a reward function may fail on one rank alone
            if error.exit_code != 1:  # a stop signal
                raise
            refusal = str(error)
        advance(len(share) + 1)
        gathered = core.all_gather_object((results, refusal))
        if refusals := [refusal for _, refusal in gathered if refusal]:
            raise UserError(refusals[0])
        return [result for theirs, _ in gathered for result in theirs]

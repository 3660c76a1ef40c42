"""Validates a run on each of its sources, and compares its end with its start."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import core
from loaders.mixing import Mix
from runtime.metrics import as_loss, is_clearly_below

Groups = Mapping[str, Sequence[str]]  # Names of sources, whose losses are also logged together


class HeldOutMix(Protocol):
    @property
    def val_sets(self) -> Mapping[str, core.Rows]: ...

    @property
    def deciding(self) -> Sequence[str]: ...

    def weighted_mean(self, by_source: Mapping[str, float]) -> float: ...


def validate_mix(run: core.Run, mix: HeldOutMix, groups: Groups | None = None) -> dict[str, float]:
    """`val_loss/NAME` for each source and group, and `val_loss`: that of `best_on`, or the mean by weight."""
    with run.evaluating():  # A sharded run then gathers its weights once.
        results = {name: run.evaluate(rows) for name, rows in mix.val_sets.items()}

    def mean(names: Sequence[str], key: str) -> float:
        return mix.weighted_mean({name: results[name][key] for name in names if name in results})

    metrics = {"val_loss": mean(mix.deciding, "val_loss")}
    if all("val_bpb" in result for result in results.values()):
        metrics["val_bpb"] = mean(mix.deciding, "val_bpb")
    metrics |= {f"val_loss/{name}": result["val_loss"] for name, result in results.items()}
    for group, names in (groups or {}).items():
        if any(name in results for name in names):
            metrics[f"val_loss/{group}"] = mean(names, "val_loss")
    return metrics


def print_before_and_after(run: core.Run, mix: Mix, groups: Groups | None = None) -> None:
    """Both losses are always of the same data, though a resumed run may have been given other."""
    since = run.state.validated_since
    losses = {name: values for name in mix.val_sets if (values := run.history(f"val_loss/{name}", since))}
    history = {f"val_loss/{name}": values for name, values in losses.items()}
    for group, names in (groups or {}).items():  # In the log, a group may have had other members.
        if members := [name for name in names if name in losses]:
            before = mix.weighted_mean({name: losses[name][0] for name in members})
            after = mix.weighted_mean({name: losses[name][-1] for name in members})
            history[f"val_loss/{group}"] = [before, after]
    _print_changes(run, history, "val_loss")


def print_validation_changes(run: core.Run, best_by: str) -> None:
    """Compares all the `val_` columns, for a run that logs more than losses."""
    names = dict.fromkeys(name for row in run.log_rows for name in row if name.startswith("val_"))
    history = {name: values for name in names if (values := run.history(name, run.state.validated_since))}
    _print_changes(run, history, best_by)


def _print_changes(run: core.Run, history: dict[str, list[float]], usual_best_by: str) -> None:
    since = run.state.validated_since
    history = history | _task_history(run.log_rows)
    if since:
        core.say(f"The validation data changed, so `before` is step {since}.")
    width = max(map(len, history), default=0)
    core.say(f"{'':<{width}}    before     after")
    for name, values in history.items():
        core.say(f"{name:<{width}} {values[0]:>9.4f} {values[-1]:>9.4f}  ({values[-1] - values[0]:+.4f})")
    best_by = run.config.best_on if run.config.best_on in history else usual_best_by
    deciding = [as_loss(best_by, value) for value in run.history(best_by, max(since, 1))]
    if deciding and is_clearly_below(run.state.best_loss, deciding[-1]):
        core.say("That is the last step. An earlier one was better: it is best.pt, which tools.export takes.")


def _task_history(rows: Sequence[Mapping[str, str]]) -> dict[str, list[float]]:
    """The scores on the latest probes and tasks. Their columns come with a digest of what was asked."""
    last = next((row for row in reversed(rows) if "val_loss" in row or "val_reward" in row), {})
    history = {}
    for name in last:
        asked = f"{name.rpartition('/')[0]}/digest"
        if name != asked and (asked in last or name.startswith("probes/")):
            history[name] = [float(row[name]) for row in rows if name in row and row.get(asked) == last.get(asked)]
    return history

"""Tells the same command again, which resumes the run in `out`, from a `resume_from` that would be ignored for it."""

from collections.abc import Mapping
from json import loads
from pathlib import Path
from typing import Any

from runtime.console import UserError, say
from runtime.files import read_json
from runtime.overwriting import saves_in, settings_file
from runtime.plan import FolderConfig

_Saved = Mapping[str, Any]  # A checkpoint's content


def saves_at(resume_from: str) -> list[Path]:
    source = Path(resume_from)
    return saves_in(source) if source.is_dir() else [source]


def check_branch(own: _Saved, source: _Saved, config: FolderConfig) -> None:
    """Refuses unless the save in `out` is of a run that began at `resume_from`."""
    settings = loads(own["resume"]["settings"])
    began_at = settings["max_steps"] - settings["cooldown_steps"] if settings.get("cooldown_steps") else None
    is_on_its_way = _has_led_to(source, own)
    if is_on_its_way and source["step"] in (own["step"], began_at):
        return
    # Until the run has saved, its last.pt is a copy of the source, and only settings.json is its own.
    named_before = (read_json(settings_file(Path(config.out))) or settings).get("resume_from")
    if named_before and _is_same_place(named_before, config.resume_from):
        if is_on_its_way and began_at is None:
            return
        if not own["resume"]["state"]["has_ended"]:
            say(f"{config.resume_from} has changed since the run in {config.out} began there, and is not read again.")
            return
    cause = f"{config.out} holds a run that did not begin at --resume_from={config.resume_from} (step {source['step']})"
    raise UserError(f"{cause}: give another --out, or --overwrite; to go on with that run, leave out --resume_from.")


def _is_same_place(one: str, other: str) -> bool:
    return bool({path.resolve() for path in saves_at(one)} & {path.resolve() for path in saves_at(other)})


def _has_led_to(earlier: _Saved, later: _Saved) -> bool:
    """A save carries its log, so that of a run's later save begins with the same steps."""
    steps = _logged_steps(earlier)
    return earlier["step"] <= later["step"] and steps == _logged_steps(later)[: len(steps)]


def _logged_steps(saved: _Saved) -> list[tuple[str | None, ...]]:
    rows = loads(saved["resume"]["log"])
    return [(row["iter"], row["lr"], row.get("train_loss")) for row in rows if "lr" in row]

"""How a run reads its data, where that could differ from one start to the next. last.pt keeps these choices."""

from contextlib import suppress
from datetime import date
from json import dumps, loads
from pathlib import Path
from typing import Any

import core
from core import Settings, UserError


def data_choices(settings: Settings, tokenizer: core.Tokenizer | None, may_sample: bool = False) -> dict[str, Any]:
    """Those of the run that is about to be resumed, or else new ones. They are the same on all ranks."""
    choices = {"template_date": date.today().isoformat(), "streams": True, "samples": may_sample}
    if core.rank() == 0 and hasattr(settings, "resume_from"):
        choices |= _stored_choices(settings)
    choices = loads(core.text_of_rank_0(dumps(choices)))
    if given := getattr(settings, "template_date", ""):
        try:
            choices["template_date"] = date.fromisoformat(given).isoformat()
        except ValueError:
            raise UserError(f"--template_date={given} is not a date: give one such as 2026-12-31.") from None
    if tokenizer and "strftime_now" in (tokenizer.chat_template or ""):
        core.say(f"date      {choices['template_date']}, for the chat template, on whatever day the run goes on")
    else:
        choices["template_date"] = ""
    return {name: choices[name] for name in ("template_date", "streams", "samples")}


def _stored_choices(settings: Settings) -> dict[str, Any]:
    """`core.Run` says what is wrong with a save. Kaggle's inputs may also hold the run that made the base."""
    named: list[Path] = []
    with suppress(UserError):
        named = core.named_saves(settings)
    found = []
    for path in named or core.kaggle_saves(settings):
        with suppress(UserError, KeyError):
            saved = core.read_checkpoint(path)
            if named or bool(saved["run"]["base"]) == bool(settings.base):
                found.append((saved["step"], _before_choices(path) | saved["resume"].get("choices", {})))
        if named and found:
            break
    return max(found, key=lambda save: save[0])[1] if found else {}


def _before_choices(save: Path) -> dict[str, Any]:
    """For a run that kept none. Its lock was made when it began, and is never written to."""
    began = min(path.stat().st_mtime for path in (save, *save.parent.glob(".lock")))
    return {"template_date": date.fromtimestamp(began).isoformat(), "streams": False, "samples": False}

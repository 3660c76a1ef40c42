"""Keeps a LoRA run's work from depending on a base that may be replaced."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import core
from interop.export import is_export
from interop.load import checkpoint_in
from interop.lora_saves import linked_base


def link_base(run: core.Run) -> None:
    """A base that we wrote is replaced when its own run goes on. Hard links keep its content, and take no room."""
    if not run.model.lora_base or core.rank() > 0:
        return
    base, folder = checkpoint_in(Path(run.settings.base)), run.checkpointer.folder
    linked, unfinished = linked_base(folder.path, folder.identity), folder.path / ".lora_base.tmp"
    is_checkpoint = base.is_file() and (base.parent / "settings.json").is_file() and base.name in ("best.pt", "last.pt")
    if linked.exists() or not (is_checkpoint or is_export(base)):
        return
    with suppress(OSError):  # another disk, or one without links
        unfinished.mkdir(exist_ok=True)
        for file in [base] if is_checkpoint else base.iterdir():
            os.link(file.resolve(), unfinished / file.name)
        unfinished.rename(linked)
    shutil.rmtree(unfinished, ignore_errors=True)


def make_best_whole(run: core.Run) -> None:
    """After the last step, adds the merged weights to best.pt, so that the run's result no longer needs its base."""
    best, checkpointer = run.checkpointer.folder.path / "best.pt", run.checkpointer
    checkpointer.wait()
    if not run.model.lora_base or core.rank() > 0 or not best.is_file():
        return
    saved = core.read_checkpoint(best, mmap=False)
    if not saved["model"]:
        _save_whole(run, saved, best)
    linked = linked_base(best.parent, checkpointer.folder.identity)
    if not Path(run.settings.base).resolve().is_relative_to(linked.resolve()):  # unless it is the only base left
        core.discard(linked)


def _save_whole(run: core.Run, saved: dict[str, Any], path: Path) -> None:
    checkpointer = run.checkpointer
    trained = {name: weight for name, weight in run.model.named_parameters() if weight.requires_grad}
    latest = {name: weight.data for name, weight in trained.items()}
    with checkpointer.lock:  # or a signal could save best.pt's adapters as last.pt's
        try:
            for name, weight in trained.items():
                weight.data = saved["lora"]["weights"][name].to(weight.device)
            kept = {key: saved[key] for key in ("step", "val_loss", "deciding_loss") if key in saved}
            checkpointer.save(path, whole=True, **kept)
        finally:
            for name, weight in trained.items():
                weight.data = latest[name]

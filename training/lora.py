"""Keeps a LoRA run's work from depending on a base that may be replaced."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import core
from interop.export.hf_folder import is_export
from interop.load import checkpoint_in
from interop.lora_saves import linked_base, lora_changes
from runtime.checkpoint import read_checkpoint, write_checkpoint
from runtime.files import discard
from runtime.trainable import host_weights


def link_base(run: core.Run) -> None:
    """A base that we wrote is replaced if its own run is resumed. Hard links keep its content, and take no room."""
    if not run.model.lora_base or core.rank() > 0:
        return
    base = checkpoint_in(Path(run.config.base))
    linked = linked_base(Path(run.config.out), run.identity)
    is_checkpoint = base.is_file() and (base.parent / "settings.json").is_file() and base.name in ("best.pt", "last.pt")
    if linked.exists() or not (is_checkpoint or is_export(base)):
        return
    unfinished = linked.with_name(".lora_base.tmp")
    with suppress(OSError):  # The base is on another disk, or on one without links.
        unfinished.mkdir(exist_ok=True)
        for file in [base] if is_checkpoint else base.iterdir():
            os.link(file.resolve(), unfinished / file.name)
        unfinished.rename(linked)
    shutil.rmtree(unfinished, ignore_errors=True)


def make_best_whole(run: core.Run) -> None:
    """After the last step, adds the merged weights to best.pt, so that the run's result no longer needs its base."""
    run.wait_for_saves()
    best = Path(run.config.out, "best.pt")
    if not run.model.lora_base or core.rank() > 0 or not best.is_file():
        return
    saved = read_checkpoint(best, mmap=False)
    if not saved["model"]:
        saved["model"] = host_weights(run.model, merged=False)
        for name, change in lora_changes(run.model, saved):
            saved["model"][name] = saved["model"][name] + change
        write_checkpoint(saved, best)
    linked = linked_base(best.parent, run.identity)
    if not Path(run.config.base).resolve().is_relative_to(linked.resolve()):  # It may be the only base left.
        discard(linked)

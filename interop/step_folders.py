"""Hugging Face folders written as a run goes: step-NNNNNN/, and a link `latest` to the newest."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import core
from interop.export import write_hf_folder
from interop.load import is_sn38
from interop.stock import is_stock

_DEFAULT_REP_PENALTY = 1.1  # the recipes'


def plan_step_folders(settings: core.Settings, n_steps: float) -> dict[str, Any]:
    """The keyword arguments that make `core.Run` write step folders, and count them in its check of disk space."""
    if not settings.export_hf:
        return {}
    core.fill_in(settings, keep_last=0 if settings.save_every else 3)  # timed saves would fill the disk
    n_saves = math.ceil(n_steps / settings.save_every) if settings.save_every and n_steps < math.inf else 4
    n_folders = min(n_saves, settings.keep_last + 1) if settings.keep_last else n_saves
    return {"on_save": _write_step_folder, "snapshots": n_folders / 2}  # a bfloat16 folder is half a snapshot


def _write_step_folder(run: core.Run) -> None:
    """Exports the present weights as one bfloat16 file, which is also what an SN38 submission holds."""
    settings, out = run.settings, Path(run.settings.out)
    if core.rank() > 0 or run.tokenizer is None:
        return
    is_asked_for = "export_hf" not in getattr(settings, "left_open", ()) or is_sn38(run.model)
    if run.model.lora_base and not (run.is_over or is_asked_for):  # a merged model would be most of each save's cost
        return
    if not is_stock(run.model):
        core.warn("the model's code is edited, and other runtimes would compute the stock model: no step folder.")
        return
    folder = out / f"step-{run.step:06}"
    generation = _generation_settings(run.model, settings.rep_penalty)
    # In turn with the run's own files: with background saves, while training goes on
    write_later = partial(run.checkpointer.writer.write, run.step, wait=not run.checkpointer.in_background)
    write_hf_folder(run.model, run.tokenizer, folder, generation=generation, run_write=write_later)
    write_later(partial(_make_latest, folder, settings.keep_last))


def _generation_settings(model: core.LanguageModel, rep_penalty: float) -> dict[str, Any]:
    """SN38's are for SN38 alone: vLLM applies this file to every request, and would end each reply at 100 tokens."""
    if is_sn38(model):
        return {"do_sample": False, "repetition_penalty": rep_penalty, "max_new_tokens": 100}
    return {} if rep_penalty == _DEFAULT_REP_PENALTY else {"repetition_penalty": rep_penalty}


def _make_latest(folder: Path, keep_last: int) -> None:
    out = folder.parent
    link = out / "latest.tmp"
    try:
        link.unlink(missing_ok=True)
        link.symlink_to(folder.name, target_is_directory=True)
        link.replace(out / "latest")
    except OSError as error:  # Google Drive and FAT have no links
        core.warn(f"cannot link {out / 'latest'} ({error.strerror}): the newest model is {folder}.")
    if keep_last:
        older = [path for path in sorted(out.glob("step-" + "[0-9]" * 6)) if path <= folder]
        for path in older[:-keep_last]:
            core.discard(path)

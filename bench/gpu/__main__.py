"""Checks and measures stockpot on a GPU, and writes one report. It needs no network and no data.

python -m bench.gpu --stages="correctness|speed"
python -m bench.gpu --quick --device=cpu    # a rehearsal

Each stage ends within 8 minutes, and continues past a failure. The report keeps the stages of earlier calls.
"""

import sys
import time
import traceback
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import core
from bench.gpu import correctness, loss, speed
from bench.gpu.stage import Stage
from runtime.console import first_line
from runtime.devices import device_name, pick_device

stages: list[str] = []  # correctness, speed, large, tuning, decoding, prompts, switches, loss, baseline, precision
out: str = "out/bench-gpu"  # the folder for report.md, each job's log, and the data and models that the jobs share
gsm8k: str = ""  # GSM8K's train.jsonl; by default as many pairs of its lengths are cut from Python sources
quick: bool = False  # tiny models and no compiler: it only shows that every stage works

_STAGES = {
    "correctness": correctness.check,
    "speed": speed.pretraining,
    "large": speed.large_model,
    "tuning": speed.tuning,
    "decoding": speed.decoding,
    "prompts": speed.many_prompts,
    "switches": speed.switches,
    "loss": loss.around_the_rule,
    "baseline": loss.beside_the_baseline,
    "precision": loss.precision,
}


def _versions() -> str:
    installed = {(package.name or "").replace("_", "-"): package.version for package in metadata.distributions()}
    names = ("torch", "transformers", "trl", "liger-kernel")
    return ", ".join(f"{name} {installed[name]}" for name in names if name in installed)


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=("device",))
    chosen, folder = list(filter(None, settings.stages)) or list(_STAGES), Path(settings.out).resolve()
    if unknown := set(chosen) - set(_STAGES):
        raise core.UserError(f"there is no stage {min(unknown)!r}: choose from {' | '.join(_STAGES)}.")
    device = pick_device(settings.device)
    if device.type != "cuda" and not settings.quick:
        raise core.UserError("this needs a CUDA GPU: to rehearse it without one, give --quick.")
    folder /= "quick" if settings.quick else ""
    machine = f"{max(1, torch.cuda.device_count())} x {device_name(device)}; {_versions()}"
    if settings.quick:
        machine = f"A rehearsal on {machine}"
    failures = []
    for name in chosen:
        stage, started = Stage(name, folder, device, settings), time.monotonic()
        try:
            _STAGES[name](stage)
        except Exception as error:
            traceback.print_exc()
            stage.fail("the stage itself", first_line(error))
        stage.close()
        failures += stage.failures
        about = f"{machine}. The stage took {time.monotonic() - started:.0f} s."
        section = "\n\n".join([f"### {name.capitalize()}", about, *stage.paragraphs, *stage.failures]) + "\n\n"
        (folder / f"{name}.md").write_text(section, encoding="utf-8")
        sections = [path.read_text("utf-8") for each in _STAGES if (path := folder / f"{each}.md").exists()]
        (folder / "report.md").write_text("".join(sections), encoding="utf-8")
        print(section, flush=True)
    print(f"The report is {folder / 'report.md'}.", file=sys.stderr)
    if failures:
        raise core.UserError(f"{len(failures)} jobs failed: the report names them, and their logs are beside it.")


if __name__ == "__main__":
    core.run_script(main)

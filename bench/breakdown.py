"""Where the time goes: before the first step, between steps at the default cadence, and inside a step.

python -m bench.breakdown --data=novels/
"""

import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, Literal

import torch

import core
import pretrain
from bench.harness import after_each_step, as_flags, print_row, spread, stopwatch, timed_python, token_files
from runtime.optim import MuonAdamW
from runtime.saving import Checkpointer
from training.scaling import PRESETS

data: str = ""  # text, or a folder from tools.prepare; by default this machine's Python sources
size: Literal["5m", "30m", "100m"] = "5m"  # the shape
steps: core.Count = 250  # of the run that is timed: by default, from one evaluation to the next
rounds: core.Count = 3  # of each start-up timing
quick: bool = False  # a tiny run that only shows that the benchmark works

_LEAVE_AT_FIRST_STEP = (
    "import os, core, pretrain; core.Run.train_step = lambda _: os._exit(0); core.run_script(pretrain.main)"
)
_KINDS = {"attention": "attention", "softmax": "softmax", "mm": "matmuls"}  # by a part of an operator's name


def _start_up(flags: dict[str, Any], rounds: int) -> None:
    commands = {
        "import torch": ["-c", "import os, torch; os._exit(0)"],
        "import torch, and exit": ["-c", "import torch"],
        "--help": ["pretrain.py", "--help"],
        "to the first step": ["-c", _LEAVE_AT_FIRST_STEP, *as_flags(flags)],
    }
    seconds = [[timed_python(*command)[0] for command in commands.values()] for _ in range(rounds)]
    print_row("start-up", "seconds", heading=True)
    for name, own in zip(commands, zip(*seconds, strict=True), strict=True):
        print_row(name, spread(own))


def _between_steps(flags: dict[str, Any]) -> None:
    parts = {
        "forward and backward": stopwatch(core.GradientStep, "forward_backward"),
        "optimizer": stopwatch(MuonAdamW, "step"),
        "evaluating": stopwatch(core.Run, "evaluate"),
        "sampling": stopwatch(core.Run, "show_samples"),
        "saving": stopwatch(Checkpointer, "_save"),
    }
    started = time.perf_counter()
    with redirect_stdout(sys.stderr):
        pretrain.main(**flags)
    total = time.perf_counter() - started
    print_row(f"a run of {flags['max_steps']} steps", "share", heading=True)
    for name, seconds in parts.items():
        print_row(name, f"{sum(seconds) / total:.1%}")
    print_row("the rest: setting up, data, clipping, logging", f"{1 - sum(map(sum, parts.values())) / total:.1%}")


def _inside_a_step(flags: dict[str, Any]) -> None:
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    after_each_step(lambda run: profiler.start() if run.step == 1 else profiler.stop())
    with redirect_stdout(sys.stderr):
        pretrain.main(**flags | {"max_steps": 2, "eval_tokens": 1, "sample_every": 0})
    times = Counter[str]()
    for event in profiler.key_averages():
        kind = next((kind for part, kind in _KINDS.items() if part in event.key), "elementwise, copies and the rest")
        times[kind] += event.self_cpu_time_total
    print_row("one step, Muon included", "share", heading=True)
    for kind, spent in times.most_common():
        print_row(kind, f"{spent / times.total():.0%}")


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=())
    with token_files(settings.data, PRESETS[settings.size].vocab_size) as folder:
        flags = {"data": folder, "size": settings.size, "device": "cpu", "compile": False, "max_steps": settings.steps}
        if settings.quick:
            flags |= {"max_steps": 2, "global_tokens": 512, "eval_tokens": 512}
        with tempfile.TemporaryDirectory() as out:
            _start_up(flags | {"out": Path(out, "started")}, 1 if settings.quick else settings.rounds)
            _between_steps(flags | {"out": Path(out, "timed")})
            _inside_a_step(flags | {"out": Path(out, "profiled")})


if __name__ == "__main__":
    core.run_script(main)

"""Runs contestants in separate processes, interleaved, and reports medians with their range."""

import csv
import math
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from json import dumps, loads
from pathlib import Path
from typing import Any

import torch

import core
import pretrain
from runtime.files import digest
from runtime.resume import Resume
from training.scaling import choose_preset

Figures = dict[str, Any]
Results = dict[str, list[Figures]]
ROOT = Path(__file__).parent.parent
# On a GPU, a rival's transformers would download kernels, and fail with no network. Set it to YES to let it.
os.environ.setdefault("USE_HUB_KERNELS", "NO")


def timed_python(*arguments: str) -> tuple[float, str]:
    """How long a new interpreter takes over these arguments, from its start to its exit, and what it prints."""
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT)
    if done.returncode:
        raise core.UserError(f"python {' '.join(arguments)} failed:\n{done.stderr}")
    return time.perf_counter() - started, done.stdout


def as_flags(values: Mapping[str, object]) -> list[str]:
    return [f"--{name}={'|'.join(value) if isinstance(value, list) else value}" for name, value in values.items()]


def compete(module: str, flags: Mapping[str, object]) -> Figures:
    """What one contestant's process reports, and its `wall_s`."""
    wall_s, printed = timed_python("-m", module, *as_flags(flags))
    return {"wall_s": wall_s} | loads(printed.splitlines()[-1])


def race(module: str, contestants: Mapping[str, Mapping[str, object]], rounds: int) -> Results:
    """Runs `module` with each contestant's flags in turn, so that a noisy minute hits all alike."""
    results: Results = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, flags in contestants.items():
            results[name].append(compete(module, flags))
            print(f"{name}: {results[name][-1]['wall_s']:.0f} s", file=sys.stderr)
    return results


def report(**figures: object) -> None:
    """A contestant's last line, which `compete` reads."""
    print(dumps(figures))


def python_sources(n_bytes: float) -> Iterator[str]:
    """The Python files of the standard library and of the installed packages, in a fixed random order."""
    roots = {sysconfig.get_path(name) for name in ("stdlib", "purelib")}
    paths = {path: path.relative_to(root).as_posix() for root in sorted(roots) for path in Path(root).rglob("*.py")}
    for path in sorted(paths, key=lambda path: digest(paths[path])):
        if 500 < path.stat().st_size < 200_000:  # the largest are tables that a program wrote
            yield (text := path.read_text("utf-8", "replace"))
            if (n_bytes := n_bytes - len(text)) <= 0:
                return


def write_jsonl(path: Path, rows: Iterable[Mapping[str, Any]]) -> Path:
    with path.open("w") as file:
        file.writelines(dumps(row) + "\n" for row in rows)
    return path


@contextmanager
def token_files(data: str, vocab_size: int, n_bytes: float = 3e7) -> Iterator[Path]:
    """`data` itself if tools.prepare made it, else a temporary folder made from its text or from Python sources."""
    if data and Path(data, "val.bin").is_file():
        yield Path(data).resolve()
        return
    from tools import prepare

    with tempfile.TemporaryDirectory() as folder:
        text = data or write_jsonl(Path(folder, "text.jsonl"), ({"text": text} for text in python_sources(n_bytes)))
        with redirect_stdout(sys.stderr):
            prepare.main(data=text, out=Path(folder, "tokens"), vocab_size=vocab_size)
        yield Path(folder, "tokens")


def vocab_size_of(folder: Path) -> int:
    """For a model of the tokens in a folder from tools.prepare, padded as pretrain.py pads it."""
    return 64 * math.ceil(core.Tokenizer.from_file(folder / "tokenizer.json").size / 64)


def read_log(out: str | Path) -> list[dict[str, str]]:
    return list(csv.DictReader(Path(out, "log.csv").read_text().splitlines()))


def preset_shape(size: str, **changes: int | None) -> dict[str, Any]:
    """The shape settings of pretrain.py for a size, with any of them changed."""
    settings = core.read_settings(pretrain.__name__, {"size": size} | changes)
    preset = choose_preset(settings, math.inf, Resume())
    names = ("n_layer", "n_embd", "n_head", "n_kv_head", "d_ff", "seq_len")
    return {name: getattr(settings, name) for name in names} | {"vocab_size": settings.vocab_size or preset.vocab_size}


def now() -> float:
    """The time, once the GPU has caught up."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def stopwatch(owner: Any, method: str) -> list[float]:
    """A list that gets the seconds of each later call of a method."""
    original, seconds = getattr(owner, method), []

    def timed(*arguments: Any, **options: Any) -> Any:
        started, result = time.perf_counter(), original(*arguments, **options)
        seconds.append(time.perf_counter() - started)
        return result

    setattr(owner, method, timed)
    return seconds


def after_each_step(call: Callable[[core.Run], object]) -> None:
    """Lets a benchmark time a recipe itself, as a user runs it."""
    train_step = core.Run.train_step

    def observed(self: core.Run, batches: Sequence[core.Batch] | None = None) -> None:
        train_step(self, batches)
        call(self)

    core.Run.train_step = observed  # type: ignore[method-assign]


def peak_mib() -> float:
    """The peak memory of the GPU if it was used, else of this process. (getrusage would count its parent's too.)"""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**20
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def fastest(results: Results, prefix: str) -> str:
    names = [name for name in results if name.startswith(prefix)]
    return max(names, key=lambda name: statistics.median(run["tok_per_s"] for run in results[name]))


def spread(values: Sequence[float], style: str = ".2f") -> str:
    extremes = f" ({min(values):{style}} to {max(values):{style}})" if len(values) > 1 else ""
    return f"{statistics.median(values):{style}}{extremes}"


def ratios(results: Results, name: str, baseline: str, figure: str) -> list[float]:
    return [ours[figure] / theirs[figure] for ours, theirs in zip(results[name], results[baseline], strict=True)]


def print_row(*cells: object, heading: bool = False) -> None:
    """A row of a Markdown table."""
    row = "| " + " | ".join(map(str, cells)) + " |"
    if heading:
        row = f"\n{row}\n|" + "---|" * len(cells)
    print(row, flush=True)


def print_table(results: Results, figures: Sequence[str], baseline: str) -> None:
    print_row("", *(title for figure in figures for title in (figure, "ratio")), heading=True)
    for name, rounds in results.items():
        medians = (f"{statistics.median(run[figure] for run in rounds):,.1f}" for figure in figures)
        shares = (spread(ratios(results, name, baseline, figure)) for figure in figures)
        print_row(name, *(cell for pair in zip(medians, shares, strict=True) for cell in pair))
    print(f"\nRatios are to '{baseline}', within each round: the median, and the range.")

"""Runs contestants in separate processes, interleaved, and reports medians with their range."""

import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from json import dumps, loads
from pathlib import Path

import core

Results = dict[str, list[dict[str, float]]]


def race(module: str, contestants: Mapping[str, Sequence[str]], rounds: int) -> Results:
    """Runs `module` with each contestant's flags in turn, so that a noisy minute hits all alike."""
    results: Results = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, flags in contestants.items():
            done = subprocess.run([sys.executable, "-m", module, *flags], capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{name} failed:\n{done.stderr}")
            results[name].append(loads(done.stdout.splitlines()[-1]))
    return results


def fastest(results: Results, prefix: str) -> str:
    names = [name for name in results if name.startswith(prefix)]
    return max(names, key=lambda name: statistics.median(run["tok_per_s"] for run in results[name]))


def after_each_step(call: Callable[[core.Run], object]) -> None:
    """Lets a benchmark time a recipe itself, as a user runs it."""
    train_step = core.Run.train_step

    def observed(self: core.Run) -> None:
        train_step(self)
        call(self)

    core.Run.train_step = observed  # type: ignore[method-assign]


def report(**figures: float) -> None:
    """A contestant's last line, which `race` reads."""
    print(dumps(figures))


def peak_mib() -> float:
    """This process's peak resident memory. (getrusage would count its parent's too.)"""
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def spread(values: Sequence[float], style: str = ".2f") -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def ratios(results: Results, name: str, baseline: str, figure: str) -> list[float]:
    return [ours[figure] / theirs[figure] for ours, theirs in zip(results[name], results[baseline], strict=True)]


def print_table(results: Results, figures: Sequence[str], baseline: str) -> None:
    print("| | " + " | ".join(f"{figure} | ratio" for figure in figures) + " |\n|" + "---|" * (1 + 2 * len(figures)))
    for name, rounds in results.items():
        cells = (
            f"{statistics.median(r[figure] for r in rounds):,.0f} | {spread(ratios(results, name, baseline, figure))}"
            for figure in figures
        )
        print(f"| {name} | " + " | ".join(cells) + " |")
    print(f"\nRatios are to '{baseline}', within each round: the median, and the range.\n")

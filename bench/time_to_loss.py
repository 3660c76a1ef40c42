"""Wall time to the validation loss that the tuned baseline reaches on a budget of tokens.

python -m bench.time_to_loss --data=novels/ --sweep --plot=curves.png

Each round has a seed of its own. The baseline sets the round's target. Then pretrain.py, given the shape and a budget,
runs on ever larger budgets until one reaches it. Both complete their schedules, and each is timed as a whole process.
"""

import math
import tempfile
from pathlib import Path
from typing import Any, Literal

import numpy as np

import core
from bench.harness import (
    Figures,
    as_flags,
    compete,
    preset_shape,
    print_row,
    read_log,
    report,
    spread,
    timed_python,
    token_files,
    vocab_size_of,
)
from core import Count, Positive, Settings
from loaders.token_files import open_tokens
from loaders.windows import Windows
from runtime.console import needs

data: str = ""  # text, or a folder from tools.prepare; by default this machine's Python sources
size: Literal["1m", "5m", "30m", "100m"] = "5m"  # the shape
n_embd: Count | None = None  # another width than the size's
vocab_size: Count | None = None  # of the tokenizer to train on text; by default the size's
tokens: Count = 1_200_000  # the baseline's budget
first_try: Positive = 0.2  # our first budget, as a share of the baseline's; each later try gets 7% more
rounds: Count = 3  # each with its own seed
lr: Positive = 1e-3  # the baseline's peak learning rate
rows: Count = 4  # the baseline's rows in a step
warm_up: float = 0.2  # the baseline's warm-up, as a share of its steps
floor: float = 0.4  # the baseline's final learning rate, as a fraction of its peak
weight_decay: Positive = 0.1  # the baseline's
sweep: bool = False  # first halve and double each of those five, for as long as that helps
plot: str = ""  # draw the first round's losses against time into this file
quick: bool = False  # a tiny run that only shows that the benchmark works
baseline_only: bool = False  # be the baseline's process

_TUNED = ("lr", "rows", "warm_up", "floor", "weight_decay")


def _eval_tokens(settings: Settings) -> int:
    return 2**11 if settings.quick else 2**17


def _shape(settings: Settings) -> dict[str, Any]:
    return preset_shape(settings.size, n_embd=settings.n_embd, vocab_size=settings.vocab_size)


def _train_baseline(settings: Settings) -> None:
    from bench.baseline import Baseline, Tuning

    folder, shape = Path(settings.data), core.ModelConfig.of(_shape(settings))
    train, val = (
        Windows([open_tokens(folder / name, "auto")], shape.seq_len, shape.vocab_size, seed=seed)
        for name, seed in (("train.bin", settings.seed), ("val.bin", 0))
    )
    baseline, tuning = Baseline(shape, settings, tricks=True), Tuning(*(getattr(settings, name) for name in _TUNED))
    losses = list(baseline.train(train, math.ceil(settings.tokens / shape.seq_len / tuning.rows), tuning, tuning.rows))
    val_loss = baseline.evaluate(val, _eval_tokens(settings) // shape.seq_len)
    report(tokens=settings.tokens, val_loss=val_loss, curve=[loss.item() for loss in losses])


def _baseline(settings: Settings, **changes: object) -> Figures:
    return compete("bench.time_to_loss", vars(settings) | {"baseline_only": True} | changes)


def _sweep(settings: Settings) -> None:
    """Moves one setting at a time downhill, and leaves the best in `settings`."""
    print_row(*_TUNED, "val_loss", heading=True)

    def loss_with(**change: float) -> float:
        loss = _baseline(settings, **change)["val_loss"]
        print_row(*((vars(settings) | change)[name] for name in _TUNED), f"{loss:.4f}")
        return loss

    best = loss_with()
    for name in _TUNED:
        start = getattr(settings, name)
        for factor in (2, 0.5):
            while (value := type(start)(getattr(settings, name) * factor)) and (name == "rows" or value <= 1):
                if not (loss := loss_with(**{name: value})) < best:
                    break
                best, vars(settings)[name] = loss, value
            if getattr(settings, name) != start:
                break


def _stockpot(settings: Settings, seed: int, budget: int) -> Figures:
    flags = {name: getattr(settings, name) for name in ("data", "size", "device", "dtype")} | _shape(settings)
    with tempfile.TemporaryDirectory() as out:
        flags |= {"out": out, "seed": seed, "tokens": budget, "eval_tokens": _eval_tokens(settings), "log_every": 1}
        flags |= {"eval_every": 0, "sample_every": 0}  # the baseline too evaluates once, and does not sample
        wall_s, _ = timed_python("pretrain.py", *as_flags(flags))
        log = read_log(out)
    curve = [float(row["train_loss"]) for row in log if row["train_loss"]]
    return {"wall_s": wall_s, "tokens": int(log[-1]["tokens"]), "val_loss": float(log[-1]["val_loss"]), "curve": curve}


def _draw(path: str, runs: dict[str, Figures]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 3.6), dpi=110, layout="constrained")
    axes = figure.subplots()
    for name, run in runs.items():
        means = [part.mean() for part in np.array_split(np.array(run["curve"]), min(25, len(run["curve"])))]
        (line,) = axes.plot((np.arange(len(means)) + 0.5) * run["wall_s"] / len(means), means, label=name)
        axes.plot(run["wall_s"], run["val_loss"], "o", color=line.get_color())
    axes.axhline(runs["transformers"]["val_loss"], color="grey", linestyle=":")
    axes.set(xlabel="seconds", ylabel="loss", title="Training loss (lines) and final validation loss (dots)", xlim=0)
    axes.legend()
    figure.savefig(path)


def _race(settings: Settings) -> None:
    print_row("seed", "contestant", "tokens", "val_loss", "seconds", heading=True)

    def shown(seed: int, name: str, run: Figures) -> Figures:
        print_row(seed, name, f"{run['tokens']:,}", f"{run['val_loss']:.4f}", f"{run['wall_s']:.1f}")
        return run

    sooner = []
    for seed in range(settings.seed, settings.seed + settings.rounds):
        theirs = shown(seed, "transformers", _baseline(settings, seed=seed))
        target, budget = theirs["val_loss"], settings.first_try * settings.tokens
        while (ours := shown(seed, "stockpot", _stockpot(settings, seed, int(budget))))["val_loss"] > target:
            budget *= 1.07
            if budget > 2 * settings.tokens:
                raise core.UserError("stockpot did not reach the baseline's loss, even on twice its tokens.")
        sooner.append(theirs["wall_s"] / ours["wall_s"])
        if settings.plot and seed == settings.seed:
            _draw(settings.plot, {"stockpot": ours, "transformers": theirs})
    print(f"\nstockpot reaches the baseline's loss {spread(sooner)} times sooner.")


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=("device", "dtype", "compile", "seed"))
    if settings.baseline_only:
        _train_baseline(settings)
        return
    if settings.quick:
        settings.tokens, settings.rounds = 2**13, 1
    if settings.plot:
        with needs("--plot", "pip install matplotlib"):
            import matplotlib  # noqa: F401
    with token_files(settings.data, _shape(settings)["vocab_size"]) as settings.data:
        settings.vocab_size = vocab_size_of(settings.data)
        if settings.sweep:
            _sweep(settings)
        _race(settings)


if __name__ == "__main__":
    core.run_script(main)

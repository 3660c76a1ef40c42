"""Training speed, share of the machine's matmul peak, and peak memory, beside the baseline. Needs no data.

python -m bench.throughput --size=100m

On a CPU the larger sizes take an hour a step, so a step of two micro-batches is timed, and the speed is that of a whole
step: their time scaled up, and one update. For a GPU there is bench.gpu.
"""

import statistics
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

import core
import pretrain
from bench.harness import after_each_step, fastest, now, peak_mib, print_table, race, report, stopwatch
from core import Count, Settings
from loaders.token_files import open_tokens
from loaders.windows import Windows
from runtime.devices import device_name, peak_flops, pick_device, pick_dtype
from runtime.optim import MuonAdamW
from runtime.plan import power_of_two_below
from runtime.saving import Checkpointer
from runtime.trainable import Workload, count_parameters
from training.planning import planned_estimate
from training.scaling import PRESETS

size: Literal["5m", "30m", "100m", "200m", "1b"] = "5m"  # the shape, and the tokens in a step
rounds: Count = 3  # runs of each contestant
steps: Count = 10  # timed steps in each run, after one to warm up
batch_size: Count | None = None  # rows in a micro-batch; by default what fits, or half for a GPU's baseline
only: list[str] = []  # the contestants to run, by their names in the table, separated by |
quick: bool = False  # a tiny run that only shows that the benchmark works
contestant: Literal["all", "stockpot", "transformers"] = "all"  # the rest are for one contestant's process
tricks: bool = False  # give the baseline our CPU tricks

_CONTESTANTS: dict[str, dict[str, object]] = {
    "stockpot": {"contestant": "stockpot", "compile": False},
    "stockpot, compiled": {"contestant": "stockpot", "compile": True},
    "transformers": {"contestant": "transformers"},
    "transformers, our tricks": {"contestant": "transformers", "tricks": True},
    "transformers, our tricks, compiled": {"contestant": "transformers", "tricks": True, "compile": True},
}


def _stockpot(settings: Settings, shape: dict[str, Any], data: Path, step_rows: int) -> tuple[list[float], list[float]]:
    ends, updates = list[float](), stopwatch(MuonAdamW, "step")
    after_each_step(lambda _: ends.append(now()))
    Checkpointer._save = lambda *_, **__: None  # type: ignore[method-assign]  # the baseline saves nothing either
    flags = {name: getattr(settings, name) for name in ("device", "dtype", "compile", "batch_size")}
    flags |= {"global_tokens": step_rows * shape["seq_len"], "max_steps": 1 + settings.steps, "eval_tokens": 1}
    pretrain.main(data=data, out=data.with_name("out"), **shape | flags)
    return ends, updates


def _baseline(settings: Settings, shape: dict[str, Any], data: Path, step_rows: int) -> tuple[list[float], list[float]]:
    from bench.baseline import Baseline, Tuning

    config, updates = core.ModelConfig.of(shape), stopwatch(torch.optim.AdamW, "step")
    baseline = Baseline(config, settings, tricks=settings.tricks)
    if not settings.batch_size:
        with torch.device("meta"):
            ours = core.Transformer(config)
        flags = {"seq_len": config.seq_len, "dtype": settings.dtype, "global_tokens": 1, "lr": 1}
        plain = core.read_settings("pretrain", flags | {"device": settings.device})
        fitting = planned_estimate(ours, plain, Workload()).rows_that_fit()
        settings.batch_size = power_of_two_below(fitting // 4 if baseline.device.type != "cpu" else fitting)
    rows = Windows([open_tokens(data, "uint16")], config.seq_len, config.vocab_size)
    steps = baseline.train(rows, 1 + settings.steps, Tuning(rows=step_rows), settings.batch_size)
    return [now() for _ in steps], updates


def _shape(size: str) -> dict[str, Any]:
    return {name: value for name, value in PRESETS[size]._asdict().items() if name != "tokens"}


def _compete(settings: Settings) -> None:
    shape = _shape(settings.size)
    whole_rows = step_rows = shape["global_tokens"] // shape["seq_len"]
    if pick_device(settings.device).type == "cpu":
        step_rows = min(whole_rows, 2 * (settings.batch_size or 2048 // shape["seq_len"]))
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "train.bin")
        n_tokens = 2 * (1 + settings.steps) * step_rows * shape["seq_len"]
        np.random.default_rng(0).integers(shape["vocab_size"], size=n_tokens, dtype="<u2").tofile(data)
        train = _stockpot if settings.contestant == "stockpot" else _baseline
        ends, updates = train(settings, shape, data, step_rows)
    step_s, update_s = statistics.median(b - a for a, b in pairwise(ends)), statistics.median(updates[1:])
    whole_s = (step_s - update_s) * whole_rows / step_rows + update_s
    report(tok_per_s=shape["global_tokens"] / whole_s, peak_mib=peak_mib())


def _matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s: the maker's figure for a known GPU, else the best that large square matrices reach."""

    def speed(width: int) -> float:
        matrix = torch.randn(width, width, device=device, dtype=dtype)
        started = now()
        (matrix @ matrix)[0, 0].item()
        return 2 * width**3 / (now() - started)

    return peak_flops(device) or max(speed(width) for width in [1024, 2048] * 10)


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=("device", "dtype", "compile", "seed"))
    if settings.contestant != "all":
        _compete(settings)
        return
    if settings.quick:
        vars(settings).update(rounds=1, steps=1, batch_size=1, only=["stockpot", "transformers"])
    chosen = {name: own for name, own in _CONTESTANTS.items() if name in settings.only or not any(settings.only)}
    if not chosen:
        raise core.UserError(f"--only names no contestant: choose from {' | '.join(_CONTESTANTS)}.")
    results = race("bench.throughput", {name: vars(settings) | own for name, own in chosen.items()}, settings.rounds)
    rivals = [name for name in results if name.startswith("transformers")]
    for baseline in dict.fromkeys([rivals[0], fastest(results, "transformers")] if rivals else [*results][:1]):
        print_table(results, ["tok_per_s", "peak_mib"], baseline)

    device, best = pick_device(settings.device), results[fastest(results, "")]
    with torch.device("meta"):
        model = core.get_model(_shape(settings.size))
    flops = statistics.median(run["tok_per_s"] for run in best) * model.flops_per_token(model.context)
    peak = _matmul_peak(device, pick_dtype(settings.dtype, device))
    print(
        f"'{fastest(results, '')}' runs at {flops / peak:.0%} of the matmul peak of {peak / 1e9:,.0f} GFLOP/s "
        f"({device_name(device)}; {count_parameters(model):,} parameters)."
    )


if __name__ == "__main__":
    core.run_script(main)

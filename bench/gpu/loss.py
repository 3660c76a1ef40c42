"""The stages that measure loss: `30m` on 60M tokens. Runs share the GPU, so they are not timed."""

from typing import Any

from bench import scaling
from bench.gpu import contestants, materials
from bench.gpu.stage import Job, Stage
from bench.harness import Figures


def _flags(stage: Stage) -> dict[str, Any]:
    budget = {"tokens": 2**12, "eval_tokens": 2**9} if stage.quick else {"tokens": 60_000_000, "eval_tokens": 2**21}
    data = materials.tokens(stage)
    n_tokens = (data / "train.bin").stat().st_size // 2
    stage.paragraphs.append(f"{budget['tokens']:,} tokens, from a corpus of {n_tokens:,}.")
    return materials.shape(stage, "30m") | budget | {"data": data, "device": stage.device, "compile": True}


def _ours(flags: dict[str, Any], factors: dict[str, float], without: str = "") -> Figures:
    contestants.SWITCH_OFF[without]()
    return scaling.train(flags | {"out": "out"}, **factors)


def _together(stage: Stage, jobs: dict[str, Job]) -> dict[str, Figures]:
    sharing = {name: job._replace(shares_cache=True) for name, job in jobs.items()}
    return stage.run(sharing, at_once=max(1, int(stage.gib / 19)))


def _report(stage: Stage, results: dict[str, Figures]) -> None:
    stage.table(["", "Loss"], ([name, f"{figures['val_loss']:.4f}"] for name, figures in results.items()))


def around_the_rule(stage: Stage) -> None:
    flags = _flags(stage)
    jobs = {name: Job(_ours, {"flags": flags, "factors": factors}) for name, factors in scaling.CHANGES.items()}
    results = _together(stage, jobs)
    stage.table(scaling.HEADING, (scaling.cells(name, figures) for name, figures in results.items()))


def beside_the_baseline(stage: Stage) -> None:
    flags, jobs, rows = _flags(stage), {}, 8 if stage.quick else 64
    for share in (2, 3):  # the stage `loss` has the whole budget
        budget = {"tokens": flags["tokens"] // share}
        jobs[f"stockpot, {budget['tokens']:,} tokens"] = Job(_ours, {"flags": flags | budget, "factors": {}})
    sweep = [(2e-3, rows), (1e-3, rows), (4e-3, rows), (2e-3, rows // 2), (2e-3, rows * 2)]
    for lr, own_rows in sweep if stage.is_installed("transformers") else ():
        arguments = {"flags": flags | {"batch_size": min(own_rows, rows)}, "lr": lr, "rows": own_rows}
        jobs[f"transformers, AdamW at {lr:g}, {own_rows} rows a step"] = Job(contestants.transformers_loss, arguments)
    _report(stage, _together(stage, jobs))


def precision(stage: Stage) -> None:
    flags, jobs = _flags(stage), {}
    for seed in (1, 2, 3):
        for bits, without in ((16, ""), (32, "16 bits throughout")):
            arguments = {"flags": flags | {"seed": seed}, "factors": {}, "without": without}
            jobs[f"seed {seed}, a residual stream of {bits} bits"] = Job(_ours, arguments)
    _report(stage, _together(stage, jobs))

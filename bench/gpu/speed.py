"""The stages that measure speed."""

from collections.abc import Mapping
from typing import Any

from bench.gpu import contestants, materials
from bench.gpu.stage import Job, Stage
from bench.harness import Figures
from runtime.plan import power_of_two_below

_STYLES = {
    "step_tokens": ("Tokens a step", ",d"), "tok_per_s": ("tok/s", ",.0f"), "mfu": ("MFU", ".1%"),
    "peak_gib": ("Peak GiB", ".1f"), "idle": ("GPU idle", ".1%"), "first_step_s": ("Seconds to step 1", ".1f"),
    "cold_first_step_s": ("The same, compiling", ".0f"),
}  # fmt: skip


def _flags(stage: Stage, size: str, **changes: Any) -> dict[str, Any]:
    """`5m` and `30m` take the step of their default budget. The others take the usual 524,288 tokens."""
    flags = materials.shape(stage, size) | {"data": materials.tokens(stage, size), "device": stage.device}
    if size in ("5m", "30m") and not stage.quick:
        flags |= {"size": size, "tokens": {"5m": 2e7, "30m": 6e8}[size]}
    else:
        flags |= {"global_tokens": 64 if stage.quick else 2**19, "max_steps": 10**4}
    if size == "gpt2":  # four such must fit side by side
        flags["batch_size"] = 2 if stage.quick else power_of_two_below(stage.gib / 2)
    return flags | {"compile": True, "eval_every": 0, "save_every": 0, "sample_every": 0} | changes


def _ours(stage: Stage, size: str, without: str = "", ranks: int = 0, **changes: Any) -> Job:
    steps = 2 if stage.quick else {"5m": 200, "30m": 50, "gpt2": 6, "1b": 3}[size]
    arguments = {"name": "pretrain", "flags": _flags(stage, size, **changes), "steps": steps, "without": without}
    return Job(contestants.recipe, arguments, ranks)


def _theirs(stage: Stage, *, compile: bool = False, liger: bool = False) -> Job:
    flags = _flags(stage, "gpt2", compile=compile)
    flags["batch_size"] //= 1 if liger else 2  # it holds all its logits
    return Job(contestants.transformers, {"flags": flags, "steps": 2 if stage.quick else 4, "liger": liger})


def _report(stage: Stage, results: Mapping[str, Figures], *, kernels: bool = False) -> None:
    def cells(figures: Figures) -> list[str]:
        return [f"{figures[key]:{style}}" if key in figures else "" for key, (_, style) in _STYLES.items()]

    stage.table(["", *(title for title, _ in _STYLES.values())], ([name, *cells(own)] for name, own in results.items()))
    if kernels:
        tops = {name: (f"`{k[:50]}` {share:.0%}" for k, share in own["kernels"]) for name, own in results.items()}
        stage.table(["", "Top kernels"], ([name, ", ".join(top)] for name, top in tops.items()))


def pretraining(stage: Stage) -> None:
    jobs = {size: _ours(stage, size) for size in ("gpt2", "30m", "5m")}
    jobs["gpt2, eager"] = _ours(stage, "gpt2", compile=False)
    if stage.is_installed("transformers"):
        jobs |= {"transformers, gpt2": _theirs(stage), "transformers, gpt2, compiled": _theirs(stage, compile=True)}
        if stage.device == "cuda" and stage.is_installed("liger_kernel"):
            jobs["transformers, gpt2, Liger"] = _theirs(stage, liger=True)
    _report(stage, results := stage.time(jobs), kernels=True)
    speed = results.get("gpt2", {}).get("tok_per_s")
    stage.target("520,000 tok/s at GPT-2 small's size", speed, ",.0f", lambda speed: speed >= 520_000)
    for size in ("30m", "5m"):
        stage.target(f"`{size}` idle under 10%", results.get(size, {}).get("idle"), ".1%", lambda idle: idle < 0.1)


def large_model(stage: Stage) -> None:
    jobs = {"1b": _ours(stage, "1b")}
    sharded = f"gpt2, sharded over {stage.n_devices}"
    for name, without in ((sharded, ""), (f"{sharded}, without 16 bits throughout", "16 bits throughout")):
        jobs[name] = _ours(stage, "gpt2", without, stage.n_devices, shard=True, compile=False)
    results = stage.time({"1b": jobs.pop("1b")}) | stage.run(jobs)
    _report(stage, results, kernels=True)
    stage.target("55% MFU for `1b`", results.get("1b", {}).get("mfu"), ".1%", lambda mfu: mfu >= 0.55)


def switches(stage: Stage) -> None:
    jobs = {}

    def compare(label: str, size: str, *switched: str, **changes: Any) -> None:
        jobs[label] = _ours(stage, size, **changes)
        for name in switched:
            jobs[f"{label}, without {name}"] = _ours(stage, size, name, **changes)

    compare("5m", "5m", "rows read together", "Muon in stacks")
    compare("gpt2", "gpt2", "cuDNN attention", "16 bits throughout")
    compare("gpt2, eager, saving every 3 steps", "gpt2", "background saves", save_every=3, compile=False)
    _report(stage, stage.time(jobs))


def tuning(stage: Stage) -> None:
    flags = {"base": materials.qwen(stage), "data": materials.pairs(stage), "device": stage.device}
    whole = {"sft.py": Job(contestants.whole_sft, {"flags": flags})}
    if stage.is_installed("trl"):
        for name, packing in (("TRL, padded", False), ("TRL, packing", True)):
            whole[name] = Job(contestants.whole_trl, {"flags": flags, "packing": packing})
    seconds = {name: figures["wall_s"] for name, figures in stage.run(whole).items()}
    data = "GSM8K" if stage.gsm8k else "pairs of GSM8K's number and lengths"
    stage.table([f"Qwen3-0.6B's shape, an epoch of {data}", "Seconds"], ([n, f"{s:.1f}"] for n, s in seconds.items()))
    ours = seconds.pop("sft.py", None)
    ratio = min(seconds.values()) / ours if ours and seconds else None
    stage.target("2× TRL over the whole process", ratio, ".2f", lambda ratio: ratio >= 2)

    def steps(without: str = "", compile: bool = False) -> Job:
        own = flags | {"compile": compile, "eval_every": 0, "save_every": 0, "eval_tokens": 1, "max_steps": 100}
        return Job(
            contestants.recipe, {"name": "sft", "flags": own, "steps": 2 if stage.quick else 20, "without": without}
        )

    kernel = "the variable-length kernel"
    jobs = {"sft.py": steps(), f"sft.py, without {kernel}": steps(kernel), "sft.py, compiled": steps(compile=True)}
    _report(stage, stage.run(jobs), kernels=True)


def decoding(stage: Stage) -> None:
    flags = {"ckpt": materials.qwen(stage), "device": stage.device, "new_tokens": 8 if stage.quick else 200}

    def job(contestant: str = "stockpot", without: str = "", **changes: Any) -> Job:
        return Job(contestants.decode, {"contestant": contestant, "flags": flags | changes, "without": without})

    jobs = {"stockpot": job()}
    jobs |= {f"stockpot, without {name}": job(without=name) for name in ("the CUDA graph", "the ban on cuDNN")}
    jobs["stockpot, compiled"] = job(compile=True)
    if stage.is_installed("transformers"):
        jobs["transformers"] = job("transformers")
    results = stage.run(jobs)
    rows = ([name, f"{own['tok_per_s']:,.0f}", f"{own['first_s']:.1f}"] for name, own in results.items())
    stage.table(["Qwen3-0.6B's shape, one prompt, greedy", "tok/s", "Seconds for the first answer"], rows)
    stage.target("400 tok/s", results.get("stockpot", {}).get("tok_per_s"), ",.0f", lambda speed: speed >= 400)


def many_prompts(stage: Stage) -> None:
    flags = {"ckpt": materials.qwen(stage), "data": materials.pairs(stage), "device": stage.device}
    flags |= {"n_prompts": 4, "new_tokens": 4} if stage.quick else {"n_prompts": 1024, "new_tokens": 128}

    def job(contestant: str = "stockpot", without: str = "", **changes: Any) -> Job:
        return Job(contestants.answer_many, {"flags": flags | changes | {"contestant": contestant}, "without": without})

    jobs = {"the engine": job(), "the engine, without the CUDA graph": job(without="the CUDA graph")}
    if not stage.quick:
        jobs["the engine, compiled"] = job(compile=True)
    if stage.is_installed("transformers"):
        for size in [2] if stage.quick else [128, 512]:
            jobs[f"transformers, batches of {size}"] = job("transformers", batch_size=size)
    rows = ([name, f"{own['tok_per_s']:,.0f}"] for name, own in stage.run(jobs).items())
    stage.table(
        [f"Qwen3-0.6B's shape, {flags['n_prompts']} prompts, greedy; random weights seldom stop", "tok/s"], rows
    )

"""What a job's process runs: one of our recipes as a user would, perhaps with one thing switched off, or a rival."""

import importlib
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from json import loads
from pathlib import Path
from typing import Any

import torch

import core
import pretrain
from bench import decoding, generation
from bench.gpu.meter import Meter
from bench.harness import Figures, after_each_step, now
from bench.patching import patch_everywhere
from loaders.token_files import open_tokens
from loaders.windows import Windows
from runtime.devices import peak_flops, pick_device, pick_dtype
from runtime.optim import MuonAdamW
from runtime.saving import _Writer

Flags = Mapping[str, Any]


def _unstack_muon() -> None:
    stacked = MuonAdamW._muon

    def one_at_a_time(optimizer: MuonAdamW, weights: Flags, *rest: Any) -> None:
        for name, weight in weights.items():
            stacked(optimizer, {name: weight}, *rest)

    MuonAdamW._muon = one_at_a_time  # type: ignore[method-assign,assignment]


def _wait_for_writes() -> None:
    write = _Writer.write
    _Writer.write = lambda *arguments, wait: write(*arguments, wait=True)  # type: ignore[method-assign]


def _replace(name: str, stand_in: object) -> Callable[[], None]:
    return partial(patch_everywhere, name, stand_in)


SWITCH_OFF: dict[str, Callable[[], object]] = {
    "": lambda: None,
    "rows read together": _replace("read_rows", lambda rows, numbers: [rows[number] for number in numbers]),
    "Muon in stacks": _unstack_muon,
    "cuDNN attention": lambda: torch.backends.cuda.enable_cudnn_sdp(False),
    "16 bits throughout": _replace("is_all_16_bit", lambda *_: False),
    "background saves": _wait_for_writes,
    "the variable-length kernel": _replace("_has_varlen_kernel", lambda *_: False),
    "the CUDA graph": _replace("as_cuda_graph", lambda step, *_: step),
    "the ban on cuDNN": _replace("without_cudnn", nullcontext),
}


def _with_speed(figures: Figures, step_tokens: int, flops_per_token: int, device: torch.device) -> Figures:
    if "step_s" not in figures:
        return figures
    speed, peak = step_tokens / figures["step_s"], core.world_size() * peak_flops(device)
    mfu = {"mfu": speed * flops_per_token / peak} if peak else {}
    return figures | {"step_tokens": step_tokens, "tok_per_s": speed} | mfu


def recipe(name: str, flags: Flags, steps: int, without: str = "") -> Figures:
    SWITCH_OFF[without]()
    meter, runs = Meter(flags["device"], steps), list[core.Run]()

    def step_ended(run: core.Run) -> None:
        runs[:] = [run]
        meter.step_ended()

    after_each_step(step_ended)
    with meter:
        importlib.import_module(name).main(out="out", **flags)
        raise core.UserError("the run ended before it was measured.")
    (run,) = runs
    if flags.get("compile") and not run.estimate.config.compile:
        raise core.UserError("torch.compile failed.")
    flops = run.model.flops_per_token(run.settings.seq_len)
    return _with_speed(meter.figures, run.settings.global_tokens, flops, run.device)


def _baseline(flags: Flags) -> tuple[Any, core.ModelConfig, list[Windows]]:
    from bench.baseline import Baseline

    shape, machine = core.ModelConfig.of(flags), {name: flags[name] for name in ("device", "compile")}
    spans = [open_tokens(Path(flags["data"], name), "auto") for name in ("train.bin", "val.bin")]
    baseline = Baseline(shape, core.read_settings(pretrain.__name__, machine), tricks=False)
    return baseline, shape, [Windows([span], shape.seq_len, shape.vocab_size) for span in spans]


def transformers(flags: Flags, steps: int, liger: bool = False) -> Figures:
    from bench.baseline import Tuning

    meter = Meter(flags["device"], steps)
    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    baseline, shape, (rows, _) = _baseline(flags)
    baseline.has_fused_loss = liger
    with meter:
        tuning = Tuning(rows=flags["global_tokens"] // shape.seq_len)
        for _ in baseline.train(rows, 10**4, tuning, flags["batch_size"]):
            meter.step_ended()
    with torch.device("meta"):
        flops = core.Transformer(shape).flops_per_token(shape.seq_len)
    return _with_speed(meter.figures, flags["global_tokens"], flops, baseline.device)


def transformers_loss(flags: Flags, lr: float, rows: int) -> Figures:
    from bench.baseline import Tuning

    baseline, shape, (train, val) = _baseline(flags)
    for _ in baseline.train(train, flags["tokens"] // (rows * shape.seq_len), Tuning(lr, rows), flags["batch_size"]):
        pass
    return {"val_loss": baseline.evaluate(val, flags["eval_tokens"] // shape.seq_len)}


def whole_sft(flags: Flags) -> Figures:
    import sft

    sft.main(out="out", epochs=1, patience=0, **flags)
    return {}


def whole_trl(flags: Flags, packing: bool) -> Figures:
    """One epoch in steps of about 8,192 tokens, as ours are, and a save. It evaluates nothing."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    rows = map(loads, Path(flags["data"]).read_text(encoding="utf-8").splitlines())
    examples = Dataset.from_list([{"prompt": row["question"], "completion": " " + row["answer"]} for row in rows])
    on_gpu = flags["device"] == "cuda"
    config = SFTConfig(
        "out", num_train_epochs=1, max_length=512, packing=packing, per_device_train_batch_size=16 if packing else 48,
        use_cpu=not on_gpu, bf16=on_gpu, gradient_checkpointing=False, optim="adamw_torch_fused", save_strategy="no",
        report_to=[],
    )  # fmt: skip
    trainer = SFTTrainer(str(flags["base"]), config, train_dataset=examples)
    trainer.train()
    trainer.save_model()
    return {}


def decode(contestant: str, flags: Flags, without: str = "") -> Figures:
    SWITCH_OFF[without]()
    patch_everywhere("warn", _refuse)  # a graph or a compilation that failed must not be timed in its name
    settings = core.read_settings(decoding.__name__, flags)
    device = pick_device(settings.device)
    generate = decoding.CONTESTANTS[contestant](settings, device, pick_dtype("auto", device))
    started, _, warmed, ids = now(), generate(), now(), generate()
    return {"tok_per_s": len(ids) / (now() - warmed), "first_s": warmed - started}


def answer_many(flags: Flags, without: str = "") -> Figures:
    SWITCH_OFF[without]()
    patch_everywhere("warn", _refuse)
    settings = core.read_settings(generation.__name__, flags)
    dtype = pick_dtype("auto", pick_device(settings.device))
    return {"tok_per_s": generation.measure(settings, dtype)["tok_per_s"]}


def _refuse(text: str) -> None:
    raise core.UserError(text)

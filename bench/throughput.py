"""Training speed and peak memory at the 5m shape, beside transformers' Llama under a plain fused-AdamW loop.

Both take 4,096 tokens a step, at the precision that is fastest on this CPU. The baseline runs in several
configurations, also with the allocator setting that we use, and ratios are to the plain one and to the fastest.
"""

import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

import core
import pretrain
from bench.harness import after_each_step, fastest, peak_mib, print_table, race, report

rounds: core.Count = 3  # runs of each contestant
steps: core.Count = 30  # timed steps in each run, after 3 to warm up
contestant: Literal["all", "stockpot", "transformers"] = "all"  # the rest are for one contestant's process
attention: str = "sdpa"  # the baseline's attention kernel
batch_size: core.Count = 16  # the baseline's rows per forward pass
keep_memory: bool = False  # give the baseline our allocator setting

_VOCABULARY, _SEQ_LEN, _STEP_ROWS, _WARM_UP = 4096, 256, 16, 3


def _stockpot(settings: core.Settings, ids: np.ndarray) -> list[float]:
    ends: list[float] = []
    after_each_step(lambda _: ends.append(time.perf_counter()))
    with tempfile.TemporaryDirectory() as folder:
        ids.astype("<u2").tofile(Path(folder, "train.bin"))
        pretrain.main(
            data=folder, out=Path(folder, "out"), size="5m", device="cpu", vocab_size=_VOCABULARY,
            global_tokens=_STEP_ROWS * _SEQ_LEN, max_steps=_WARM_UP + settings.steps, compile=bool(settings.compile),
        )  # fmt: skip
    return ends


def _transformers(settings: core.Settings, ids: np.ndarray) -> list[float]:
    from transformers import LlamaConfig, LlamaForCausalLM

    if settings.keep_memory:
        core._keep_freed_memory()
    shape = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 768, "vocab_size": _VOCABULARY}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attn_implementation": settings.attention}
    model = LlamaForCausalLM(LlamaConfig(**shape, **heads, use_cache=False))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    precision, ends = core.pick_dtype(settings.dtype, torch.device("cpu")), []
    for rows in torch.from_numpy(ids).view(-1, _STEP_ROWS, _SEQ_LEN):
        for batch in rows.split(settings.batch_size):
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == torch.bfloat16):
                loss = model(batch, labels=batch).loss
            (loss * len(batch) / len(rows)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    return ends


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=("compile", "dtype"))
    if settings.contestant != "all":
        ids = np.random.default_rng(0).integers(_VOCABULARY, size=(_WARM_UP + settings.steps) * _STEP_ROWS * _SEQ_LEN)
        ends = (_stockpot if settings.contestant == "stockpot" else _transformers)(settings, ids)
        step_s = statistics.median(end - start for start, end in pairwise(ends[_WARM_UP - 1 :]))
        report(tok_per_s=_STEP_ROWS * _SEQ_LEN / step_s, peak_mib=peak_mib())
        return
    ours, theirs = ["--contestant=stockpot"], ["--contestant=transformers"]
    tuned = [*theirs, "--attention=eager", "--keep_memory"]
    contestants = {
        "stockpot": ours,
        "stockpot, compiled": [*ours, "--compile"],
        "transformers, float32": [*theirs, "--dtype=float32"],
        "transformers": theirs,
        "transformers, eager attention, our allocator setting": tuned,
        "transformers, the same in 2 passes of 8 rows": [*tuned, "--batch_size=8"],
    }
    flags = {name: [*own, f"--steps={settings.steps}"] for name, own in contestants.items()}
    results = race("bench.throughput", flags, settings.rounds)
    for baseline in dict.fromkeys(["transformers", fastest(results, "transformers")]):
        print_table(results, ["tok_per_s", "peak_mib"], baseline)


if __name__ == "__main__":
    core.run_script(main)

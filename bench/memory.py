"""Peak memory of tuning a model whole and under LoRA, beside what the summary estimates."""

import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import core
import cpt
from bench.harness import after_each_step, compete, peak_mib, print_row, report

base: str = "HuggingFaceTB/SmolLM2-135M"  # the model to tune
seq_len: core.Count = 512  # tokens in the one row of a micro-batch
lora_rank: int = 0  # the rest are for one measurement's process
measure: bool = False  # be that process


def _measure(settings: core.Settings) -> None:
    estimates: list[float] = []
    after_each_step(lambda run: estimates.append(run.estimate.peak(run.plan)))
    flags = {name: value for name, value in vars(settings).items() if name != "measure"}
    with tempfile.TemporaryDirectory() as out:
        text = Path(sysconfig.get_path("stdlib"), "argparse.py")
        cpt.main(data=text, out=out, max_steps=3, batch_size=1, grad_accum_steps=1, val_docs=1, eval_tokens=1, **flags)
    report(peak_mib=peak_mib(), estimate_mib=estimates[0] / 2**20)


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=("device", "dtype", "activation_checkpointing"))
    if settings.measure:
        _measure(settings)
        return
    print_row("lora_rank", "activation_checkpointing", "peak MiB", "estimate", heading=True)
    for rank, recomputed in ((0, False), (0, True), (16, False), (16, True)):
        flags = vars(settings) | {"measure": True, "lora_rank": rank, "activation_checkpointing": recomputed}
        got = compete("bench.memory", flags)
        print_row(rank, recomputed, f"{got['peak_mib']:,.0f}", f"{got['estimate_mib']:,.0f}")


if __name__ == "__main__":
    core.run_script(main)

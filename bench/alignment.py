"""dpo.py and grpo.py beside TRL's trainers: pairs or completions a second, and peak memory. It needs trl.

python -m bench.alignment --recipe=dpo --data=pairs.json    # rows with an instruction, an input, chosen and rejected
python -m bench.alignment --recipe=grpo --data=gsm8k/train.jsonl
python -m bench.alignment --recipe=dpo --data=pairs.json --tune    # one run of each of TRL's settings

Both tune every weight with fused AdamW, in the dtype that is fastest on this CPU, and TRL gets our allocator setting.
DPO takes one epoch, and its time includes the reference's pass. GRPO's reward differs in every group, so none is
skipped. Loading and tokenizing are not timed.
"""

import inspect
import tempfile
import time
from collections.abc import Mapping, Sequence
from json import loads
from pathlib import Path
from typing import Any, Literal

import torch

import core
import dpo
import grpo
from bench.harness import after_each_step, peak_mib, print_table, race, report, stopwatch, write_jsonl
from runtime.devices import _keep_freed_memory, pick_dtype
from runtime.settings import fill_in
from training.dpo_reference import Reference
from training.rollouts import Rollouts

recipe: Literal["dpo", "grpo"] = "dpo"  # dpo or grpo
data: str = ""  # a JSON list of pairs, or a JSONL file of questions
base: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the model to tune
rounds: core.Count = 3  # runs of each contestant
steps: core.Count | None = None  # in each run; 4 of DPO, or 1 of GRPO
tune: bool = False  # try more of TRL's settings
contestant: str = "all"  # the rest are one contestant's process
batch_size: core.Count | None = None  # ours, in rows

GROUP_SIZE, NEW_TOKENS = 8, 64
_PAIRS, _PROMPTS = 16, 4  # in a step
_TRL_SETTINGS: dict[str, dict[str, dict[str, Any]]] = {
    "dpo": {
        "2 pairs at once": {"per_device_train_batch_size": 2},
        "4 pairs at once": {"per_device_train_batch_size": 4},
        "8 pairs at once": {"per_device_train_batch_size": 8},
        "16 pairs at once": {"per_device_train_batch_size": 16},
        "8 pairs, the reference held": {"per_device_train_batch_size": 8, "precompute_ref_log_probs": False},
        "8 pairs, activation checkpointing": {"per_device_train_batch_size": 8, "gradient_checkpointing": True},
    },
    "grpo": {
        "4 completions at once": {"per_device_train_batch_size": 4},
        "8 completions at once": {"per_device_train_batch_size": 8},
        "8, static cache": {"per_device_train_batch_size": 8, "cache_implementation": "static"},
        "8, continuous batching": {"per_device_train_batch_size": 8, "use_transformers_continuous_batching": True},
    },
}
_FASTEST = {"dpo": "2 pairs at once", "grpo": "8 completions at once"}


def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [float(sum(ids) % 101) for ids in completion_ids]


def read_rows(path: str, recipe: str, count: int) -> list[dict[str, Any]]:
    """As conversations, which both sides read alike."""
    text = Path(path).read_text(encoding="utf-8")
    if recipe == "grpo":
        return [{"prompt": [_turn("user", loads(line)["question"])]} for line in text.splitlines()[:count]]
    return [
        {"prompt": [_turn("user", f"{row['instruction']}\n\n{row['input']}".strip())]}
        | {side: [_turn("assistant", row[side])] for side in ("chosen", "rejected")}
        for row in [row for row in loads(text) if row["chosen"] != row["rejected"]][:count]
    ]


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def run_ours(recipe: str, base: str, rows: Sequence[Mapping[str, Any]], folder: str, **flags: Any) -> None:
    """The last row is the validation data."""
    files = {name: Path(folder, f"{name}.jsonl") for name in ("data", "val_data")}
    write_jsonl(files["data"], rows[:-1])
    write_jsonl(files["val_data"], rows[-1:])
    flags = {"base": base, "out": Path(folder, "out"), "device": "cpu", "export_hf": False, **files, **flags}
    if recipe == "dpo":
        dpo.main(eval_every=0, sample_every=0, compile=False, **flags)
        return
    Path(folder, "reward.py").write_text(inspect.getsource(reward))
    flags = {"reward": Path(folder, "reward.py"), "group_size": GROUP_SIZE, "max_new_tokens": NEW_TOKENS} | flags
    grpo.main(eval_every=0, sample_every=0, **flags)


def trl_trainer(recipe: str, base: str, rows: Sequence[Mapping[str, Any]], folder: str, **options: Any) -> Any:
    import trl
    from datasets import Dataset

    options = {
        "use_cpu": True, "model_init_kwargs": {"dtype": torch.float32}, "gradient_checkpointing": False,
        "optim": "adamw_torch_fused", "save_strategy": "no", "report_to": [], "disable_tqdm": True,
    } | options  # fmt: skip
    dataset = Dataset.from_list(rows[:-1])
    if recipe == "dpo":
        config = trl.DPOConfig(folder, **{"precompute_ref_log_probs": True} | options)
        return trl.DPOTrainer(base, args=config, train_dataset=dataset)
    sampling = {"num_generations": GROUP_SIZE, "max_completion_length": NEW_TOKENS, "pad_to_multiple_of": None}
    return trl.GRPOTrainer(base, reward, trl.GRPOConfig(folder, **sampling | options), dataset)


def _time_ours(settings: core.Settings, rows: Sequence[Mapping[str, Any]], folder: str) -> tuple[float, float]:
    """Seconds, and the peak memory at the last step."""
    peaks = []
    parts = [(Reference, "next_batches"), (Rollouts, "sample_groups"), (Rollouts, "micro_batches")]
    times = [stopwatch(owner, method) for owner, method in (*parts, (core.Run, "train_step"))]
    after_each_step(lambda _run: peaks.append(peak_mib()))
    step = {"global_tokens": 2 * _PAIRS * 128} if settings.recipe == "dpo" else {"prompts_per_step": _PROMPTS}
    run_ours(settings.recipe, settings.base, rows, folder, epochs=1, batch_size=settings.batch_size, **step)
    return sum(map(sum, times)), peaks[-1]


def _time_trl(settings: core.Settings, rows: Sequence[Mapping[str, Any]], folder: str) -> tuple[float, float]:
    import trl

    _keep_freed_memory()
    options = _TRL_SETTINGS[settings.recipe][settings.contestant]
    per_step = _PAIRS if settings.recipe == "dpo" else _PROMPTS * GROUP_SIZE
    reference_s = stopwatch(trl.DPOTrainer, "_precompute_ref_logps")
    trainer = trl_trainer(
        settings.recipe, settings.base, rows, folder, num_train_epochs=1,
        gradient_accumulation_steps=per_step // options["per_device_train_batch_size"],
        bf16=pick_dtype("auto", torch.device("cpu")) == torch.bfloat16, **options,
    )  # fmt: skip
    started = time.perf_counter()
    trainer.train()
    return time.perf_counter() - started + sum(reference_s), peak_mib()


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=())
    if not Path(settings.data).is_file():
        raise core.UserError("give a file of pairs or of questions as --data.")
    is_dpo = settings.recipe == "dpo"
    fill_in(settings, steps=4 if is_dpo else 1)
    if settings.contestant != "all":
        n_rows = settings.steps * (_PAIRS if is_dpo else _PROMPTS)
        rows = read_rows(settings.data, settings.recipe, n_rows + 1)
        with tempfile.TemporaryDirectory() as folder:
            seconds, peak = (_time_ours if settings.contestant == "stockpot" else _time_trl)(settings, rows, folder)
        report(per_min=60 * n_rows * (1 if is_dpo else GROUP_SIZE) / seconds, peak_mib=peak)
        return
    fastest, given = _FASTEST[settings.recipe], {k: v for k, v in vars(settings).items() if v is not None}
    contestants = {"stockpot": given | {"contestant": "stockpot"}}
    for name in _TRL_SETTINGS[settings.recipe] if settings.tune else [fastest]:
        contestants[f"TRL, {name}"] = given | {"contestant": name}
    results = race("bench.alignment", contestants, 1 if settings.tune else settings.rounds)
    print_table(results, ["per_min", "peak_mib"], f"TRL, {fastest}")


if __name__ == "__main__":
    core.run_script(main)

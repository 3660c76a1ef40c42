"""Real (not padding) tokens a second in instruction tuning, beside a padded transformers loop and TRL's SFTTrainer.

python -m bench.sft_speed --data=gsm8k/train.jsonl    # rows with a question and an answer; pip install trl

All tune every weight with fused AdamW, in the dtype that is fastest on this CPU, on about 8 examples a step, with
the loss on the answers. The rivals get our allocator setting.
"""

import importlib.util
import random
import statistics
import tempfile
import time
from itertools import pairwise
from json import loads
from pathlib import Path
from typing import Any, Literal

import torch

import core
import sft
from bench.harness import after_each_step, fastest, peak_mib, print_table, race, report
from runtime.devices import _keep_freed_memory, pick_dtype

data: str = ""  # a JSONL file of questions and answers
base: str = "HuggingFaceTB/SmolLM2-135M"  # the model to tune
rounds: core.Count = 3  # runs of each contestant
steps: core.Count = 7  # timed steps in each run, after 3 to warm up
contestant: Literal["all", "stockpot", "padded", "trl"] = "all"  # the rest are one contestant's process
attention: str = "sdpa"  # the rivals' attention kernel

_EXAMPLES, _ROWS, _SEQ_LEN, _WARM_UP = 8, 3, 512, 3  # 3 packed rows hold about 8 of GSM8K's examples
_Marks = list[tuple[float, int]]  # for each step, when it ended and its real tokens


def _stockpot(settings: core.Settings, folder: str) -> _Marks:
    marks: _Marks = []

    def mark(run: core.Run) -> None:
        rows = (run.rows[number] for number in range(run.state.rows - _ROWS, run.state.rows))
        marks.append((time.perf_counter(), sum(len(row.inputs) - _padding(row) for row in rows)))

    after_each_step(mark)
    sft.main(
        base=settings.base, data=settings.data, out=folder, device="cpu", max_steps=_WARM_UP + settings.steps,
        seq_len=_SEQ_LEN, global_tokens=_ROWS * _SEQ_LEN, val_docs=1, eval_every=0, sample_every=0, export_hf=False,
    )  # fmt: skip
    return marks


def _padding(row: core.Row) -> int:
    return 0 if row.positions is None else int((row.positions[::-1] != 0).argmax())


def _rival(settings: core.Settings) -> tuple[Any, Any, list[dict[str, str]], bool]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    _keep_freed_memory()
    options = {"dtype": torch.float32, "attn_implementation": settings.attention, "use_cache": False}
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(settings.base, **options),
        AutoTokenizer.from_pretrained(settings.base),
    )
    rows = [loads(line) for line in Path(settings.data).read_text(encoding="utf-8").splitlines()]
    pairs = [
        {"prompt": row["question"], "completion": " " + row["answer"]} for row in random.Random(0).sample(rows, 800)
    ]
    return model.train(), tokenizer, pairs, pick_dtype("auto", torch.device("cpu")) == torch.bfloat16


def _padded(settings: core.Settings) -> _Marks:
    model, tokenizer, pairs, bf16 = _rival(settings)
    optimizer, marks = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), []
    for step in range(_WARM_UP + settings.steps):
        encoded = [tokenizer(list(pair.values())).input_ids for pair in pairs[step * _EXAMPLES :][:_EXAMPLES]]
        ids = [torch.tensor([*prompt, *answer, tokenizer.eos_token_id]) for prompt, answer in encoded]
        labels = [torch.tensor([-100] * len(prompt) + [*answer, tokenizer.eos_token_id]) for prompt, answer in encoded]
        pad = torch.nn.utils.rnn.pad_sequence
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = model(pad(ids, True), labels=pad(labels, True, -100)).loss  # right padding needs no mask
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        marks.append((time.perf_counter(), sum(map(len, ids))))
    return marks


def _trl(settings: core.Settings, folder: str) -> _Marks:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    model, tokenizer, pairs, bf16 = _rival(settings)
    marks = []
    config = SFTConfig(
        folder, use_cpu=True, bf16=bf16, max_steps=_WARM_UP + settings.steps, max_length=_SEQ_LEN, packing=True,
        per_device_train_batch_size=_ROWS, gradient_checkpointing=False,
        optim="adamw_torch_fused", save_strategy="no", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer)
    training_step = trainer.training_step

    def marked(model: Any, inputs: Any, *rest: Any) -> Any:
        n_tokens = int(inputs["attention_mask"].sum()) if "attention_mask" in inputs else inputs["input_ids"].numel()
        loss = training_step(model, inputs, *rest)
        marks.append((time.perf_counter(), n_tokens))  # so each interval holds one optimizer step and one micro-batch
        return loss

    trainer.training_step = marked
    trainer.train()
    return marks


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=())
    if not Path(settings.data).is_file():
        raise core.UserError("give GSM8K's train.jsonl, or a file like it, as --data.")
    if settings.contestant != "all":
        with tempfile.TemporaryDirectory() as folder:
            run = _stockpot if settings.contestant == "stockpot" else _trl
            marks = _padded(settings) if settings.contestant == "padded" else run(settings, folder)
        # The median step: a padded loop's heap grows with each new shape, which a long run would not go on paying for.
        speeds = [n_tokens / (end - start) for (start, _), (end, n_tokens) in pairwise(marks[_WARM_UP - 1 :])]
        report(tok_per_s=statistics.median(speeds), peak_mib=peak_mib())
        return
    contestants = {
        "stockpot": {"contestant": "stockpot"},
        "transformers, padded, SDPA": {"contestant": "padded"},
        "transformers, padded, eager attention": {"contestant": "padded", "attention": "eager"},
    }
    if importlib.util.find_spec("trl"):
        contestants["TRL, packing"] = {"contestant": "trl"}
    results = race(
        "bench.sft_speed", {name: vars(settings) | own for name, own in contestants.items()}, settings.rounds
    )
    print_table(results, ["tok_per_s", "peak_mib"], fastest(results, "transformers"))


if __name__ == "__main__":
    core.run_script(main)

"""Greedy answers to many prompts in float32, beside transformers' `generate` and beside one prompt at a time.

python -m bench.generation --data=gsm8k/test.jsonl

All must give the same tokens. Only those up to each answer's end are counted.
"""

from collections.abc import Callable
from itertools import islice
from json import loads
from pathlib import Path
from typing import Any, Literal

import torch

import core
from bench.harness import fastest, now, print_table, race, report
from inference.engine import Streamer, complete
from inference.scheduler import Decoding
from inference.stops import Stops
from interop.hf_loading import LoadOptions
from interop.load import load_model
from loaders.encode.chat import ChatFormat
from runtime.devices import pick_device, set_up_device

data: str = ""  # a JSONL file with a `question` in each row
ckpt: str = "HuggingFaceTB/SmolLM2-135M"  # a Hugging Face folder or Hub id; a chat model is asked in its template
n_prompts: core.Count = 64  # the first so many questions
new_tokens: core.Count = 128  # the most in an answer. A base model's also ends where it begins another question
their_batch_sizes: list[str] = ["8", "16", "32", "64"]  # for transformers, which gets its prompts sorted by length
rounds: core.Count = 3  # runs of each contestant
contestant: Literal["all", "stockpot", "alone", "transformers"] = "all"  # the rest are for one contestant's process
batch_size: core.Count | None = None  # of that contestant

_NEXT_QUESTION = "Question:"
_Answerer = Callable[[list[list[int]]], list[list[int]]]


def _decoding(stops: Stops, settings: core.Settings) -> Decoding:
    return Decoding(
        sampler=core.Sampler(temperature=0),
        max_new_tokens=settings.new_tokens,
        stop=stops.strings,
        batch_size=settings.batch_size,
        compiled=bool(settings.compile),
    )


def _stockpot(loaded: core.Pretrained, stops: Stops, settings: core.Settings) -> _Answerer:
    decoding = _decoding(stops, settings)
    return lambda prompts: [first.ids for first, *_ in complete(loaded.model, stops.tokenizer, prompts, decoding)]


def _alone(loaded: core.Pretrained, stops: Stops, settings: core.Settings) -> _Answerer:
    streamer = Streamer(loaded.model, stops.tokenizer, _decoding(stops, settings))
    return lambda prompts: [streamer.complete(prompt)[0].ids for prompt in prompts]


def _transformers(loaded: core.Pretrained, stops: Stops, settings: core.Settings) -> _Answerer:
    from transformers import AutoModelForCausalLM

    weight = next(loaded.model.parameters())
    stop_ids = stops.tokenizer.stop_ids
    model = AutoModelForCausalLM.from_pretrained(settings.ckpt, dtype=weight.dtype).to(weight.device)

    def trimmed(ids: list[int]) -> list[int]:
        ids = ids[: next((n + 1 for n, token in enumerate(ids) if token in stop_ids), None)]
        return ids[: cut[0]] if (cut := stops.cut(ids)) else ids

    def answer_batch(prompts: list[list[int]]) -> list[list[int]]:
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(row)) + row for row in prompts], device=weight.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in prompts], device=weight.device)

        def has_stopped(rows: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:  # quicker than its `stop_strings`
            return torch.tensor([stops.may_be_in(row) for row in rows[:, width:][:, -8:].tolist()], device=rows.device)

        options = {"max_new_tokens": settings.new_tokens, "do_sample": False, "eos_token_id": stop_ids}
        options["stopping_criteria"] = [has_stopped] if stops.strings else None
        rows = model.generate(ids, attention_mask=mask, pad_token_id=stop_ids[0], **options)
        return list(map(trimmed, rows[:, width:].tolist()))

    def answer(prompts: list[list[int]]) -> list[list[int]]:
        order = sorted(range(len(prompts)), key=lambda n: len(prompts[n]))
        answers: dict[int, list[int]] = {}
        for start in range(0, len(order), settings.batch_size):
            batch = order[start : start + settings.batch_size]
            answers.update(zip(batch, answer_batch([prompts[n] for n in batch]), strict=True))
        return [answers[n] for n in range(len(prompts))]

    return answer


def measure(settings: core.Settings, dtype: torch.dtype = torch.float32) -> dict[str, Any]:
    """Returns one contestant's speed and tokens, after one short answer to warm up."""
    set_up_device(device := pick_device(settings.device), None)  # the same allocator for all
    loaded = load_model(settings.ckpt, LoadOptions())
    loaded.model.cast(dtype).to(device)
    tokenizer = loaded.required_tokenizer(settings.ckpt)
    with Path(settings.data).open(encoding="utf-8") as file:
        questions = [loads(line)["question"] for line in islice(file, settings.n_prompts)]
    if tokenizer.chat_template:
        prompts = list(map(ChatFormat(tokenizer).question_ids, questions))
        stops = Stops(tokenizer, [], continues=False)
    else:
        prompts = [tokenizer.encode_prompt(f"Question: {text}\nAnswer:") for text in questions]
        stops = Stops(tokenizer, [_NEXT_QUESTION], continues=True)
    build = {"stockpot": _stockpot, "alone": _alone, "transformers": _transformers}[settings.contestant]
    build(loaded, stops, core.Settings(**vars(settings) | {"new_tokens": 4}))(prompts[:2])
    answer = build(loaded, stops, settings)
    started = now()
    answers = answer(prompts)
    return {"tok_per_s": sum(map(len, answers)) / (now() - started), "ids": answers}


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=("device", "compile"))
    if not Path(settings.data).is_file():
        raise core.UserError("give GSM8K's test.jsonl, or another file of questions, as --data.")
    if settings.contestant != "all":
        report(**measure(settings))
        return
    contestants: dict[str, dict[str, object]] = {"stockpot": {"contestant": "stockpot"}}
    for size in settings.their_batch_sizes:
        contestants[f"transformers, batches of {size}"] = {"contestant": "transformers", "batch_size": size}
    contestants["stockpot, one at a time"] = {"contestant": "alone"}
    results = race("bench.generation", {k: vars(settings) | own for k, own in contestants.items()}, settings.rounds)
    print_table(results, ["tok_per_s"], fastest(results, "transformers"))
    print_table({k: runs for k, runs in results.items() if "stockpot" in k}, ["tok_per_s"], "stockpot, one at a time")
    expected = results["stockpot, one at a time"][0]["ids"]
    if differing := [name for name, runs in results.items() if any(run["ids"] != expected for run in runs)]:
        raise core.UserError(f"{differing[0]} gave other tokens than each prompt alone.")
    n_cut = sum(len(ids) == settings.new_tokens for ids in expected)
    print(
        f"All gave the same {sum(map(len, expected)):,} tokens. {n_cut} of {len(expected)} answers reached the limit."
    )


if __name__ == "__main__":
    core.run_script(main)

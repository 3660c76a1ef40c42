"""Streams one prompt's text as sample.py does, beside transformers' `generate`.

python -m bench.decoding --ckpt=HuggingFaceTB/SmolLM2-135M

Decoding is greedy and in float32, and all must give the same tokens.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from io import StringIO
from itertools import count
from typing import Any, Literal

import torch

import core
from bench.harness import now, print_table, race, report
from inference.engine import Streamer
from inference.scheduler import Decoding
from interop.hf_loading import LoadOptions
from interop.load import load_model
from runtime.devices import pick_device

ckpt: str = "HuggingFaceTB/SmolLM2-135M"  # a Hugging Face folder or Hub id
new_tokens: core.Count = 96  # in each run, which is timed after one to warm up
rounds: core.Count = 3  # runs of each contestant
quick: bool = False  # a tiny run that only shows that the benchmark works
contestant: Literal["all", "stockpot", "transformers"] = "all"  # the rest are for one contestant's process


def _prompts() -> Iterator[list[int]]:
    """No two begin alike, or the timed run would find its prompt in the KV cache."""
    return (list(range(first, first + 16)) for first in count(100))


def _stockpot(settings: core.Settings, device: torch.device, dtype: torch.dtype) -> Callable[[], list[int]]:
    loaded = load_model(settings.ckpt, LoadOptions())
    endless = replace(loaded.required_tokenizer(settings.ckpt), eos_id=None, extra_stop_ids=())
    greedy = core.Sampler(temperature=0)
    decoding = Decoding(sampler=greedy, max_new_tokens=settings.new_tokens, compiled=bool(settings.compile))
    streamer = Streamer(loaded.model.cast(dtype).to(device), endless, decoding)
    prompts = _prompts()
    return lambda: streamer.complete(next(prompts), StringIO().write)[0].ids


def _transformers(settings: core.Settings, device: torch.device, dtype: torch.dtype) -> Callable[[], list[int]]:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(settings.ckpt, dtype=dtype).to(device)
    model.generation_config.eos_token_id = None
    prompts = _prompts()

    def decode() -> list[int]:
        prompt = torch.tensor([next(prompts)], device=device)
        ids = model.generate(prompt, max_new_tokens=settings.new_tokens, do_sample=False)
        return ids[0, prompt.size(1) :].tolist()

    return decode


CONTESTANTS = {"stockpot": _stockpot, "transformers": _transformers}


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=("device", "compile"))
    if settings.contestant != "all":
        decode = CONTESTANTS[settings.contestant](settings, pick_device(settings.device), torch.float32)
        decode()
        started = now()
        ids = decode()
        report(tok_per_s=len(ids) / (now() - started), ids=ids)
        return
    contestants: dict[str, dict[str, object]] = {name: {"contestant": name} for name in ("stockpot", "transformers")}
    if settings.quick:
        settings.rounds = 1
        settings.new_tokens = 8
    else:
        contestants["stockpot, compiled"] = {"contestant": "stockpot", "compile": True}
    results = race("bench.decoding", {name: vars(settings) | own for name, own in contestants.items()}, settings.rounds)
    print_table(results, ["tok_per_s"], "transformers")
    if len({tuple(run["ids"]) for runs in results.values() for run in runs}) > 1:
        raise core.UserError("the contestants gave different tokens, so their speeds cannot be compared.")
    print("All gave the same tokens.")


if __name__ == "__main__":
    core.run_script(main)

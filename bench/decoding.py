"""Greedy decoding in float32, beside transformers' `generate`. All must give the same tokens.

python -m bench.decoding --ckpt=HuggingFaceTB/SmolLM2-135M
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch

import core
import sample
from bench.harness import now, print_table, race, report
from interop.load import load_model

ckpt: str = "HuggingFaceTB/SmolLM2-135M"  # a Hugging Face folder or Hub id
new_tokens: core.Count = 96  # in each run, which is timed after one to warm up
rounds: core.Count = 3  # runs of each contestant
quick: bool = False  # a tiny run that only shows that the benchmark works
contestant: Literal["all", "stockpot", "transformers"] = "all"  # the rest are for one contestant's process

_PROMPT = list(range(100, 116))


def _stockpot(settings: core.Settings, device: torch.device, dtype: torch.dtype) -> Callable[[], list[int | None]]:
    loaded = load_model(settings.ckpt, core.read_settings(sample.__name__, {}))
    model, cache = loaded.model.cast(dtype).to(device), core.KVCache(compiled=bool(settings.compile))
    endless = replace(loaded.required_tokenizer(settings.ckpt), eos_id=None, extra_stop_ids=())

    def decode() -> list[int | None]:
        cache._row = []  # or the timed run would not read its prompt
        steps = core.generate(model, endless, [_PROMPT], settings.new_tokens, core.Sampler(temperature=0), cache=cache)
        return [token for (token,) in steps]

    return decode


def _transformers(settings: core.Settings, device: torch.device, dtype: torch.dtype) -> Callable[[], list[int | None]]:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(settings.ckpt, dtype=dtype).to(device)
    model.generation_config.eos_token_id = None
    options = {"max_new_tokens": settings.new_tokens, "do_sample": False}
    return lambda: model.generate(torch.tensor([_PROMPT], device=device), **options)[0, len(_PROMPT) :].tolist()


CONTESTANTS = {"stockpot": _stockpot, "transformers": _transformers}


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=("device", "compile"))
    if settings.contestant != "all":
        decode = CONTESTANTS[settings.contestant](settings, core.pick_device(settings.device), torch.float32)
        decode()
        started, ids = now(), decode()
        report(tok_per_s=len(ids) / (now() - started), ids=ids)
        return
    contestants: dict[str, dict[str, object]] = {name: {"contestant": name} for name in ("stockpot", "transformers")}
    if settings.quick:
        settings.rounds, settings.new_tokens = 1, 8
    else:
        contestants["stockpot, compiled"] = {"contestant": "stockpot", "compile": True}
    results = race("bench.decoding", {name: vars(settings) | own for name, own in contestants.items()}, settings.rounds)
    print_table(results, ["tok_per_s"], "transformers")
    if len({tuple(run["ids"]) for runs in results.values() for run in runs}) > 1:
        raise core.UserError("the contestants gave different tokens, so their speeds cannot be compared.")
    print("All gave the same tokens.")


if __name__ == "__main__":
    core.run_script(main)

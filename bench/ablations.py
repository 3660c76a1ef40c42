"""What each default is worth: pretrain.py on one budget, with one default at a time taken away.

python -m bench.ablations --data=novels/ --tokens=2e5

The run on half the tokens is the yardstick: a default that is worth as much loss halves the time.
"""

import tempfile
from typing import Any

import core
import pretrain
from bench.harness import print_row, race, ratios, read_log, report, spread, token_files
from bench.patching import patch_everywhere
from runtime.optim import _NEWTON_SCHULZ
from training.scaling import PRESETS

data: str = ""  # text, or a folder from tools.prepare; by default this machine's Python sources
tokens: core.Count = 200_000  # each run's budget
rounds: core.Count = 3  # runs of each
only: list[str] = []  # what to take away, by the names in the table, separated by |; by default all
quick: bool = False  # a tiny run that only shows that the benchmark works
contestant: str = ""  # be the process of this row

_PATCHED = ("_QUICK_NEWTON_SCHULZ", "is_all_16_bit")  # These names in runtime/ have no flag.


def _changes(budget: int) -> dict[str, dict[str, Any]]:
    """For each row, flags of pretrain.py or names to patch."""
    return {
        "the defaults": {},
        "half the tokens": {"tokens": budget // 2},
        "no priming": {"prime": False},
        "no short rows": {"short_rows": False},
        "AdamW for Muon": {"optimizer": "adamw"},
        "five Newton-Schulz steps": {"_QUICK_NEWTON_SCHULZ": _NEWTON_SCHULZ},
        "no QK-norm": {"qk_norm": False},
        "cosine with warm-up": {"schedule": "cosine", "warmup_steps": budget // 10240},
        "bfloat16": {"dtype": "bfloat16"},
        "bfloat16, the residual stream too": {"dtype": "bfloat16", "is_all_16_bit": lambda *_: True},
    }


def _train(settings: core.Settings) -> None:
    flags = {"data": settings.data, "size": "1m", "tokens": settings.tokens, "seed": settings.seed, "sample_every": 0}
    for name, value in _changes(settings.tokens)[settings.contestant].items():
        if name in _PATCHED:
            patch_everywhere(name, value)
        else:
            flags[name] = value
    with tempfile.TemporaryDirectory() as out:
        pretrain.main(out=out, device=settings.device, eval_tokens=2**9 if settings.quick else 2**15, **flags)
        report(val_loss=float(read_log(out)[-1]["val_loss"]))


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=("device", "seed"))
    if settings.contestant:
        _train(settings)
        return
    if settings.quick:
        settings.tokens, settings.rounds, settings.only = 2**10, 1, ["no priming"]
    plain, *others = _changes(settings.tokens)
    names = [plain, *(name for name in others if name in settings.only or not any(settings.only))]
    with token_files(settings.data, PRESETS["1m"].vocab_size) as settings.data:
        results = race("bench.ablations", {n: vars(settings) | {"contestant": n} for n in names}, settings.rounds)
    print_row("", "val_loss", "change", "time, as a ratio", heading=True)
    for name, runs in results.items():
        loss = runs[0]["val_loss"]  # the same in every round
        change = loss - results[plain][0]["val_loss"]
        print_row(name, f"{loss:.3f}", f"{change:+.3f}", spread(ratios(results, name, plain, "wall_s")))


if __name__ == "__main__":
    core.run_script(main)

"""Whether the scaling rule sits at the bottom: pretrain.py with its step, lr and decay each halved and doubled.

python -m bench.scaling --data=novels/ --n_embd=64 --vocab_size=1024 --tokens=4.6e6
"""

import tempfile
from collections.abc import Mapping
from json import loads
from pathlib import Path
from typing import Any, Literal

import core
import pretrain
from bench.harness import Figures, compete, preset_shape, print_row, read_log, report, token_files, vocab_size_of
from bench.patching import patch_everywhere
from runtime.optim import OptimizerConfig
from training import scaling

data: str = ""  # text, or a folder from tools.prepare; by default this machine's Python sources
size: Literal["1m", "5m", "30m", "100m"] = "1m"  # the shape
n_embd: core.Count | None = None  # another width than the size's
vocab_size: core.Count | None = None  # of the tokenizer to train on text; by default the size's
tokens: core.Count = 2_000_000  # each run's budget
contestant: str = ""  # be the process of this row

HEADING = ("", "Tokens a step", "`lr`", "`weight_decay`", "Loss")
CHANGES: dict[str, dict[str, float]] = {"the rule": {}} | {
    f"{words} the {name}": {name: factor}
    for name in ("step", "lr", "decay")
    for words, factor in (("half", 0.5), ("twice", 2))
}


def train(flags: Mapping[str, Any], step: float = 1, lr: float = 1, decay: float = 1) -> Figures:
    """For a process of its own. Another step gets the rule's optimizer for it; another lr keeps the shrinking."""
    best_step = scaling._best_step
    scale_optimizer = scaling._scale_optimizer

    def changed(settings: core.Settings, *rest: Any) -> OptimizerConfig:
        config = scale_optimizer(settings, *rest)
        settings.lr *= lr
        settings.weight_decay *= decay / lr
        return config

    patch_everywhere("_best_step", lambda *given: int(step * best_step(*given)))
    patch_everywhere("_scale_optimizer", changed)
    pretrain.main(eval_every=0, sample_every=0, **flags)
    resolved = loads(Path(flags["out"], "settings.json").read_text())
    return resolved | {"val_loss": float(read_log(flags["out"])[-1]["val_loss"])}


def cells(name: str, run: Figures) -> list[str]:
    return [
        name,
        f"{run['global_tokens']:,}",
        f"{run['lr']:.2g}",
        f"{run['weight_decay']:.2g}",
        f"{run['val_loss']:.4f}",
    ]


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=("device", "seed"))
    shape = preset_shape(settings.size, n_embd=settings.n_embd, vocab_size=settings.vocab_size)
    if settings.contestant:
        flags = shape | {name: getattr(settings, name) for name in ("data", "tokens", "device", "seed")}
        with tempfile.TemporaryDirectory() as out:
            report(**train(flags | {"out": out, "eval_tokens": 2**17}, **CHANGES[settings.contestant]))
        return
    with token_files(settings.data, shape["vocab_size"]) as settings.data:
        settings.vocab_size = vocab_size_of(settings.data)
        print_row(*HEADING, heading=True)
        for name in CHANGES:
            print_row(*cells(name, compete("bench.scaling", vars(settings) | {"contestant": name})))


if __name__ == "__main__":
    core.run_script(main)

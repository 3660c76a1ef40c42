"""What pretrain.py makes of a small text, given only the text and a time limit.

python -m bench.scarce_data --data=shakespeare.txt --minutes="3|10"
python -m bench.scarce_data --data="novel.txt|code.txt" --minutes="0.25|1|4" --rounds=1
python -m bench.scarce_data --data=novel.txt --minutes=1 --rounds=1 --changes=all

As in nanoGPT, the last tenth of a text is the test, in windows of 256 characters. The run never sees it: it validates
on a part of the rest. transformers scores the export of best.pt.
"""

import math
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import product
from json import loads
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import core
import pretrain
from bench.harness import Figures, compete, print_row, python_sources, read_log, report, spread
from bench.patching import patch_everywhere
from loaders.windows import Windows
from tools import export
from training import scarce_data

data: list[str] = []  # text files, separated by |; by default a megabyte of this machine's Python sources
minutes: list[str] = ["3"]  # time limits, separated by |
changes: list[str] = []  # also run with these changes, by their names in CHANGES, separated by |; or all
n_embd: core.Count | None = None  # the width of a 1m model, in place of the rule's size
rounds: core.Count = 3  # each with its own seed
quick: bool = False  # a tiny run that only shows that the benchmark works
contestant: str = ""  # be the process of this row

_WINDOW = 256
_MOST_TEST_CHARS = 2**17


def _scaled(name: str, factor: float) -> Callable[[], None]:
    """Multiplies a term of the rule."""
    term = getattr(scarce_data, name)
    return lambda: patch_everywhere(name, lambda *given: factor * term(*given))


# Each is flags of pretrain.py, or a function that patches it.
CHANGES: dict[str, dict[str, Any] | Callable[[], None]] = {
    "the defaults": {},
    "no BPE dropout": {"bpe_dropout": 0, "dropout": 0},
    "dropout in its place": {"bpe_dropout": 0},
    "BPE dropout to the end": lambda: setattr(core.Schedule, "is_ending", False),
    "the decay for plentiful data": _scaled("shrink_per_epoch", 0),
    "4,096 ids": {"vocab_size": 4096},
    "no short rows": {"short_rows": False},
    "no sampled softmax": {"sampled_softmax": False},
    "the same cuts in every epoch": lambda: setattr(Windows, "_shift", lambda *_: 0),
    "half the decay": _scaled("shrink_per_epoch", 0.5),
    "twice the decay": _scaled("shrink_per_epoch", 2),
    "half the BPE dropout": _scaled("dropout_rate", 0.5),
}


@torch.no_grad()
def total_nats(folder: Path, text: str) -> float:
    """Of all characters but the first. Each window is given only the character before it, as nanoGPT's are.

    A word that a window cuts becomes unusual tokens, which a model of characters does not pay for.
    """
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    total = 0.0
    for start in range(1, len(text), _WINDOW):
        given, scored = tokenizer([text[start - 1], text[start : start + _WINDOW]], add_special_tokens=False).input_ids
        logits = model(torch.tensor([given + scored[:-1]])).logits[0, len(given) - 1 :]
        total += F.cross_entropy(logits, torch.tensor(scored), reduction="sum").item()
    return total


def _train_and_score(settings: core.Settings, folder: Path) -> Figures:
    text = Path(settings.data[0]).read_text("utf-8-sig")
    n_train = int(0.9 * len(text))
    test = text[n_train : n_train + _MOST_TEST_CHARS]
    (folder / "text.txt").write_text(text[:n_train], "utf-8")
    flags = {"data": folder / "text.txt", "time_limit_min": settings.minutes[0], "out": folder / "out"}
    if settings.n_embd:
        flags |= {"size": "1m", "n_embd": settings.n_embd}
    change = CHANGES[settings.contestant]
    if callable(change):
        change()
    else:
        flags |= change
    pretrain.main(seed=settings.seed, device=settings.device, **flags)
    export.main(ckpt=folder / "out", out=folder / "export", dtype="float32")

    nats = total_nats(folder / "export", test)
    chosen = loads((folder / "out/settings.json").read_text())
    log = read_log(folder / "out")
    val_losses = [float(row["val_loss"]) for row in log if row["val_loss"]]
    return {
        "per_char": nats / len(test[1:]),
        "bpb": nats / math.log(2) / len(test[1:].encode()),
        "last_over_best": val_losses[-1] / min(val_losses) - 1,
        "seconds": float(log[-1]["elapsed_s"]),
        "tokens": int(log[-1]["tokens"]),
        "rule": "{size}, {vocab_size} ids, decay {weight_decay:.2g}, BPE dropout {bpe_dropout:g}".format_map(chosen),
    }


def _compare(settings: core.Settings) -> None:
    names = [name for name in CHANGES if name in ("the defaults", *settings.changes) or settings.changes == ["all"]]
    figures = {"per_char": ".4f", "bpb": ".4f", "last_over_best": ".1%", "seconds": ".0f", "tokens": ",.0f"}
    titles = ("Nats a character", "Bits a byte", "Last validation above the best", "Seconds", "Tokens", "The rule gave")
    results: dict[tuple[str, ...], list[Figures]] = {row: [] for row in product(settings.data, settings.minutes, names)}
    for seed, (path, limit, name) in product(range(settings.seed, settings.seed + settings.rounds), list(results)):
        flags = {"data": [str(Path(path).resolve())], "minutes": [limit], "contestant": name, "seed": seed}
        run = compete("bench.scarce_data", flags | {"device": settings.device, "n_embd": settings.n_embd})
        results[path, limit, name].append(run)
        print(f"{path}, {limit} min, {name}, seed {seed}: {run}", file=sys.stderr)
    print_row("Text", "Minutes", "", *titles, heading=True)
    for (path, limit, name), runs in results.items():
        cells = (spread([run[figure] for run in runs], style) for figure, style in figures.items())
        print_row(Path(path).name, limit, name, *cells, runs[0]["rule"])


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=("device", "seed"))
    if unknown := set(settings.changes) - {"", "all", *CHANGES}:
        raise core.UserError(f"--changes has no {min(unknown)!r}: give all, or some of {'|'.join(CHANGES)}.")
    with tempfile.TemporaryDirectory() as folder:
        if settings.contestant:
            with redirect_stdout(sys.stderr):
                figures = _train_and_score(settings, Path(folder))
            report(**figures)
            return
        if settings.quick:
            settings.minutes, settings.rounds = ["0.02"], 1
        if not any(settings.data):
            sources = Path(folder, "python.txt")
            sources.write_text("".join(python_sources(1e6))[: 30_000 if settings.quick else 10**6], "utf-8")
            settings.data = [str(sources)]
        _compare(settings)


if __name__ == "__main__":
    core.run_script(main)

"""What the host does for a GPU, counted on any machine: reading rows, Muon's step, decoding and saving.

python -m bench.host
"""

import io
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import pairwise
from json import dumps
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import core
import pretrain
import sft
from bench.harness import after_each_step, print_row, spread
from inference.engine import Streamer
from inference.scheduler import Decoding
from loaders.encode.bpe import train_bpe
from loaders.encode.examples import Reading
from loaders.mixing import Mix, MixOptions
from loaders.read.source import Source
from loaders.token_files import open_tokens
from loaders.windows import Windows
from runtime.batches import micro_batches
from runtime.devices import _keep_freed_memory
from runtime.optim import MuonAdamW
from training.planning import draft_plan

rounds: core.Count = 5  # of each timing
quick: bool = False  # a tiny run that only shows that the benchmark works

_SEQ_LEN, _STEP_ROWS, _MICRO_BATCH_ROWS = 512, 256, 128
_TINY = {"vocab_size": 320, "seq_len": 256, "n_embd": 32, "n_head": 4, "n_kv_head": 2}


class Dispatches(TorchDispatchMode):
    """Counts the operations that reach torch's dispatcher, views included."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **kwargs or {})


def _mix(folder: Path, n_sources: int, n_documents: int) -> Mix:
    """Pairs as long as GSM8K's, about 170 tokens, with a mask."""
    rng, sources = np.random.default_rng(0), []
    for number in range(n_sources):
        lengths = rng.lognormal(4.3, 0.4, (n_documents, 2)).astype(int)
        pairs = [{"prompt": f"{n}" + "q" * asked, "response": "a" * told} for n, (asked, told) in enumerate(lengths)]
        (folder / f"{number}.jsonl").write_text("".join(dumps(pair) + "\n" for pair in pairs))
        sources.append(Source(str(folder / f"{number}.jsonl"), str(number), 1.0 + number))
    options = MixOptions.from_settings(core.read_settings(sft.__name__, {}))
    mix = Mix(
        sources, core.Tokenizer(train_bpe([], 259), eos_id=0), Reading(train_on_prompt=False), folder / "cache", options
    )
    mix.pack(_SEQ_LEN)
    return mix


def _kinds_of_rows(folder: Path, quick: bool) -> Iterator[tuple[str, core.Rows]]:
    n_tokens, n_documents = (2**18, 500) if quick else (2**26, 50_000)
    np.random.default_rng(0).integers(32000, size=n_tokens, dtype="<u2").tofile(folder / "train.bin")
    yield "a token file", Windows([open_tokens(folder / "train.bin", "auto")], _SEQ_LEN, 32000)
    mix = _mix(folder, 3, n_documents)
    yield "packed pairs", mix.sources[0].packed[0]
    yield "a mix of three such", mix


def _reading(folder: Path, settings: core.Settings) -> None:
    batch = {"batch_size": _MICRO_BATCH_ROWS, "seq_len": _SEQ_LEN, "global_tokens": _STEP_ROWS * _SEQ_LEN}
    plan, n_steps = draft_plan(core.read_settings(pretrain.__name__, batch), None), 1 if settings.quick else 40
    kinds = dict(_kinds_of_rows(folder, settings.quick))
    speeds: dict[str, list[float]] = {name: [] for name in kinds}
    for turn in range(settings.rounds):
        for name, rows in kinds.items():
            started = time.perf_counter()
            for step in range(turn * n_steps, (turn + 1) * n_steps):
                numbers = range(step * _STEP_ROWS, (step + 1) * _STEP_ROWS)
                list(micro_batches(rows, numbers, plan, torch.device("cpu")))
            speeds[name].append(n_steps * _STEP_ROWS * _SEQ_LEN / (time.perf_counter() - started) / 1e6)
    for name, own in speeds.items():
        print_row(f"Rows of {_SEQ_LEN} from {name}, M tok/s of one core", spread(own, ".1f"))


def optimizer_dispatches(folder: Path, n_layer: int) -> int:
    """In the second step of pretrain.py, AdamW's groups included, with the five Newton-Schulz steps of a GPU's run."""
    plain, counts = MuonAdamW.step, []

    def counted(*arguments: Any, **options: Any) -> None:
        with Dispatches() as seen:
            plain(*arguments, **options)
        counts.append(seen.count)

    np.save(folder / "few.npy", np.arange(2**12) % 300)
    try:
        MuonAdamW.step = counted  # type: ignore[method-assign]
        flags = {"global_tokens": 2**15, "batch_size": 1, "grad_accum_steps": 128, "epochs": 18, "n_layer": n_layer}
        with redirect_stdout(io.StringIO()):
            pretrain.main(data=folder / "few.npy", out=folder / f"out{n_layer}", device="cpu", **_TINY | flags)
    finally:
        MuonAdamW.step = plain  # type: ignore[method-assign]
    return counts[1]


def decoding_dispatches(n_layer: int, n_tokens: int = 20) -> int:
    """The operations for one token of a streamed prompt."""
    model = core.get_model(_TINY | {"n_layer": n_layer}).eval()
    tokenizer = core.Tokenizer(train_bpe([], 259))

    def count(max_new_tokens: int) -> int:
        decoding = Decoding(sampler=core.Sampler(temperature=0), max_new_tokens=max_new_tokens)
        with Dispatches() as seen:
            Streamer(model, tokenizer, decoding).complete([1, 2, 3])
        return seen.count

    return (count(1 + n_tokens) - count(1)) // n_tokens  # The prompt's own pass gives the first token.


def _saving(folder: Path, settings: core.Settings) -> None:
    """The pause between two steps that has a save in it, less one that has none."""
    ends: list[float] = []
    after_each_step(lambda _: ends.append(time.perf_counter()))
    every, shape = 8, _TINY if settings.quick else {"size": "30m"}
    flags = shape | {"seq_len": 64, "global_tokens": 64, "optimizer": "adamw", "prime": False, "eval_tokens": 64}
    with redirect_stdout(io.StringIO()):
        flags |= {"save_every": every, "max_steps": every * settings.rounds + 2}
        pretrain.main(data=folder / "few.npy", out=folder / "saved", device="cpu", **flags)
    gaps = [after - before for before, after in pairwise(ends)]
    pauses = [gap - statistics.median(gaps) for gap in gaps[every - 1 :: every]]
    print_row(f"Seconds that a save of {(folder / 'saved/last.pt').stat().st_size / 1e6:.0f} MB takes", spread(pauses))


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=())
    torch.set_num_threads(1)  # the other core is the writer's, as on a GPU's host
    _keep_freed_memory()  # as in any run
    print_row("Measure", "Result", heading=True)
    with tempfile.TemporaryDirectory() as name:
        _reading(Path(name), settings)
        for n_layer in (1, 2) if settings.quick else (12, 30):
            print_row(
                f"Operations in the optimizer's step, {n_layer} layers", optimizer_dispatches(Path(name), n_layer)
            )
        n_layer = 2 if settings.quick else 30
        n_operations = decoding_dispatches(n_layer)
        print_row(f"Operations for a decoded token, {n_layer} layers, with no CUDA graph", n_operations)
        _saving(Path(name), settings)


if __name__ == "__main__":
    core.run_script(main)

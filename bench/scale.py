"""How time and memory grow with the data: tokenizing 100 MB and 1 GB of text, and starting on 100 GB of tokens.

python -m bench.scale --data=novels/    # needs 3 GB of disk

The text is the lines of `data`, drawn at random. The token files are sparse, so they show what the code does, and not
how fast a disk is.
"""

import random
import shutil
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any, Literal

import numpy as np

import core
import pretrain
from bench.harness import after_each_step, compete, peak_mib, print_row, report, stopwatch
from loaders import trained_tokenizer
from loaders.read.data_files import Formats
from tools import prepare

data: str = ""  # text to draw lines from; by default the source of Python's standard library
quick: bool = False  # a tiny run that only shows that the benchmark works
part: Literal["all", "tokenize", "train"] = "all"  # the rest are for one measurement's process
out: str = ""  # where it writes
steps: core.Count = 1  # where it stops


def _write_text(lines: list[bytes], folder: Path, n_bytes: int, n_files: int) -> None:
    folder.mkdir()
    rng = random.Random(0)
    for number in range(n_files):
        with (folder / f"{number}.txt").open("wb") as file:
            while file.tell() < n_bytes / n_files:
                file.writelines(rng.choices(lines, k=100))


def _tokenizing(settings: core.Settings, folder: Path) -> None:
    files = Formats().find(settings.data or str(Path(sysconfig.get_path("stdlib"), "*.py")))
    lines = [line for path in files for line in path.read_bytes().splitlines(keepends=True)]
    print_row(
        "MB of text", "files", "seconds", "of which for the tokenizer", "MB/s after that", "peak MiB", heading=True
    )
    for megabytes, n_files in [(1, 2)] if settings.quick else [(100, 1), (1000, 1), (100, 1000), (1000, 10_000)]:
        _write_text(lines, folder / "text", megabytes * 10**6, n_files)
        got = compete("bench.scale", {"part": "tokenize", "data": folder / "text", "out": folder / "prepared"})
        rate = megabytes / (got["total_s"] - got["tokenizer_s"])
        cells = f"{got['total_s']:.0f}", f"{got['tokenizer_s']:.0f}", f"{rate:.1f}", f"{got['peak_mib']:,.0f}"
        print_row(f"{megabytes:,}", f"{n_files:,}", *cells)
        for name in ("text", "prepared"):
            shutil.rmtree(folder / name)


def _tokenize(settings: core.Settings) -> None:
    training, started = stopwatch(trained_tokenizer, "train_bpe"), time.perf_counter()
    prepare.main(data=settings.data, out=settings.out)
    report(total_s=time.perf_counter() - started, tokenizer_s=sum(training), peak_mib=peak_mib())


def _starting(settings: core.Settings, folder: Path) -> None:
    n_steps = 4 if settings.quick else 400
    print_row(
        "GB of tokens", "files", "start", "seconds to a first step", "peak MiB then", "and at the end", heading=True
    )
    for gigabytes, n_files in [(0.01, 2)] if settings.quick else [(0.1, 1), (100, 1), (100, 1000)]:
        tokens = folder / f"{gigabytes}-{n_files}"
        tokens.mkdir()
        for number in range(n_files):
            with (tokens / f"{number}.bin").open("wb") as file:
                np.random.default_rng(number).integers(4096, size=2**14, dtype="<u2").tofile(file)
                file.truncate(int(gigabytes * 1e9 / n_files))
        for start, last in (("new", n_steps // 2), ("resumed", n_steps)):
            flags = {"part": "train", "data": tokens, "out": folder / f"out{tokens.name}", "steps": last}
            got = compete("bench.scale", flags)
            cells = f"{got['wall_s'] - got['after_first_s']:.1f}", f"{got['first_mib']:.0f}", f"{got['last_mib']:.0f}"
            print_row(gigabytes, f"{n_files:,}", start, *cells)


def _train(settings: core.Settings) -> None:
    """A tiny model, so that many rows are read and the data's own memory would show."""
    marks: list[tuple[float, float]] = []
    after_each_step(lambda _: marks.append((time.perf_counter(), peak_mib())))
    shape = {"n_layer": 1, "n_embd": 16, "n_head": 1, "vocab_size": 4096, "seq_len": 16, "global_tokens": 1024}
    pretrain.main(data=settings.data, out=settings.out, max_steps=settings.steps, eval_tokens=16, device="cpu", **shape)
    report(after_first_s=time.perf_counter() - marks[0][0], first_mib=marks[0][1], last_mib=marks[-1][1])


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=())
    if settings.part != "all":
        (_tokenize if settings.part == "tokenize" else _train)(settings)
        return
    with tempfile.TemporaryDirectory() as folder:
        _starting(settings, Path(folder))
        _tokenizing(settings, Path(folder))


if __name__ == "__main__":
    core.run_script(main)

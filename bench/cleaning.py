"""How much sooner a cleaned pile teaches a model clean text than the pile's visible text does.

python -m bench.cleaning --web=web/ --debian=unpacked/ --seed=1

bench/README.md says what the two folders hold. All runs have one shape and vocabulary size, so a token takes the same
time in each, and tokens stand for time. Filters are judged on the validation text, and the race on the test text.
"""

import gzip
import io
import math
import re
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import lru_cache
from json import loads
from pathlib import Path
from typing import Any

import core
import pretrain
from bench.documents import visible_text
from bench.harness import print_row, spread, write_jsonl
from loaders.clean.filters import FILTERS
from tools import clean, evaluate

web: str = ""  # a folder with pages/ and main_content.jsonl
debian: str = ""  # a folder into which the Debian packages are unpacked
english_only: bool = False  # leave the handbook's 25 translations out of the pile
tokens: core.Count = 3_000_000  # the budget on the visible text
filters: bool = True  # also try each filter
rounds: core.Count = 3  # each with its own seed

_VISIBLE = "visible.jsonl"  # It is trained on as it is, with its copies.


def _lay_out(settings: core.Settings, folder: Path) -> None:
    """Half the web pages are in the pile. The clean text is the others' and that of a book which is not in it."""
    share = Path(settings.debian, "usr/share")
    handbook = "doc/debian-handbook/html/" + ("en-US" if settings.english_only else "*")
    patterns = (f"{handbook}/*.html", "doc/llvm-*/html/**/*.html", "debian-reference/*.en.[hp][td][mf]*")
    files = sorted(path for pattern in patterns for path in share.glob(pattern))
    copies = {folder / "pile/debian" / path.relative_to(share): path for path in files}
    rows = list(map(loads, Path(settings.web, "main_content.jsonl").read_text().splitlines()))
    copies |= {
        folder / "pile/web" / row["page"] / row["page"]: Path(settings.web, "pages", row["page"]) for row in rows[::2]
    }
    for target, path in copies.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    write_jsonl(folder / _VISIBLE, ({"text": text} for path in copies if (text := visible_text(path)).strip()))

    pages = [re.sub(r"\n\s*\n", "\n", row["text"]) for row in rows[1::2] if row["text"]]
    book = gzip.decompress((share / "developers-reference/developers-reference.txt.gz").read_bytes()).decode()
    paragraphs = [" ".join(lines.split()) for lines in book.split("\n\n") if len(lines) > 150 and lines[0].isalpha()]
    passages = ["\n".join(paragraphs[start : start + 8]) for start in range(0, len(paragraphs), 8)]
    (folder / "held").mkdir()
    for number, name in enumerate(("first", "second")):  # The validation text, and the test text
        texts = [page[:4000] for page in pages[number::2]] + passages[number::2]
        write_jsonl(folder / f"held/{name}.jsonl", ({"text": text} for text in texts))


@lru_cache
def _bits_per_byte(folder: Path, data: str, n_tokens: int, seed: int) -> list[float]:
    """On the validation and the test text. Both are `val_data`, so what overlaps either is not trained on."""
    shape = {"size": "1m", "vocab_size": 2048, "eval_every": 10**6, "sample_every": 0, "sampled_softmax": False}
    files = {"data": folder / data, "val_data": folder / "held", "out": folder / "run", "cache_dir": folder / "cache"}
    with redirect_stdout(sys.stderr):
        pretrain.main(tokens=n_tokens, seed=seed, dedup=data != _VISIBLE, split="all", overwrite=True, **shape, **files)
    with redirect_stdout(io.StringIO()) as printed:
        evaluate.main(
            ckpt=folder / "run/last.pt", data=f"{folder}/held/first.jsonl,{folder}/held/second.jsonl", json=True
        )
    scores = [loads(line)["bits_per_byte"] for line in printed.getvalue().splitlines()]
    print(f"scored {data}, {n_tokens:,} tokens, seed {seed}: {scores}", file=sys.stderr)
    return scores


def _times_sooner(folder: Path, data: str, n_tokens: int, seed: int, target: float) -> float:
    """Halves or doubles the budget, each time in a whole run, until the target lies between two of them."""
    scores = [_bits_per_byte(folder, data, n_tokens, seed)[1]]
    factor = 2 if scores[0] < target else 0.5
    while (scores[-1] < target) == (scores[0] < target):
        if len(scores) > (5 if factor > 1 else 1):
            return math.nan
        scores.append(_bits_per_byte(folder, data, int(n_tokens / factor ** len(scores)), seed)[1])
    return factor ** (len(scores) - 2 + (target - scores[-2]) / (scores[-1] - scores[-2]))


def _cleaned(folder: Path, name: str, **flags: str) -> str:
    with redirect_stdout(sys.stderr):
        clean.main(data=folder / "pile", out=folder / name, cache_dir=folder / "cache", split="all", **flags)
    return name


def _race(settings: core.Settings, folder: Path, seeds: range) -> Iterator[tuple[str, ...]]:
    targets = [_bits_per_byte(folder, _VISIBLE, settings.tokens, seed)[1] for seed in seeds]
    yield "Visible text, as it is", spread(targets, ".3f"), ""
    contestants = {
        "Cleaned, `--language=en`": _cleaned(folder, "english", language="en"),
        "Cleaned": _cleaned(folder, "cleaned"),
    }
    for name, data in contestants.items():
        scores = [_bits_per_byte(folder, data, settings.tokens, seed)[1] for seed in seeds]
        ratios = [_times_sooner(folder, data, settings.tokens, *pair) for pair in zip(seeds, targets, strict=True)]
        yield name, spread(scores, ".3f"), spread(ratios)


def _gains(settings: core.Settings, folder: Path, seeds: range) -> Iterator[tuple[str, ...]]:
    def scores(name: str) -> list[float]:
        data = _cleaned(folder, f"only_{name}", language="en", filters=name)
        return [_bits_per_byte(folder, data, settings.tokens, seed)[0] for seed in seeds]

    plain = scores("")
    yield "None", f"{statistics.median(plain):.3f}", ""
    for name in ("site_lines", *FILTERS):
        own = scores(name)
        gains = [without - with_it for without, with_it in zip(plain, own, strict=True)]
        yield f"`{name}`", f"{statistics.median(own):.3f}", spread(gains, "+.3f")


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=("seed",))
    if not (settings.web and settings.debian):
        raise core.UserError("give --web and --debian: bench/README.md says what they hold.")
    seeds = range(settings.seed, settings.seed + settings.rounds)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _lay_out(settings, folder)
        if settings.filters:
            print_row("Filter", "Validation bits a byte", "Gain", heading=True)
            for row in _gains(settings, folder, seeds):
                print_row(*row)
        print_row("Pile", "Test bits a byte", "Times sooner", heading=True)
        for row in _race(settings, folder, seeds):
            print_row(*row)


if __name__ == "__main__":
    core.run_script(main)

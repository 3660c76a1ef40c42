"""How fast chats are encoded, beside transformers, and how time and memory grow with the length of one row.

python -m bench.encoding --data=gsm8k/train.jsonl

Each chat is 2 to 8 pairs of `data`, drawn at random. A long row is its text, or random Chinese with no punctuation.
"""

import os
import random
import tempfile
import time
from collections.abc import Iterator
from json import dumps, loads
from pathlib import Path
from typing import Any, Literal

import core
from bench.harness import compete, peak_mib, print_row, print_table, python_sources, race, report
from interop.tokenizer_files import load_tokenizer
from loaders.encode.examples import Reading
from loaders.encode.formats import with_format
from loaders.read.source import Source
from loaders.tokenizing import CachedSource, sample_examples
from tools import prepare

data: str = ""  # pairs; by default lines of Python's standard library
tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # with its chat template
chats: core.Count = 12_000  # how many
row_chars: core.Count = 20_000_000  # of the longer row; the shorter has a tenth
rounds: core.Count = 3  # of the timing of chats
part: Literal["all", "stockpot", "one_core", "transformers", "row"] = (
    "all"  # the rest are for one measurement's process
)


def _pairs(settings: core.Settings, folder: Path) -> list[list[dict[str, Any]]]:
    if settings.data:
        examples: Iterator[Any] = sample_examples(Source(settings.data), Reading(conversations_only=True), folder)
        return [example.messages for example in examples]
    lines = "".join(python_sources(100 * settings.chats)).split("\n\n")
    texts = [line.strip()[:600] for line in lines if line.strip()]
    roles = ("user", "assistant")
    return [[{"role": role, "content": texts[n + i]} for i, role in enumerate(roles)] for n in range(len(texts) - 1)]


def _encode_chats(settings: core.Settings, folder: Path) -> None:
    """From the file to ids. transformers is spared finding the targets, and writing anything."""
    if settings.part == "one_core":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    ours = with_format(load_tokenizer(settings.tokenizer), "chat")
    if settings.part == "transformers":
        from transformers import PreTrainedTokenizerFast

        theirs = PreTrainedTokenizerFast(tokenizer_object=ours.backend, chat_template=ours.chat_template)
        started = time.perf_counter()
        rows = [loads(line)["messages"] for line in Path(settings.data).read_text().splitlines()]
        for first in range(0, len(rows), 500):  # in batches, so that the tokenizer uses every core
            theirs.apply_chat_template(rows[first : first + 500])
    else:
        started = time.perf_counter()
        CachedSource(Source(settings.data), ours, Reading(True, train_on_prompt=False, max_tokens=2048), folder)
    report(chats_per_s=settings.chats / (time.perf_counter() - started))


def _prepare_row(settings: core.Settings, folder: Path) -> None:
    started = time.perf_counter()
    prepare.main(data=settings.data, out=folder, vocab_size=4096)
    report(seconds=time.perf_counter() - started, peak_mib=peak_mib())


def _compare(settings: core.Settings, folder: Path) -> None:
    rng, pairs, path = random.Random(0), _pairs(settings, folder), folder / "rows.jsonl"
    drawn = ([turn for pair in rng.choices(pairs, k=rng.randint(2, 8)) for turn in pair] for _ in range(settings.chats))
    path.write_text("".join(dumps({"messages": messages}) + "\n" for messages in drawn))
    flags = {"data": path, "tokenizer": settings.tokenizer, "chats": settings.chats}
    contestants = {name: flags | {"part": name} for name in ("transformers", "one_core", "stockpot")}
    print_table(race("bench.encoding", contestants, settings.rounds), ["chats_per_s"], "transformers")

    print_row("one row of", "characters", "seconds in tools.prepare", "peak MiB", heading=True)
    english = "\n".join(turn["content"] for pair in pairs for turn in pair)
    hanzi, weights = [chr(0x4E00 + n) for n in range(3000)], [1 / (n + 1) for n in range(3000)]
    for size in (settings.row_chars // 10, settings.row_chars):
        texts = {
            "English": (english * (1 + size // len(english)))[:size],
            "Chinese": "".join(rng.choices(hanzi, weights, k=size)),
        }
        for name, text in texts.items():
            path.write_text(dumps({"text": text}, ensure_ascii=False), encoding="utf-8")
            got = compete("bench.encoding", {"data": path, "part": "row"})
            print_row(name, f"{size:,}", f"{got['seconds']:.1f}", f"{got['peak_mib']:,.0f}")


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=())
    measure = {"all": _compare, "row": _prepare_row}.get(settings.part, _encode_chats)
    with tempfile.TemporaryDirectory() as folder:
        measure(settings, Path(folder))


if __name__ == "__main__":
    core.run_script(main)

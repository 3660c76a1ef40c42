"""The cache of tokenized data."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from loaders.encode.examples import Reading
from loaders.read.source import Source
from loaders.tokenizing import CachedSource
from tests.helpers import BYTES, ROOT, small_tokenizer, write_jsonl
from tests.loaders.helpers import ROWS, TOKENIZER, spans_of
from tests.processes import forked


def cached(source, **reading):
    return CachedSource(source, BYTES, Reading(**reading), Path("cache"))


def test_the_cache_follows_content_and_template_and_not_place():
    write_jsonl("a.jsonl", ROWS)
    first = cached(Source("a.jsonl")).parts[0].span.path
    shutil.move("a.jsonl", "moved.jsonl")
    assert cached(Source("moved.jsonl")).parts[0].span.path == first
    assert cached(Source("moved.jsonl", template="> {text}")).parts[0].span.path != first


BUILDER = f"""
import os, sys, time; sys.path.insert(0, {str(ROOT)!r})
from pathlib import Path
from loaders.read.cache import build_once
def build(folder):
    (folder / "half").touch()
    print("building", flush=True)
    os._exit(9) if sys.argv[1] == "die" else time.sleep(1)
    (folder / "rest").touch()
print(len(list(build_once(Path("cache"), ["key"], build).iterdir())))
"""


def test_after_a_killed_builder_one_of_several_processes_builds_and_all_get_it_whole():
    assert forked([sys.executable, "-c", BUILDER, "die"], ok=False).returncode == 9
    with ThreadPoolExecutor(2) as threads:
        racers = list(threads.map(forked, [[sys.executable, "-c", BUILDER, "live"]] * 2))
    assert sorted(racer.stdout for racer in racers) == ["2\n", "building\n2\n"]
    assert not list(Path("cache").glob("*.tmp"))


def test_the_cache_is_built_once_and_again_when_the_text_or_tokenizer_changes(text):
    def built(tokenizer):
        return spans_of(text, tokenizer)[0][0].path

    first = built(TOKENIZER)
    written = first.stat().st_mtime_ns
    assert (built(TOKENIZER), first.stat().st_mtime_ns) == (first, written)
    assert built(small_tokenizer(".")) != first
    text.write_text(text.read_text("utf-8").replace("cat", "cot"), "utf-8")
    assert built(TOKENIZER) != first

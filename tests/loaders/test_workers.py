"""Tokenizing in several processes."""

import signal
import subprocess
import sys

import pytest
from filelock import FileLock

import core
from loaders.encode import workers
from tests.helpers import ROOT, write_jsonl
from tests.loaders.helpers import cached, chats


def test_workers_give_what_one_process_gives_and_report_a_bad_row_by_its_line(monkeypatch):
    write_jsonl("a.jsonl", chats(500))
    parts = []
    for count in (1, 3):
        monkeypatch.setattr(workers, "count_workers", lambda count=count: count)
        parts += cached("a.jsonl", max_tokens=100, min_chars=count).parts
    assert (parts[0].digest, parts[0].report) == (parts[1].digest, parts[1].report)
    write_jsonl("b.jsonl", [*chats(300), {"input_ids": [999]}, *chats(9)])
    with pytest.raises(core.UserError, match=r"b\.jsonl, line 301"):
        cached("b.jsonl")


KILLED = f"""
import os, sys; sys.path.insert(0, {str(ROOT)!r})
from pathlib import Path
import core
from loaders import tokenizing
from loaders.encode import bpe, workers
from loaders.read import source
workers.count_workers = lambda: 2
tokenizing.PartWriter.write = lambda _, batch, seen=[]: seen.append(0) or len(seen) < 2 or os.kill(os.getpid(), 9)
tokenizer = core.Tokenizer(bpe.train_bpe([], 259), eos_id=0)
tokenizing.CachedSource(source.Source("a.jsonl"), tokenizer, tokenizing.Reading(), Path("cache"))
"""


def test_no_worker_outlives_a_killed_parent_with_the_caches_lock():
    write_jsonl("a.jsonl", chats(900))
    done = subprocess.run([sys.executable, "-c", KILLED], capture_output=True, timeout=120)  # waits for all writers
    assert (done.returncode, done.stderr) == (-signal.SIGKILL, b"")
    with FileLock("cache/lock", timeout=20):
        pass

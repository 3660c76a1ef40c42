"""The short cuts for much data give what the plain way gives: chats on all cores, huge rows, samples and streams."""

import json
import random
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import pytest
import tokenizers
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

import core
import sft
from interop.tokenizer_files import load_tokenizer
from loaders import bpe, encoders, tokenizing, workers
from loaders.bpe import train_bpe
from loaders.encoders import WordCache, encode_in_pieces
from loaders.source import Source
from tests.helpers import CPU, ROOT, SCRIPTS, TINY, assert_same_weights, load, prose, write_jsonl
from tests.mock_hub import mock_hub, write_repository
from tests.processes import forked
from tests.test_shapes import cached, reply, user

CHINESE = "".join(random.Random(0).choices("天地人山水火木金土日月", k=6000))
OURS = core.Tokenizer(train_bpe([prose(80), SCRIPTS * 9, CHINESE[:900], "a  b   c\n\n d 12 's" * 9], 450), eos_id=0)


def variant(change):
    backend = replace(OURS).backend
    change(backend)
    return core.Tokenizer(backend.to_str())


def with_pre_tokenizer(**options):
    return variant(lambda backend: setattr(backend, "pre_tokenizer", tokenizers.pre_tokenizers.ByteLevel(**options)))


TOKENIZERS = {
    "ours": OURS,
    "GPT-2's rule": with_pre_tokenizer(add_prefix_space=False),
    "no rule": with_pre_tokenizer(add_prefix_space=False, use_regex=False),
    "a token that strips": variant(lambda backend: backend.add_tokens([tokenizers.AddedToken("cat", rstrip=True)])),
    "a token of two words": variant(lambda backend: backend.add_tokens(["the cat"])),
    "SentencePiece": load_tokenizer(str(ROOT / "tests/checkpoints/model_args/tokenizer.model")),
}
CACHES = {name: WordCache(tokenizer.backend, tokenizer) for name, tokenizer in TOKENIZERS.items()}
PIECES = ["the", "cat", "the cat", " ", " ", "  ", "\n", "\t", "'s", "12", ".", "\u0301", "天", "\xa0", "\x1c", "😀"]


@pytest.mark.parametrize("name", TOKENIZERS)
@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_remembered_words_give_the_tokenizers_own_ids(name, text):
    assert CACHES[name].encode(text) == TOKENIZERS[name].encode([text])[0]
    assert (len(CACHES[name].words("a b")) == 2) == (name in ("ours", "GPT-2's rule"))


@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.parametrize("text", [prose(300), CHINESE, SCRIPTS * 99], ids=["prose", "Chinese", "scripts"])
def test_a_huge_text_in_pieces_gives_the_tokenizers_own_ids(name, text, monkeypatch):
    monkeypatch.setattr(encoders, "PIECE_CHARS", 1000)
    pieces = list(encode_in_pieces(TOKENIZERS[name].backend, text))
    assert len(pieces) > 4
    assert list(chain(*pieces)) == TOKENIZERS[name].encode([text])[0]


def test_cutting_a_huge_text_trains_the_same_tokenizer_and_an_endless_word_is_cut(monkeypatch):
    text = prose(99) + SCRIPTS * 20 + "天地，人山。12" * 99
    whole = train_bpe([text], 400)
    monkeypatch.setattr(bpe, "PIECE_CHARS", 7)
    assert train_bpe([text], 400) == whole
    longest = max(map(len, json.loads(train_bpe(["天地" * 3000], 400))["model"]["vocab"]))
    assert longest == 32 * 3


def chats(count):
    return [
        {"messages": [user(f"{n}?"), reply(prose(1, n)), user("And?"), reply(f"task {9 * n // count}")]}
        for n in range(count)
    ]


def test_workers_give_what_one_process_gives_and_report_a_bad_row_by_its_line(monkeypatch):
    write_jsonl("a.jsonl", chats(500))
    parts = []
    for count in (1, 3):
        monkeypatch.setattr(workers, "_count_workers", lambda count=count: count)
        parts += cached("a.jsonl", max_tokens=100, min_chars=count).parts
    assert (parts[0].digest, parts[0].account) == (parts[1].digest, parts[1].account)
    write_jsonl("b.jsonl", [*chats(300), {"input_ids": [999]}, *chats(9)])
    with pytest.raises(core.UserError, match=r"b\.jsonl, line 301"):
        cached("b.jsonl")


KILLED = f"""
import os, sys; sys.path.insert(0, {str(ROOT)!r})
from pathlib import Path
import core
from loaders import bpe, source, tokenizing, workers
workers._count_workers = lambda: 2
tokenizing._PartWriter.write = lambda _, batch, seen=[]: seen.append(0) or len(seen) < 2 or os.kill(os.getpid(), 9)
tokenizer = core.Tokenizer(bpe.train_bpe([], 259), eos_id=0)
tokenizing.CachedSource(source.Source("a.jsonl"), tokenizer, tokenizing.Reading(), Path("cache"))
"""


def test_no_worker_outlives_a_killed_parent_with_the_caches_lock():
    write_jsonl("a.jsonl", chats(900))
    done = subprocess.run([sys.executable, "-c", KILLED], capture_output=True, timeout=120)  # waits for all writers
    assert (done.returncode, done.stderr) == (-signal.SIGKILL, b"")
    with FileLock("cache/lock", timeout=20):
        pass


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_small_budget_takes_an_even_sample_and_a_larger_one_goes_on_from_it(base, kind, monkeypatch, capsys):
    def n_encoded(out):
        return sum(path.stat().st_size // 4 for path in Path(out).glob("cache/*/lengths"))

    monkeypatch.setattr(tokenizing, "_FIRST_PART_CHARS", 2000)
    data = write_jsonl("a.jsonl", chats(800))
    if kind == "parquet":
        data = write_repository(".", "d", {"train": chats(800)}) + "/d"
    run = partial(sft.main, base=base, data=data, seq_len=128, global_tokens=1024, schedule="constant", **CPU)
    run = partial(run, warmup_steps=0, sample_every=0, patience=0, val_docs=1)
    run(max_steps=1)
    assert "only an even sample is read" in capsys.readouterr().out
    assert n_encoded("out/sft") < 100
    run(max_steps=1, out="other")
    run(max_steps=20)  # too large a budget to begin with a sample
    assert n_encoded("out/sft") > 150
    run(max_steps=9, out="other")
    run(max_steps=20, out="other")
    assert_same_weights("out/sft/last.pt", "other/last.pt")


def test_the_samples_are_even_and_together_hold_each_row_once(monkeypatch):
    monkeypatch.setattr(tokenizing, "_FIRST_PART_CHARS", 20_000)
    whole = cached(write_jsonl("a.jsonl", chats(900)))
    got = tokenizing.CachedSource(whole.source, OURS, tokenizing.Reading(True), Path("cache"), may_sample=True)
    first = got.parts[0]
    tasks = Counter(OURS.decode(first.document(n).ids().tolist())[-1] for n in range(len(first.lengths)))
    assert len(first.lengths) < 100 and len(tasks) == 9 and max(tasks.values()) < 2 * min(tasks.values())
    parts = list(got.parts_from(0, lambda: True))
    assert sorted(chain(*(part.hashes for part in parts))) == sorted(whole.parts[0].hashes)


@given(st.lists(st.integers(0, 50), min_size=1, max_size=12), st.integers(0, 300))
def test_interleaving_goes_on_from_any_record_and_reads_at_most_a_turn_again(sizes, n_read):
    fetched = []

    def reader(number, first):
        for row in range(first, sizes[number]):
            fetched.append((number, row))
            yield number, row

    interleave, lengths = partial(Source("a/b").interleave, [partial(reader, n) for n in range(len(sizes))]), {}
    whole, head = list(interleave(0, {})), list(islice(interleave(0, lengths), n_read))
    fetched.clear()
    assert head + list(interleave(len(head), lengths)) == whole
    assert len(set(fetched) & set(head)) < 16
    assert len(set(whole)) == sum(sizes)


SMALL_PARTS = f"""
import sys; sys.path.insert(0, {str(ROOT)!r})
import core, importlib, fsspec, loaders.hf_datasets, loaders.tokenizing
loaders.tokenizing._FIRST_PART_CHARS = 20_000
loaders.hf_datasets._RETRY_WAITS_S = (0,) * 5
core.run_script(importlib.import_module(sys.argv.pop(1)).main)
"""


def on_hub(env, recipe, ok=True, **flags):
    words = [f"--{name}={value}" for name, value in flags.items()]
    return forked([sys.executable, "-c", SMALL_PARTS, recipe, *words], env=env, ok=ok)


@pytest.fixture
def web():
    shards = {f"train-{n:02}": [{"text": prose(3, 99 * n + i), "url": "u"} for i in range(40)] for n in range(24)}
    return {
        "acme/web-v1.1": write_repository(
            "web", "sample-10BT", shards | {"test-0": [{"text": "HELD " * 9, "url": "u"}]}
        )
    }


def test_pretraining_streams_a_subset_through_failures_and_goes_on_from_where_it_stopped(web):
    Path("tokenizer.json").write_text(OURS.definition, "utf-8")
    flags = TINY | {
        "data": "acme/web-v1.1",
        "subset": "sample-10BT",
        "val_split": "test",
        "tokenizer": "tokenizer.json",
    }
    flags |= {"global_tokens": 8192, "schedule": "constant", "sample_every": 0, "lr": 1e-3}
    failures, fetched = [503, 429], []
    with mock_hub(
        web,
        failure=lambda path: path == "/api/datasets/acme/web-v1.1" and failures and failures.pop(),
        on_send=lambda f, n: n and fetched.append(f.stem),
    ) as env:
        done = on_hub(env, "pretrain", max_steps=1, **flags)
        assert "trying again" in done.stderr and not failures
        assert "train of the subset sample-10BT; validation: test" in done.stdout
        assert "unread columns: url" in done.stdout
        assert 0 < len({name for name in fetched if name.startswith("train")}) < 12
        on_hub(env, "pretrain", max_steps=5, **flags)
        finished = Counter(fetched)
        on_hub(env, "pretrain", max_steps=10, **flags)
        again = {name for name in Counter(fetched) - finished if name in finished and name.startswith("train")}
        assert len(again) <= 9 < len(finished) - 4  # the open shards, and one for the columns
        on_hub(env, "pretrain", max_steps=10, out="whole", **flags)
        refusal = on_hub(env, "pretrain", ok=False, **flags | {"subset": "sample-1BT"}).stderr
    assert_same_weights("out/last.pt", "whole/last.pt")
    assert "sample-10BT" in refusal and "--subset" in refusal


def test_a_subset_named_in_json_is_streamed_but_not_in_a_run_that_began_without(web, base):
    entry = {"path": "acme/web-v1.1", "subset": "sample-10BT"}
    flags = CPU | {"base": base, "global_tokens": 128, "seq_len": 128}
    fetched = set()
    with mock_hub(web, on_send=lambda file, n_bytes: n_bytes and fetched.add(file.stem)) as env:
        on_hub(env, "cpt", data=json.dumps([entry]), dry_run=True, max_steps=1, **flags)
        assert len(fetched) < 14
        on_hub(env, "cpt", data=json.dumps([entry | {"streaming": False}]), max_steps=1, **flags)
        older = load("out/cpt/last.pt")
        del older["resume"]["choices"]
        core.torch.save(older, "out/cpt/last.pt")
        assert "resuming at step 1" in on_hub(env, "cpt", data=json.dumps([entry]), max_steps=2, **flags).stdout
        fetched.clear()
        held = {"val_data": entry["path"], "subset": "sample-10BT", "val_split": "test", "cache_dir": "other"}
        on_hub(env | {"HF_HOME": "fresh"}, "cpt", data=write_jsonl("a.jsonl", chats(9)), dry_run=True, **flags | held)
        assert "test-0" in fetched and len(fetched) < 5
        scored = on_hub(env, "tools.evaluate", ckpt=base, data=entry["path"], subset="sample-10BT", split="test", **CPU)
    assert "perplexity" in scored.stdout

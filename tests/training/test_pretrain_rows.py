"""Pretraining on a mix, and cooldowns that change it."""

import json
import shutil
from collections import Counter
from fractions import Fraction
from pathlib import Path
from signal import SIGKILL, SIGTERM

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import core
import pretrain
from loaders.dealing import Dealer, deal
from runtime.batches import Loader
from tests.formats.test_stored_runs import restore
from tests.helpers import (
    TINY,
    assert_same_weights,
    column,
    documents,
    load,
    prepared,
    prose,
    read_log,
    resolved,
    train,
    write_jsonl,
)
from tests.loaders.document_files import write
from tests.loaders.test_hf_datasets import on_hub
from tests.mock_hub import mock_hub, write_repository
from tests.processes import Job, at, signalled
from tools import prepare

TRUNK = {"schedule": "constant", "vocab_size": 4096, "token_dtype": "uint16", "dropout": 0.0, "out": "trunk"}
OTHER_WORDS = "zebra quartz jinx vex fjord glyph nymph waltz sphinx"


@pytest.fixture
def numbered():
    """Three folders of token files. Every id occurs once, and its thousands tell the source."""
    for number, name in enumerate(("books", "web", "new")):
        Path("corpus", name).mkdir(parents=True)
        ids = np.arange(1000 * number, 1000 * number + 1000, dtype="<u2")
        ids[:961].tofile(f"corpus/{name}/train.bin")
        ids[961:].tofile(f"corpus/{name}/val.bin")


@pytest.fixture
def texts():
    write_jsonl("corpus/books/a.jsonl", documents(200))
    write_jsonl("corpus/web/a.jsonl", documents(400, words=OTHER_WORDS))


@pytest.fixture
def seen(monkeypatch):
    """The first id of each row that is trained on."""
    firsts = []
    plain = Loader.load

    def load_and_note(self, rows, start):
        batches = plain(self, rows, start)
        firsts.extend(first for batch in batches for first in batch.inputs[:, 0].tolist())
        return batches

    monkeypatch.setattr(Loader, "load", load_and_note)
    return firsts


@given(st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any), st.integers(0, 10**12))
def test_a_row_goes_to_the_source_whose_count_grows(weights, number):
    shares = [Fraction(weight, sum(weights)) for weight in weights]
    counts = deal(number, shares)
    source, own = Dealer(shares).place(number)
    assert own == counts[source]
    counts[source] += 1
    assert counts == deal(number + 1, shares)


def test_each_source_has_its_share_its_own_order_and_its_own_loss(numbered, seen):
    log = train("corpus", mix="books=3,web=1,new=0", max_steps=10, **TRUNK)
    mixed = seen.copy()
    assert Counter(first // 1000 for first in mixed) == {0: 60, 1: 20}
    seen.clear()
    alone = train("corpus/web", max_steps=3, **TRUNK | {"out": "alone"})
    assert [first for first in mixed if first >= 1000] == seen[:20]
    assert "val_loss/web" not in alone[-1]

    model = core.load_checkpoint("trunk").model
    ids = torch.arange(2961, 3000)
    losses = [
        model(row[None, :-1], row[None, 1:])[1].item() * (len(row) - 1) for row in (ids[:17], ids[16:33], ids[32:])
    ]
    books, web, new = (column(log, f"val_loss/{name}")[-1] for name in ("books", "web", "new"))
    assert new == pytest.approx(sum(losses) / 38, abs=1e-4)
    assert column(log, "val_loss")[-1] == pytest.approx(0.75 * books + 0.25 * web, abs=1e-4)


def test_a_cooldown_changes_the_mix_and_each_source_goes_on_where_it_stood(numbered, seen):
    train("corpus/books,corpus/web", mix="books=1,web=3", max_steps=4, **TRUNK)
    pretrain.main(resume_from="trunk", cooldown_steps=3, mix="books=3,web=1", out="second")
    everything = {"data": "corpus", "mix": "books=1,web=1,new=2"}
    pretrain.main(resume_from="second", cooldown_steps=4, out="third", **everything)
    stages = [Counter(first // 1000 for first in rows) for rows in (seen[:32], seen[32:56], seen[56:])]
    assert stages == [{0: 8, 1: 24}, {0: 18, 1: 6}, {0: 8, 1: 8, 2: 16}]

    mixed = seen.copy()
    for number, name in enumerate(("books", "web", "new")):
        own = [first for first in mixed if first // 1000 == number]
        seen.clear()
        train(f"corpus/{name}", max_steps=5, **TRUNK | {"out": name})
        assert own == seen[: len(own)]


def test_a_cooldown_keeps_the_optimizer(numbered):
    """The new source's share is too small for a row, so the two cooldowns must end alike."""
    train("corpus/books", max_steps=4, **TRUNK)
    pretrain.main(resume_from="trunk", cooldown_steps=3, out="plain")
    pretrain.main(resume_from="trunk", cooldown_steps=3, data="corpus", mix="books=9999,web=1")
    assert_same_weights("plain/last.pt", "out/last.pt")


def test_a_cooldown_on_new_text_keeps_the_tokenizer_and_resumes_on_any_ranks(texts):
    train("corpus/books", max_steps=4, **TRUNK | {"vocab_size": 300, "bpe_dropout": 0.1, "short_rows": True})
    flags = {"resume_from": "trunk", "cooldown_steps": 6, "data": "corpus", "mix": "books=1,web=2"}
    pretrain.main(out="whole", **flags)
    assert load("whole/last.pt")["tokenizer"] == load("trunk/last.pt")["tokenizer"]

    Job("pretrain", 1, at("stepping", 1, signalled(SIGKILL)), **flags).wait(-SIGKILL)
    Job("pretrain", 2, at("stepping", 2, signalled(SIGTERM)), **flags).wait(143)
    with pytest.raises(core.UserError, match="a run with --mix=books=1,web=2"):
        pretrain.main(**flags | {"mix": "books=2,web=1"})
    pretrain.main(out="out")
    assert_same_weights("whole/last.pt", "out/last.pt", 1e-4)
    assert column(read_log(), "train_loss") == pytest.approx(column(read_log("whole"), "train_loss"), abs=1e-4)


@pytest.mark.parametrize("has_val_files", [True, False])
def test_a_cooldown_says_if_its_trunk_may_have_trained_on_what_it_holds_out(numbered, capsys, has_val_files):
    for path in [] if has_val_files else Path("corpus").glob("*/val.bin"):
        path.unlink()
    train("corpus/books,corpus/web", max_steps=1, **TRUNK)
    pretrain.main(resume_from="trunk", cooldown_steps=1, data="corpus", mix="books=1,web=1,new=1")
    assert ("what is now held out of books, web, so" in capsys.readouterr().err) != has_val_files


@pytest.mark.parametrize(
    "flags",
    [
        {"mix": "books=1"},
        {"data": "corpus/"},
        {"data": "corpus/books,corpus/web,new.jsonl", "mix": "books=1,web=1,new=1"},
    ],
)
def test_a_source_that_a_cooldown_keeps_holds_out_the_same_text(flags, capsys):
    for seed, (name, length) in enumerate((("books", 300), ("web", 1500))):
        write(f"corpus/{name}/a.txt", prose(length, seed))
    write_jsonl("new.jsonl", documents(50, 3))
    write_jsonl("held.jsonl", documents(9, 4))
    train("corpus", mix="books=1,web=1", val_data="held.jsonl", max_steps=1, **TRUNK | {"vocab_size": 300})
    pretrain.main(resume_from="trunk", cooldown_steps=1, **flags)
    before, after = (load(f"{out}/last.pt")["resume"]["choices"]["mix"]["held_out"] for out in ("trunk", "out"))
    assert (before["books"], before["val_data"]) == (after["books"], after["val_data"])
    assert "no test" not in capsys.readouterr().err


def test_token_files_join_a_cooldown_only_with_the_trunks_tokenizer(texts):
    train("corpus/books", split="all", max_steps=1, **TRUNK | {"vocab_size": 300})
    flags = {"resume_from": "trunk", "cooldown_steps": 1, "data": "made"}
    prepare.main(data="corpus/web", out="made", vocab_size=280)
    with pytest.raises(core.UserError, match=r"tools\.prepare --tokenizer=trunk/last\.pt"):
        pretrain.main(**flags)
    prepare.main(data="corpus/web", out="made", tokenizer="trunk/last.pt", overwrite=True)
    pretrain.main(**flags)
    assert (load()["step"], resolved("out")["split"]) == (2, "")


def test_a_resumed_run_tokenizes_nothing_again(texts):
    train("corpus", mix="books=1,web=1", max_steps=1, vocab_size=300)
    before = sorted(Path("out/cache").iterdir())
    pretrain.main(out="out", max_steps=2)
    assert sorted(Path("out/cache").iterdir()) == before


def test_only_a_cooldown_that_asks_for_it_may_change_the_data(texts):
    train("corpus", mix="books=1,web=1", max_steps=2, **TRUNK | {"vocab_size": 300})
    with pytest.raises(core.UserError, match="change it in a cooldown"):
        pretrain.main(out="trunk", max_steps=4, mix="books=2,web=1")
    write_jsonl("corpus/web/b.jsonl", documents(9, 5))
    with pytest.raises(core.UserError, match="differs in data"):
        pretrain.main(resume_from="trunk", cooldown_steps=2)


def test_best_pt_is_scored_again_under_a_cooldowns_weights(texts, capsys):
    train("corpus", mix="books=9,web=1", max_steps=20, **TRUNK | {"vocab_size": 300})
    books, web = (column(read_log("trunk"), f"val_loss/{name}")[-1] for name in ("books", "web"))
    pretrain.main(resume_from="trunk", cooldown_steps=2, mix="books=1,web=1")
    again = capsys.readouterr().out.partition("best.pt, of step 20, now has val_loss ")[2]
    assert float(again[:6]) == pytest.approx((books + web) / 2, abs=2e-4)


def test_a_stored_run_cools_down_on_a_new_mix(texts):
    restore("fc95afd/pretrain")
    step = load()["step"]
    flags = {"resume_from": "out", "cooldown_steps": 2, "out": "cool"}
    pretrain.main(data="story.txt,corpus/web", mix="story=1,web=1", **flags)
    pretrain.main(out="cool", max_steps=step + 3)
    assert column(read_log("cool"), "val_loss/web") and load("cool/last.pt")["step"] == step + 3


def test_the_tokenizer_is_trained_on_each_source_by_its_weight():
    for name, words in (("books", "baba bob babble bib"), ("web", OTHER_WORDS)):
        write_jsonl(f"corpus/{name}/a.jsonl", documents(2500, words=words))

    def has_tokens(mix):
        train("corpus", mix=mix, vocab_size=270, max_steps=1, overwrite=True)
        vocabulary = json.loads(load()["tokenizer"]["definition"])["model"]["vocab"]
        return "Ġb" in vocabulary, "ph" in vocabulary

    assert [has_tokens(mix) for mix in ("books=99,web=1", "books=1,web=99")] == [(True, False), (False, True)]


def test_text_and_token_files_do_not_train_on_what_the_other_holds_out(capsys):
    passages = {name: prose(20, seed).replace("\n\n", " ") for seed, name in enumerate(("tokens", "text"))}
    for seed, (name, other) in enumerate((("tokens", "text"), ("text", "tokens"))):
        write_jsonl(f"{name}/train.jsonl", [*documents(50, seed, words=OTHER_WORDS), {"text": passages[other]}])
        write_jsonl(f"{name}/val.jsonl", [{"text": passages[name]}])
    prepare.main(data="tokens", out="made", vocab_size=280)
    tokenizer = core.Tokenizer.from_file(Path("made/tokenizer.json"))
    for allow_overlap in (False, True):
        rows = mixed_rows("made,text", mix="made=1,text=1", allow_overlap=allow_overlap)
        for source in rows._sources:
            text = "".join(tokenizer.decode(source[number].inputs.tolist()) for number in range(len(source)))
            assert ("bird" in text) == allow_overlap


def mixed_rows(data, **flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("training.pretrain_rows.validate_mix", lambda run, _: run.evaluate(None))
        return prepared(data, **TINY | {"bpe_dropout": 0, "dropout": 0, "out": "unused"} | flags)[1]


def test_val_data_or_best_on_picks_best_pt_in_a_mix(texts):
    write_jsonl("held.jsonl", documents(9, 7))
    for flags, name in (({"val_data": "held.jsonl"}, "val_data"), ({"best_on": "web"}, "web")):
        log = train("corpus", mix="books=1,web=1", vocab_size=300, max_steps=2, overwrite=True, **flags)
        assert column(log, "val_loss") == column(log, f"val_loss/{name}") != column(log, "val_loss/books")


def test_token_files_validate_a_mix_and_are_cut_out_of_it(numbered, seen):
    Path("held").mkdir()
    np.arange(1100, 1500, dtype="<u2").tofile("held/a.bin")
    log = train("corpus", mix="books=1,web=1", val_data="held", max_steps=12, **TRUNK)
    assert column(log, "val_loss") == column(log, "val_loss/val_data")
    assert [first for first in seen if first >= 1500] and not [first for first in seen if 1100 <= first < 1500]


def test_a_stream_mixes_with_files_and_is_read_only_as_far_as_its_share_needs(texts):
    shards = {f"train-{n:02}": documents(120, n, words=OTHER_WORDS) for n in range(24)}
    flags = TINY | {"data": "corpus/books,acme/web", "vocab_size": 300, "schedule": "constant", "sample_every": 0}
    flags |= {"global_tokens": 2048, "mix": "books=2,web=1"}
    with mock_hub({"acme/web": write_repository("hub", "default", shards)}) as env:
        assert "+ documents" in on_hub(env, "pretrain", epochs=0.5, **flags).stdout
        shutil.copytree("out", "same")
        on_hub(env, "pretrain", max_steps=30, **flags)
        on_hub(env, "pretrain", max_steps=12, out="same", **flags)
        on_hub(env, "pretrain", max_steps=30, out="same", **flags)
    assert_same_weights("out/last.pt", "same/last.pt")
    assert column(read_log(), "val_loss/web")


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        ("corpus", {"mix": "book=1"}, "the sources are books, web"),
        ("corpus", {"mix": "books=1,books=2"}, "names a source twice"),
        ("corpus/books,empty.txt", {"mix": "books=1,empty=1"}, "nothing in empty.txt can be trained on"),
        ("corpus/books,acme/web", {}, "give --mix"),
        ("corpus/books,ids", {"mix": "books=1,ids=1"}, "give the --tokenizer that it was made with"),
        ("corpus", {"mix": "books=1,web=1", "best_on": "val_data"}, "--best_on names 'val_data'"),
    ],
)
def test_mistakes_in_a_mix_are_explained(texts, data, flags, message):
    Path("empty.txt").touch()
    Path("ids").mkdir()
    np.arange(999, dtype="<u2").tofile("ids/train.bin")
    with pytest.raises(core.UserError, match=message):
        train(data, vocab_size=300, **flags)

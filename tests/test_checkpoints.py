"""Resuming, and never harming what is already saved."""

import math
import resource
import shutil
import signal
import subprocess
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import core
from tests.helpers import TINY, Payload, assert_same_weights, column, command, load, read_log, train, untimed
from tests.processes import Job

BUSY = {"max_steps": 20, "dropout": 0.1, "batch_size": 2, "eval_every": 5}  # an epoch is 9 steps


def contents(folder="out"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def at_step(monkeypatch):
    """Maps a step to what happens, once, just before it."""
    events, plain = {}, core.Run.train_step

    def train_step(self):
        events.pop(self.step + 1, lambda _: None)(self)
        plain(self)

    monkeypatch.setattr(core.Run, "train_step", train_step)
    return events


def stop(_):
    signal.raise_signal(signal.SIGTERM)


def crash(_):
    raise ConnectionError


@pytest.mark.parametrize("flags", [{}, {"optimizer": "adamw", "tie_embeddings": True}, {"dtype": "float16"}])
def test_7_6_and_7_steps_equal_20_bit_for_bit(tokens, at_step, flags):
    whole = train(tokens, out="whole", **BUSY, **flags)
    at_step |= {7: stop, 13: stop}
    for step in (7, 13):
        with pytest.raises(core.UserError, match=f"saved at step {step}"):
            train(tokens, **BUSY, **flags)
    assert untimed(train(tokens, **BUSY, **flags)) == untimed(whole)
    assert_same_weights("whole/last.pt", "out/last.pt")
    assert_same_weights("whole/best.pt", "out/best.pt")


@pytest.mark.parametrize("save_every", [4, 0])
def test_a_crash_repeats_no_row_of_the_log(tokens, at_step, save_every):
    whole = train(tokens, out="whole", **BUSY)
    at_step[11] = crash
    with pytest.raises(ConnectionError):
        train(tokens, save_every=save_every, **BUSY)
    assert untimed(train(tokens, **BUSY)) == untimed(whole)


def test_a_signal_to_torchrun_saves_and_the_same_command_ends_as_if_whole(tokens):
    flags, ranks = TINY | BUSY | {"data": tokens, "vocab_size": 64, "max_steps": 50, "global_tokens": 96}, 3
    Job("pretrain", ranks, out="whole", **flags).wait()
    arguments = command("pretrain.py", ranks, **flags)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step 3/"))
        process.send_signal(signal.SIGTERM)
        assert "Run the same command to resume" in process.communicate(timeout=60)[1]
    assert process.returncode != 0
    assert 3 <= load()["step"] < 50
    Job("pretrain", ranks, **flags).wait()
    assert_same_weights("whole/last.pt", "out/last.pt")
    assert untimed(read_log()) == untimed(read_log("whole"))


def test_a_finished_run_says_so_and_a_larger_budget_goes_on(tokens, capsys):
    train(tokens, max_steps=4, schedule="constant")
    before = contents()
    train(tokens, max_steps=4, schedule="constant")
    assert "is finished" in capsys.readouterr().out
    assert contents() == before
    train(tokens, max_steps=8, schedule="constant")
    train(tokens, max_steps=8, schedule="constant", out="whole")
    assert_same_weights("whole/last.pt", "out/last.pt")


@pytest.mark.parametrize(
    "change", [{"n_layer": 1}, {"seed": 1}, {"seq_len": 8}, {"optimizer": "adamw"}, {"data": None}]
)
def test_a_different_run_is_refused_by_name_until_overwrite(tokens, change):
    train(tokens, max_steps=2, keep_every=2)
    before, flags = contents(), {} if "data" in change else change
    if "data" in change:
        np.fromfile(tokens / "train.bin", "<u2")[::-1].tofile(tokens / "train.bin")
    with pytest.raises(core.UserError, match=f"differs in {next(iter(change))}.*--overwrite"):
        train(tokens, max_steps=4, **flags)
    assert contents() == before
    assert len(train(tokens, max_steps=1, overwrite=True, **flags)) == 1
    assert sorted(path.name for path in Path("out").glob("*.pt")) == ["best.pt", "last.pt"]


def test_resume_order_is_out_then_resume_from_then_kaggle(tokens, monkeypatch, capsys):
    monkeypatch.setattr(core, "KAGGLE_INPUT", Path("kaggle"))
    train(tokens, max_steps=9, seed=1, out="other")
    for out, steps in (("near", 1), ("far", 2), ("named", 3)):
        train(tokens, max_steps=steps, out=out)
    for out in ("other", "near", "far"):
        shutil.move(out, f"kaggle/{out}/out")
    before, moved = contents("named") | contents("kaggle"), shutil.move(tokens, "moved")
    for flags, source in (
        ({"out": "a", "max_steps": 4}, "step 2 from kaggle/far/out/last.pt"),
        ({"out": "b", "max_steps": 4, "resume_from": "named"}, "step 3 from named/last.pt"),
        ({"out": "b", "max_steps": 5, "resume_from": "named"}, "step 4 from b/last.pt"),
    ):
        assert column(train(moved, **flags), "iter") == list(range(1, flags["max_steps"] + 1))
        assert source in capsys.readouterr().out
    assert contents("named") | contents("kaggle") == before


def test_a_base_gives_its_weights_shape_and_tokenizer_and_one_modest_rate(text, capsys):
    import pretrain

    first = train(text, max_steps=20)
    pretrain.main(data=text, base="out", out="more", max_steps=1, device="cpu")
    assert "lr 0.0001: embedding 0.0001, norms 0.0001, muon 0.0001, head 0.0001" in capsys.readouterr().out
    assert column(read_log("more"), "val_loss") == pytest.approx(column(first, "val_loss"), abs=0.05)
    assert load("more/best.pt")["tokenizer"] == load()["tokenizer"]
    with pytest.raises(core.UserError, match="--n_layer differs"):
        train(text, base="out", out="third", n_layer=3)
    with pytest.raises(core.UserError, match="--base lies in --out"):
        train(text, base="out/best.pt", overwrite=True)


@pytest.mark.parametrize("setting", ["base", "resume_from"])
def test_a_misspelt_path_never_trains_from_scratch(tokens, setting):
    with pytest.raises(core.UserError, match="otu"):
        train(tokens, **{setting: "./otu/last.pt"})
    assert not Path("out").exists()


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
def test_a_damaged_checkpoint_stops_the_run(tokens, damage):
    train(tokens, max_steps=2)
    content = bytearray(Path("out/last.pt").read_bytes())
    content[content.index(load()["model"]["lm_head.weight"].numpy().tobytes())] ^= 1
    Path("out/last.pt").write_bytes({"cut": content[:9000], "flipped": content, "empty": b""}[damage])
    before = contents()
    with pytest.raises(core.UserError, match=r"last\.pt is damaged"):
        train(tokens, max_steps=4)
    assert contents() == before


def test_losses_on_other_validation_rows_do_not_compete_for_best_pt(tokens, capsys):
    train(tokens, max_steps=20)
    np.random.default_rng(0).integers(64, size=99).astype("<u2").tofile(tokens / "val.bin")
    train(tokens, max_steps=21)
    assert "best.pt is chosen afresh" in capsys.readouterr().err
    assert load("out/best.pt")["step"] == 21


def test_a_lost_last_pt_does_not_cost_a_better_best_pt(tokens, capsys):
    train(tokens, max_steps=20)
    Path("out/last.pt").unlink()
    train(tokens, max_steps=2)
    assert "starts again" in capsys.readouterr().err
    assert load("out/best.pt")["step"] == 20


def test_a_full_disk_leaves_the_previous_checkpoint(tokens):
    train(tokens, max_steps=2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path("out/last.pt").stat().st_size // 2 + 20_000, limits[1]))
    try:
        with pytest.raises(core.UserError, match=r"cannot write out/last\.pt"):
            train(tokens, max_steps=4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (load()["step"], list(Path("out").glob("*.tmp"))) == (2, [])
    assert len(train(tokens, max_steps=4)) == 4


def test_an_unwritable_out_is_found_before_step_1(tokens, at_step):
    at_step[1] = crash
    with pytest.raises(core.UserError, match="cannot write"):
        train(tokens, out=tokens / "val.bin" / "out")


@pytest.mark.parametrize("save_every", [2, 0])
def test_weights_that_are_not_finite_never_replace_a_checkpoint(tokens, at_step, save_every):
    train(tokens, max_steps=2)
    before = {path: content for path, content in contents().items() if path.suffix == ".pt"}
    at_step[3] = lambda training: training.model.norm.weight.data.fill_(math.nan)
    with pytest.raises(core.UserError, match=r"finite.*lower --lr"):
        train(tokens, max_steps=30, eval_every=1, save_every=save_every)
    assert before.items() <= contents().items()


@pytest.mark.parametrize("content", [Payload(), [1, 2], {"stockpot_format": 99}, b"text"])
def test_a_file_that_is_not_our_checkpoint_is_refused_and_never_executed(content):
    Path("x.pt").write_bytes(content) if isinstance(content, bytes) else torch.save(content, "x.pt")
    with pytest.raises(core.UserError, match=r"x\.pt (is .*not a|was written by a newer)"):
        core.load_checkpoint("x.pt")
    assert not Path("ran").exists()


@pytest.mark.parametrize("overwrite", [False, True])
def test_another_programs_checkpoint_in_out_is_never_replaced(tokens, overwrite):
    Path("out").mkdir()
    torch.save({"model": {}}, "out/best.pt")
    with pytest.raises(core.UserError, match=r"--base=out/best\.pt and another --out"):
        train(tokens, overwrite=overwrite)
    assert list(contents()) == [Path("out/best.pt")]


def test_the_loaded_file_is_not_kept_beside_the_live_model(tokens, at_step, monkeypatch):
    train(tokens, max_steps=2)
    loaded, plain = [], torch.load

    def watched(*arguments, **options):
        saved = plain(*arguments, **options)
        loaded.extend(map(weakref.ref, saved["model"].values()))
        return saved

    monkeypatch.setattr(torch, "load", watched)
    kept = []
    at_step[3] = lambda _: kept.append((any(ref() is not None for ref in loaded), "out/last.pt" in mapped_files()))
    train(tokens, max_steps=3)
    assert loaded
    assert kept == [(False, False)]


def mapped_files():
    return "".join(path.read_text() for path in Path("/proc/self").glob("maps"))

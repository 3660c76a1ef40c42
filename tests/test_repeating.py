"""Settings from a file, going on with `out` alone, and cooldowns."""

import importlib
import json
import shutil
from pathlib import Path

import pytest

import core
import cpt
import pretrain
from loaders import plan
from tests.helpers import (
    CPU,
    TINY,
    assert_same_weights,
    column,
    edit_json,
    hf_folder,
    load,
    prose,
    read_log,
    train,
    untimed,
    write_jsonl,
)
from tests.processes import Job

TRUNK = {"schedule": "constant", "lr": 0.01}


@pytest.mark.parametrize("recipe", ["pretrain", "cpt", "sft", "finetune_mix"])
def test_a_runs_settings_json_repeats_it_and_out_alone_goes_on(recipe, base, text, capsys):
    pairs = write_jsonl("a.jsonl", [{"prompt": f"the cat {n}", "response": prose(1, n)[:20]} for n in range(40)])
    own = TINY | {"data": text, "vocab_size": 300} if recipe == "pretrain" else CPU | {"data": pairs, "base": base}
    flags, main = own | {"lr": 2e-3, "seed": 5, "sample_every": 0}, importlib.import_module(recipe).main
    flags |= {"schedule": "constant", "warmup_steps": 1, "log_every": 1, "eval_tokens": 128}
    main(out="first", max_steps=4, **flags)
    main(config="first/settings.json", out="again")
    assert untimed(read_log("again")) == untimed(read_log("first"))
    assert_same_weights("first/last.pt", "again/last.pt")

    main(out="whole", max_steps=6, **flags)
    capsys.readouterr()
    main(out="first", max_steps=6)
    assert "changed   max_steps (was 4, now 6)\n" in capsys.readouterr().out
    assert_same_weights("whole/last.pt", "first/last.pt")


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.toml", '# café\r\nmax-steps = 3\r\nlr = 0.5\r\nprime = false\r\ndata = ["tokens/train.bin"]', "utf-8-sig"),
        ("a.toml", 'max_steps = 3\nlr = 0.5\nprime = false\ndata = "tokens"\nsample_prompts = ["é", "b"]', "utf-16"),
        ("a.JSON", '{"max_steps": 3e0, "lr": 0.5, "prime": false, "data": "tokens", "min_lr": null}', "utf-8-sig"),
    ],
)
def test_flags_override_a_file(tokens, name, content, encoding):
    Path(name).write_bytes(content.encode(encoding))
    pretrain.main(config=name, lr=0.01, vocab_size=64, **TINY)
    used = json.loads(Path("out/settings.json").read_text())
    assert (used["max_steps"], used["lr"], used["prime"], len(read_log())) == (3, 0.01, False, 3)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", "max_step = 3", "in a.toml, there is no setting --max_step: did you mean --max_steps"),
        ("a.toml", "lr = 'fast'", "in a.toml, --lr must be a number"),
        ("a.toml", "[optimizer]\nlr = 1", "optimizer is no plain setting"),
        ("a.toml", "data = books/", r"not valid TOML \(.*line 1"),
        ("a.yaml", "lr: 1", "not valid TOML"),
        ("a.json", "[1]", "holds no settings"),
        ("a.toml", "\n", "holds no settings"),
        ("b.json", None, "there is no file --config=b.json"),
    ],
)
def test_a_mistake_in_the_file_is_named(name, content, message):
    if content:
        Path(name).write_text(content)
    with pytest.raises(core.UserError, match=message):
        pretrain.main(config=name)


def test_a_flag_that_changes_a_repeated_run_also_changes_the_defaults_that_follow_from_it(tokens):
    flags = CPU | {"data": tokens, "vocab_size": 64, "n_layer": 1, "seq_len": 16, "max_steps": 2}
    pretrain.main(out="narrow", n_embd=32, **flags)
    pretrain.main(out="wide", n_embd=64, **flags)
    pretrain.main(config="narrow/settings.json", n_embd=64, out="out")
    assert_same_weights("wide/last.pt", "out/last.pt")

    edit_json("narrow/settings.json", lr=0.123)
    pretrain.main(config="narrow/settings.json", out="edited", seed=2)
    assert column(read_log("edited"), "lr")[0] == 0.123


def test_a_resumed_run_says_that_a_flag_was_left_out(base, text, capsys):
    flags = CPU | {"base": base, "data": text, "out": "out", "seq_len": 32, "global_tokens": 64, "eval_tokens": 64}
    cpt.main(max_steps=2, lr=8e-6, **flags)
    assert "changed" not in capsys.readouterr().out
    cpt.main(max_steps=3, **flags)
    assert "lr (was 8e-06, now 0.0001)" in capsys.readouterr().out


def test_out_alone_keeps_what_another_machine_would_choose_otherwise(text, monkeypatch, capsys):
    hf_folder("hf", "llama", max_position_embeddings=1024)
    cpt.main(base="hf", data=text, out="out", max_steps=1, export_hf=False, **CPU)
    monkeypatch.setattr(plan, "machine_of", lambda _: "cuda")
    cpt.main(out="out", max_steps=2)
    assert "changed   max_steps (was 1, now 2)\n" in capsys.readouterr().out


def test_out_alone_runs_no_code_that_the_folder_names_and_never_the_demo(tokens):
    train(tokens, max_steps=2, out="run")
    edit_json("run/settings.json", model="theirs.py")
    with pytest.raises(core.UserError, match=r"was given --model=theirs\.py: if you trust it, give it again"):
        pretrain.main(out="run", max_steps=3)
    Path("run/settings.json").unlink()
    with pytest.raises(core.UserError, match="its data is unknown: repeat its whole command"):
        pretrain.main(out="run", max_steps=3)


def test_a_command_that_trains_nothing_leaves_the_record_of_the_run(tokens):
    train(tokens, max_steps=2, lr=0.001)
    record = Path("out/settings.json").read_bytes()
    pretrain.main(config="out/settings.json", lr=0.01)
    assert Path("out/settings.json").read_bytes() == record


def test_edited_constants_still_apply_to_a_run_that_finds_its_own_data(tokens, monkeypatch):
    tokens.rename("data")
    for steps in (2, 3):
        monkeypatch.setattr(pretrain, "max_steps", steps)
        pretrain.main(vocab_size=64, **TINY)
        assert len(read_log()) == steps


def test_a_mistake_in_the_file_ends_every_rank():
    job = Job("pretrain", 2, config="nope.toml")
    job.wait(1)
    assert "Traceback" not in job.printed[1]


def test_only_rank_0_needs_the_folder(tokens):
    train(tokens, max_steps=2, out="a/out", **TRUNK)
    Path("b").mkdir()
    Job("pretrain", 2, nodes="ab", out="out", max_steps=4).wait()
    whole = column(train(tokens, max_steps=4, **TRUNK), "train_loss")
    assert column(read_log("a/out"), "train_loss") == pytest.approx(whole, abs=1e-4)


# Cooldowns ------------------------------------------------------------------------------------------------------------


def test_a_cooldown_from_a_snapshot_is_the_run_that_would_have_decayed_there(tokens):
    train(tokens, out="trunk", max_steps=12, keep_every=4, keep_optimizer=True, weight_decay=0.1, **TRUNK)
    before = {path.name: path.read_bytes() for path in Path("trunk").iterdir()}
    pretrain.main(resume_from="trunk/step_4.pt", cooldown_steps=4, out="branch")
    assert column(read_log("branch"), "lr") == pytest.approx([0.01] * 4 + [0.008, 0.006, 0.004, 0.002])
    assert load("branch/best.pt")["step"] == 8
    assert before == {path.name: path.read_bytes() for path in Path("trunk").iterdir()}

    train(tokens, max_steps=8, decay_fraction=5 / 8, lr=0.01, weight_decay=0.1)
    assert_same_weights("out/last.pt", "branch/last.pt", 1e-5)


def test_a_cooldown_starts_where_the_rate_stands_and_resumes(tokens, monkeypatch, capsys):
    train(tokens, out="trunk", max_steps=10, keep_every=6, keep_optimizer=True, lr=0.01, min_lr=0.001)
    branch = {"resume_from": "trunk/step_6.pt", "cooldown_steps": 5}
    pretrain.main(out="whole", **branch, keep_every=8)
    start, *rates = column(read_log("whole"), "lr")[5:]
    assert start < 0.01
    assert rates == pytest.approx([start - (start - 0.001) * n / 6 for n in range(1, 6)], rel=1e-4)

    for out, flags in (("same", branch), ("alone", {})):  # as if each had been stopped at step 8
        shutil.copytree("whole", out, ignore=shutil.ignore_patterns("*.pt"))
        shutil.copy("whole/step_8.pt", f"{out}/last.pt")
        pretrain.main(out=out, **flags)
        assert_same_weights("whole/last.pt", f"{out}/last.pt")

    pretrain.main(resume_from="whole", cooldown_steps=5, out="twice")  # a new one, as that has ended
    assert load("twice/last.pt")["step"] == 16


def test_a_cooldown_that_cannot_be_is_refused(tokens, capsys):
    train(tokens, max_steps=20, keep_every=10)
    for flags, message in [
        ({"resume_from": "out"}, "would write over the run in out"),
        ({"out": "out"}, "would write over the run in out"),
        ({"resume_from": "out/step_10.pt", "out": "b"}, "holds only weights: .* --keep_optimizer"),
        ({"data": tokens, "out": "b"}, "goes on from a saved run"),
    ]:
        with pytest.raises(core.UserError, match=message):
            pretrain.main(cooldown_steps=2, **flags)
    pretrain.main(cooldown_steps=2, resume_from="out", out="b")
    assert "near its floor already" in capsys.readouterr().err


def test_a_cooldown_ends_a_run_that_ran_out_of_patience_and_can_be_repeated_after_a_resume(tokens, monkeypatch):
    monkeypatch.setattr(core.Run, "evaluate", lambda run, _: {"val_loss": float(run.step)})
    assert len(train(tokens, out="trunk", max_steps=9, eval_every=1, patience=2, **TRUNK)) == 3
    pretrain.main(resume_from="trunk", cooldown_steps=4, out="first", keep_every=5, keep_optimizer=True)
    shutil.copy("first/step_5.pt", "first/last.pt")
    pretrain.main(out="first")
    pretrain.main(config="first/settings.json", out="again")
    assert load("again/last.pt")["step"] == 7
    assert_same_weights("first/last.pt", "again/last.pt")


def test_a_trunk_that_saves_while_the_cooldown_starts_is_noticed(tokens, monkeypatch):
    train(tokens, out="trunk", max_steps=4, keep_every=2, keep_optimizer=True, **TRUNK)
    Path("live").mkdir()
    shutil.copy("trunk/step_2.pt", "live/last.pt")
    plain = pretrain._cut_rows
    monkeypatch.setattr(pretrain, "_cut_rows", lambda *a: shutil.copy("trunk/last.pt", "live") and plain(*a))
    with pytest.raises(core.UserError, match="has just been saved again: retry"):
        train(tokens, resume_from="live", cooldown_steps=2, **TRUNK)
    assert len(train(tokens, resume_from="live", cooldown_steps=2, **TRUNK)) == 6


# The ending -----------------------------------------------------------------------------------------------------------


def test_a_budget_below_the_present_step_ends_in_an_evaluation_and_a_best_pt(tokens, capsys):
    train(tokens, max_steps=9, keep_every=6, keep_optimizer=True, out="trunk")
    Path("out").mkdir()
    shutil.copy("trunk/step_6.pt", "out/last.pt")
    assert train(tokens, max_steps=4)[-1]["val_loss"]
    assert load("out/best.pt")["step"] == 6
    train(tokens, max_steps=4)
    assert "is finished" in capsys.readouterr().out


def test_before_and_after_are_of_the_same_data(base, capsys):
    for name, seed in (("a", 1), ("b", 2)):
        write_jsonl(f"corpus/{name}/a.jsonl", [{"text": text} for text in prose(60, seed).split("\n\n")])
    flags = CPU | {"base": base, "data": "corpus", "seq_len": 32, "global_tokens": 64, "lr": 1e-12, "eval_every": 1}
    for steps, (replay, phrase, eval_tokens) in enumerate([("a", "mat", 64), ("b", "cat", 64), ("b", "cat", 32)], 1):
        Path("probes.csv").write_text(f"year,sentence,phrase\n2020,the cat sat on the mat,{phrase}\n")
        cpt.main(max_steps=2 * steps, replay_sources=replay, probes="probes.csv", eval_tokens=eval_tokens, **flags)
        before, table = capsys.readouterr().out.split("before     after\n")
        assert [float(line.split("(")[1][:-1]) for line in table.splitlines()[:6]] == [0] * 6  # no weight has moved
    assert "so `before` is step 5" in before

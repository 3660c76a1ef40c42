"""Settings from a file or a stored run, and those that a run derives."""

import dataclasses
import importlib
import json
from pathlib import Path

import pytest

import core
import cpt
import pretrain
from runtime.devices import CardsElsewhere
from tests.helpers import (
    CPU,
    TINY,
    assert_same_weights,
    column,
    edit_json,
    hf_folder,
    lively_model,
    load,
    prose,
    read_log,
    resolved,
    rows_with_targets,
    run_settings,
    train,
    untimed,
    write_jsonl,
)
from tests.processes import Job
from tests.runtime.helpers import TRUNK
from training import defaults


@pytest.mark.parametrize("recipe", ["pretrain", "cpt", "sft", "finetune_mix"])
def test_a_runs_settings_json_repeats_it_and_out_alone_resumes(recipe, base, text, capsys):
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
    monkeypatch.setattr(defaults, "planned_device", lambda _: CardsElsewhere("H100", 1))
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


def test_every_setting_without_a_value_is_named_before_anything_is_written():
    settings = run_settings(seq_len=128, lr=None)
    del settings.log_every
    with pytest.raises(core.UserError, match=r"no value: global_tokens, lr, log_every\."):
        core.Run(lively_model(), None, rows_with_targets([9]), settings)
    assert not Path("out").exists()


def test_a_recipe_that_leaves_eval_tokens_open_is_evaluated_and_sees_what_was_derived():
    rows, settings = rows_with_targets([9]), run_settings(seq_len=128, global_tokens=300, eval_tokens=None)
    with core.Run(lively_model(), None, rows, settings) as run:
        assert run.evaluate(rows)["val_loss"] > 0
    assert (settings.global_tokens, settings.batch_size, settings.compile) == (256, 2, False)
    with pytest.raises(dataclasses.FrozenInstanceError):
        run.config.lr = 1


def test_a_setting_that_changes_during_a_run_is_reported(capsys):
    settings = run_settings(seq_len=128, global_tokens=128, max_steps=3)
    with core.Run(lively_model(), None, rows_with_targets([9]), settings) as run:
        for _ in run:
            run.train_step()
            settings.lr, settings.eval_every = 0.5, 7  # the second is the recipe's own affair
    assert capsys.readouterr().err.count("changing lr has no effect") == 1


def test_a_recipe_with_rows_of_its_own_resumes_by_the_same_command_whatever_it_does_to_its_settings():
    for max_steps in (1, 2):
        settings = run_settings(out="own", seq_len=128, global_tokens=128, max_steps=max_steps)
        settings.grad_clip *= 2
        settings.label = "mine"
        with core.Run(lively_model(), None, rows_with_targets([9]), settings) as run:
            for _ in run:
                run.train_step()
    assert (load("own/last.pt")["step"], resolved("own")["grad_clip"]) == (2, 2.0)

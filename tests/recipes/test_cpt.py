"""cpt.py, end to end."""

import os
import shutil
from pathlib import Path

import pytest

import core
import cpt
from tests.helpers import CPU, column, hf_folder, read_log, resolved


def test_the_new_loss_falls_and_replay_forgets_less(base, corpus, capsys):
    flags = CPU | {"base": base, "data": corpus, "max_steps": 30, "lr": 5e-3, "replay_sources": "fineweb_edu_replay"}
    forgotten = []
    for weight in (0, 0.5):
        cpt.main(out=f"out{weight}", mix=f"news={1 - weight},fineweb_edu_replay={weight}", **flags)
        new, old, mean = (column(read_log(f"out{weight}"), f"val_loss{name}") for name in ("/new", "/replay", ""))
        assert new[-1] < new[0] - 0.5
        assert mean[-1] == pytest.approx((1 - weight) * new[-1] + weight * old[-1], abs=1e-5)
        assert f"{new[0]:.4f} {new[-1]:>9.4f}" in capsys.readouterr().out
        forgotten.append(old[-1] - old[0])
    assert forgotten[1] < forgotten[0] / 2
    assert (resolved("out0")["optimizer"], list(Path("out0").glob("step-*"))) == ("muon", [])


def test_a_bare_command_chains_from_out_best_pt_and_best_on_decides(base, corpus):
    shutil.copytree(base.parent, "out")
    cpt.main(data=corpus, best_on="news", **CPU)
    log = read_log("out/cpt")
    assert column(log, "val_loss") == column(log, "val_loss/news")
    assert (log[0]["iter"], resolved("out/cpt")["epochs"]) == ("0", 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"mode": "sft"}, r"run sft\.py"),
        ({"max_params": 1000}, "above --max_params"),
        ({"replay_sources": "wbe"}, "--replay_sources names 'wbe'"),
        ({"best_on": "wbe"}, "--best_on names 'wbe'"),
        ({"resume": "./otu/last.pt"}, "--resume_from: there is no"),
        ({"data": ""}, "--data"),
        ({"data": "corpus/nwes"}, "no file or folder"),
        ({"probes": "corpus/news/part-0.jsonl"}, "probes need the columns"),
    ],
)
def test_mistakes_are_refused_before_training(base, corpus, flags, message):
    with pytest.raises(core.UserError, match=message):
        cpt.main(**{"base": base, "data": corpus} | flags)
    assert not list(Path().rglob("*.pt"))


def test_a_dry_run_needs_no_weights_or_gpu_and_its_cache_serves_the_real_run(corpus, capsys):
    hf_folder("hf", "llama")
    os.rename("hf/model.safetensors", "weights")
    cpt.main(
        base="hf",
        data=corpus,
        mix="news=1,fineweb_edu_replay=1",
        tokens=1e5,
        dry_run=True,
        device="cuda",
        cache_dir="home",
    )
    printed = capsys.readouterr()
    assert printed.out.count("50.0%") + printed.out.count("49.9%") + printed.out.count("50.1%") == 2
    assert "news is repeated" in printed.err
    assert not Path("out").exists()
    os.rename("weights", "hf/model.safetensors")
    before = sorted(Path(shutil.move("home", "box")).iterdir())
    cpt.main(base="hf", data=shutil.move(corpus, "elsewhere"), max_steps=1, cache_dir="box", **CPU)
    assert sorted(Path("box").iterdir()) == before

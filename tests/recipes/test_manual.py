"""The manual's own commands and code, scaled down."""

import importlib
import json
import re
import shlex
import shutil
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import core
from tests.helpers import ROOT, TINY, column, prose, read_log, resolved, run, train
from tests.processes import Job, forked, imports_from
from tools import bundle, export

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "bench/README.md", *ROOT.glob("docs/*.md")]
SMALLER = {
    "pretrain": [f"--{name}={value}" for name, value in (TINY | {"seq_len": 128, "vocab_size": 300}).items()],
    "sample": ["--max_new_tokens=8"],
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)


def test_the_walk_through_runs(monkeypatch, capsys):
    for seed, name in enumerate(("books/a.txt", "plays/b.txt", "unseen.txt")):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(prose(100, seed), encoding="utf-8")
    chats = [[{"from": "human", "value": f"{n}?"}, {"from": "gpt", "value": "a cat"}] for n in range(20)]
    Path("chats.json").write_text(json.dumps([{"conversations": chat} for chat in chats]))
    Path("pairs.json").write_text(json.dumps([{"prompt": f"{n}?", "chosen": "a", "rejected": "b"} for n in range(20)]))
    *ours, theirs = map(shlex.split, "".join(blocks("docs/walkthrough.md", "bash")).splitlines())
    for python, *words in ours:
        assert python == "python"
        script, *flags = words[words[0] == "-m" :]
        name = script.removesuffix(".py")
        budget = ["--max_steps=3", "--device=cpu"] if name in ("pretrain", "cpt", "sft", "dpo") else []
        monkeypatch.setattr(sys, "argv", [script, *flags, *budget, *SMALLER.get(name, [])])
        core.run_script(importlib.import_module(name).main)
    assert re.search(r"bits_per_byte( +\d\.\d+){3}", capsys.readouterr().out)
    assert Path("plot.png").is_file()
    if not shutil.which(theirs[0]):
        pytest.skip("llama.cpp is not on the PATH, so the last command was not run")
    assert "Generation:" in run([*theirs, "--offline", "--predict", "8", "--threads", "1"], errors="replace").stdout


def test_the_recipe_in_the_manual_learns_obeys_a_config_file_and_can_be_bundled():
    (source,) = (block for block in blocks("docs/recipes.md", "python") if "def main" in block)
    Path("count.py").write_text(source)
    Path("c.toml").write_text("seed = 7\nlog_every = 20\n")
    call = "count.main(max_steps=40, config='c.toml')"
    forked([sys.executable, "-c", f"import sys; sys.path += [{str(ROOT)!r}]; import count; {call}"])
    losses = column(read_log("out/count"), "train_loss")
    assert len(losses) == 3 and losses[-1] < losses[0] / 2
    assert resolved("out/count")["seed"] == 7
    bundle.main("count.py", out="box/train.py")
    run([sys.executable, "train.py", "--max_steps=40", "--config=../c.toml"], cwd="box")
    assert column(read_log("box/out/count"), "train_loss") == losses


def test_the_manual_names_all_that_is_public():
    table = (ROOT / "docs/recipes.md").read_text(encoding="utf-8").partition("## The public names")[2]
    of_core, of_run = (" ".join(re.findall(r"^\|(.*?)\|", part, re.M)) for part in table.split("parts of a `Run`"))
    assert sorted(re.findall(r"`(\w+)`", of_core)) == sorted(core.__all__)
    assert {"train_step", "evaluating"} < set(re.findall(r"`(?:with run\.)?(\w+)", of_run)) < set(dir(core.Run))


def test_the_manuals_lines_sample_from_a_trained_model(base, capsys):
    shutil.copytree(base.parent, "out")
    exec(blocks("docs/recipes.md", "python")[-1], {"core": core})
    assert {"the", "cat", "dog", "bird"} & set(capsys.readouterr().out.split())


def test_the_manuals_objective_and_optimizer_train_in_a_copy_of_the_recipe(tokens):
    _, objective, optimizer, _ = blocks("docs/recipes.md", "python")
    recipe = (ROOT / "pretrain.py").read_text(encoding="utf-8")
    added = textwrap.indent(objective + optimizer, "    ")
    recipe = recipe.replace("    with core.Run(", f"{added}    with core.Run(")
    Path("pretrain.py").write_text(recipe.replace("objective=objective", "objective=smoothed, optimizer=sgd"))
    flags = TINY | {"data": tokens, "vocab_size": 64, "max_steps": 5}
    assert "optimizer SGD" in Job("pretrain", 1, imports_from("."), **flags).wait()
    plain = train(tokens, max_steps=5, out="plain")
    assert column(read_log(), "train_loss")[0] > column(plain, "train_loss")[0] + 0.1
    model, val = core.load_checkpoint("out").model, np.fromfile(tokens / "val.bin", "<u2").astype(int)
    losses = [model(ids[None, :-1], ids[None, 1:])[1].item() * (len(ids) - 1) for ids in windows(torch.tensor(val))]
    assert column(read_log(), "val_loss") == pytest.approx([sum(losses) / (len(val) - 1)], abs=1e-4)


def windows(ids):
    return [ids[start : start + 17] for start in range(0, len(ids) - 1, 16)]


def test_an_added_layer_trains_and_is_not_exported(text, monkeypatch):
    class Block(core._Block):
        def __init__(self, config):
            super().__init__(config)
            self.extra = torch.nn.Linear(config.n_embd, config.n_embd)
            torch.nn.init.eye_(self.extra.weight)

        def forward(self, *arguments):
            return self.extra(super().forward(*arguments))

    monkeypatch.setattr(core, "_Block", Block)
    assert torch.equal(core.get_model(TINY | {"vocab_size": 9}).layers[0].extra.weight, torch.eye(32))
    train(text, max_steps=5)
    for out in ("folder", "m.gguf"):
        with pytest.raises(core.UserError, match="was trained with edited layers"):
            export.main(out=out)


def test_every_link_in_the_manual_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            path = page.parent / target if target else page
            assert path.is_file(), (page.name, target)
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles], anchor


def test_every_flag_in_the_manuals_commands_is_a_setting():
    scripts = "".join(block for page in PAGES for block in blocks(page, "bash")).replace("\\\n", "")
    commands = re.findall(r"(\w+\.py|(?:tools|bench)\.\w+) (.*)", scripts)
    assert len(commands) > 20
    for script, flags in commands:
        module = importlib.import_module(script.removesuffix(".py"))
        for name in re.findall(r"--(\w+)", flags):
            assert name in module.__annotations__ | core.__annotations__, (script, name)

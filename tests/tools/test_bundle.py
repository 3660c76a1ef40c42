import importlib
import importlib.util
import json
import os
import re
import shutil
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

import core
from tests.helpers import CPU, ROOT, TINY, command, prose, read_log, run, sampled, some_ids, train, untimed, write_jsonl
from tests.processes import forked, forked_ranks
from tools import bundle

# Runs a script where nothing can be imported that torch, numpy and tokenizers do not bring
WITH_THE_LEAST = """
import runpy, sys
sys.modules.update(dict.fromkeys(["datasets", "pyarrow", "safetensors", "transformers", "sentencepiece"]))
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@cache
def bundle_of(recipe):
    bundle.main(recipe)
    return Path("dist", recipe).with_suffix(".py").read_text(encoding="utf-8")


def write_bundle(recipe, path):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(bundle_of(recipe), encoding="utf-8")


def our_modules():
    names = {"stockpot"} | {path.stem for path in ROOT.iterdir() if bundle._own_file(path.stem)} - {"tests"}
    return {name: module for name, module in sys.modules.items() if name.partition(".")[0] in names}


@pytest.fixture
def imported(monkeypatch):
    """Imports a bundle, which takes the place of the repository's modules until the test ends."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    before = {}

    def load():
        before.update(our_modules())
        spec = importlib.util.spec_from_file_location("train", Path("train.py").resolve())
        monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    yield load
    for name in our_modules() if before else ():
        del sys.modules[name]
    sys.modules.update(before)


@pytest.fixture
def bundled(imported):
    def load(recipe):
        write_bundle(recipe, "train.py")
        return imported()

    return load


@pytest.fixture
def toy(monkeypatch):
    """Bundles a recipe over a small library, which is then deleted. The bundle is train.py."""

    def make(recipe, **modules):
        for name, text in ({"core": "", "unused": ""} | modules).items():
            path = Path("source", f"{name}.py")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        Path("source/mine.py").write_bytes(recipe.encode())
        monkeypatch.setattr(bundle, "_SOURCE_ROOT", Path("source"))
        bundle.main("source/mine.py", out="train.py")
        shutil.rmtree("source")
        return Path("train.py").read_text(encoding="utf-8")

    return make


def python(*words, **options):
    return run([sys.executable, *words], **options)


def help_of(module, capsys):
    capsys.readouterr()
    with pytest.raises(SystemExit):
        module.main(help=True)
    return capsys.readouterr().out.partition("Settings")[2]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("pretrain", TINY | {"data": "story.txt", "vocab_size": 300}),
        ("cpt", {"data": "story.txt", "probes": "p.csv", "export_hf": True}),
        ("sft", {"data": "pairs.jsonl", "format": "chat", "lora_rank": 2}),
        ("finetune_mix", {"data": "story.txt,pairs.jsonl", "rounds": 2}),
        ("dpo", {"data": "preferences.jsonl"}),
        ("grpo", {"data": "pairs.jsonl", "reward": "reward.py", "max_new_tokens": 4, "prompts_per_step": 2}),
    ],
)
def test_a_bundle_has_the_settings_and_the_losses_of_its_recipe(name, flags, base, text, bundled, capsys):
    write_jsonl("pairs.jsonl", [{"prompt": prose(1, n), "response": prose(1, n + 99)} for n in range(20)])
    write_jsonl("preferences.jsonl", [{"prompt": prose(1, n), "chosen": "a", "rejected": "the"} for n in range(20)])
    imports = "from evals.exact_match import is_exact_match\n"
    Path("reward.py").write_text(imports + "def reward(completions): return map(len, completions)")
    Path("p.csv").write_text("year,sentence,phrase\n2020,the cat sat,sat\n")
    flags = CPU | {"max_steps": 4, "log_every": 1} | ({} if name == "pretrain" else {"base": base}) | flags
    recipe = importlib.import_module(name)
    recipe.main(out="recipe", **flags)
    settings = help_of(recipe, capsys)
    one_file = bundled(name)
    one_file.main(out="bundle", **flags)
    assert untimed(read_log("bundle")) == untimed(read_log("recipe"))
    assert help_of(one_file, capsys) == settings
    assert one_file.core is not core and "python train.py" in one_file.__doc__


def test_a_bundled_sampler_gives_the_same_text(base, bundled, capsys):
    flags = {"ckpt": base, "prompt": "the", "system": "a cat", "max_new_tokens": 9}
    expected, settings = sampled(capsys, **flags), help_of(importlib.import_module("sample"), capsys)
    one_file = bundled("sample")
    assert help_of(one_file, capsys) == settings
    one_file.main(json=True, device="cpu", **flags)
    assert [json.loads(capsys.readouterr().out)] == expected


@pytest.mark.parametrize("name", ["pretrain", "cpt", "sft", "finetune_mix", "dpo", "grpo", "sample"])
def test_a_bundle_begins_with_its_recipe_and_installs_what_it_imports(name, capsys):
    bundle.main(name, out="train.py")
    assert not capsys.readouterr().err
    source = Path("train.py").read_text(encoding="utf-8")
    top, recipe, library = source.partition((ROOT / f"{name}.py").read_text(encoding="utf-8"))
    assert recipe and top.count("\n") < 12
    assert (ROOT / "core.py").read_text(encoding="utf-8") in library
    (needed,) = re.findall(r"\A# /// script\n# requires-python = .*\n# dependencies = (.*)\n# ///\n", source)
    assert all(f'"{requirement}"' in (ROOT / "pyproject.toml").read_text() for requirement in json.loads(needed))


def test_an_edited_bundle_trains_in_an_empty_folder_alone_and_on_two_ranks(text):
    expected = [float(row["train_loss"]) for row in train(text, max_steps=3, out="recipe")]
    write_bundle("pretrain", "box/train.py")
    script = Path("box/train.py").resolve()
    script.write_text(script.read_text().replace("max_steps: Count | None = None", "max_steps: Count | None = 3"))
    flags = TINY | {"data": text, "vocab_size": 300}
    run([sys.executable, "-c", WITH_THE_LEAST, *command(script, **flags, out="one")[1:]], cwd="box")
    forked_ranks(command(script, **flags, out="two"), 2, cwd="box")
    for out in ("box/one", "box/two"):
        assert [float(row["train_loss"]) for row in read_log(out)] == pytest.approx(expected, abs=1e-4)


def test_a_model_file_that_imports_core_works_beside_a_bundle(tokens):
    write_bundle("pretrain", "train.py")
    Path("model.py").write_text("from core import get_model\n")
    shutil.copy(ROOT / "core.py", ".")  # a second copy of each class, if it were imported
    forked(command(Path("train.py").resolve(), **TINY, data_dir=tokens, checkpoint_path="final.pt", max_steps=1))
    assert core.load_checkpoint("final.pt").model.architecture == "stockpot"


def test_a_bundle_encodes_chats_in_forked_workers(base, bundled, monkeypatch):
    write_jsonl("pairs.jsonl", [{"prompt": f"the {n}", "response": "cat"} for n in range(3000)])
    forks = []
    fork = os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    bundled("sft").main(base=base, data="pairs.jsonl", format="chat", dry_run=True, **CPU)
    assert forks or sys.platform != "linux"


def test_a_bundled_model_compiles_to_one_graph(bundled):
    shape = {"vocab_size": 64, "seq_len": 8, "n_layer": 1, "n_head": 2, "n_embd": 16}
    model = bundled("pretrain").core.get_model(shape)
    ids = some_ids(2, 8)
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(ids), model(ids))


def test_a_recipe_that_borrows_the_settings_of_another_is_bundled_with_it(imported, capsys):
    Path("mine.py").write_text("import pretrain\nfrom stockpot import core\ndef unused(): import scipy.stats\n")
    bundle.main("mine.py", out="train.py")
    assert "neither holds nor installs scipy:" in capsys.readouterr().err
    mine = imported()
    assert mine.core is mine.pretrain.core is not core
    assert mine.core.read_settings("pretrain", {"max_steps": "7"}).max_steps == 7


@pytest.mark.parametrize("future", ["", "from __future__ import annotations\n"])
@pytest.mark.parametrize(("bom", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_recipe_keeps_its_docstring_and_each_module_its_source(future, bom, newline, toy):
    recipe = f'"""Run mine.py, café."""\n{future}import core, inspect, sys\nlr: float = 1\n'
    recipe += "print(ascii([__doc__, __annotations__, inspect.getsource(sys.modules[__name__])]))\n"
    recipe += "print(ascii([inspect.getsource(core), inspect.getsource(core.f), core.f.__annotations__]))\n"
    function = "def f(x: int): ...\n"
    library = function + r"# ''' \''' '\'''' \\'''\ '''''' \N \x é" + "\nA = '''a\\\n''' + \"\"\"b\"\"\"  # \\\n"
    toy(bom + recipe.replace("\n", newline), core=library)
    assert python("train.py").stdout.splitlines() == [
        ascii(["Run train.py, café.", {"lr": "float" if future else float}, recipe]),
        ascii([library, function, {"x": int}]),
    ]


def test_a_traceback_shows_the_lines_of_an_edited_bundle(toy):
    text = toy("import core\ncore.fail()\n", core="A = '''a'''\ndef fail():\n    return 1 / 1\n")
    text = text.replace("1 / 1", "1 / 0")
    Path("train.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
    caught = "import traceback\ntry: import train\nexcept Exception: exit(traceback.format_exc())"
    for words in (["train.py"], ["-c", caught]):
        shown = python(*words, ok=False).stderr
        for line, where in (("core.fail()", "<module>"), ("    return 1 / 0", "fail")):
            number = text.split("\n").index(line) + 1
            assert f'{Path("train.py").resolve()}", line {number}, in {where}\n    {line.strip()}\n' in shown


def test_a_bundle_holds_what_its_recipe_reaches_and_wins_over_namesakes(toy):
    modules = {
        "core": "NAME = 'core'\ndef late():\n    import a.b.c\n    return a.b.c.NAME\n",
        "a/__init__": "",
        "a/b/__init__": "from stockpot.a.b.c import NAME\n",
        "a/b/c": "from stockpot import core\nimport stockpot.a.b as parent\nNAME = 'c'\n",
    }
    recipe = "import core, stockpot.core\nfrom stockpot.a.b import c\n"
    recipe += "print(core.NAME, core.late(), core is stockpot.core is c.core, c.parent.NAME)\n"
    assert "unused" not in toy(recipe, **modules)
    for name in ("core", "a", "stockpot"):
        Path(name).mkdir()
        Path(name, "__init__.py").touch()
    for words in (["train.py"], ["-c", "import core, a, stockpot, train"]):
        assert python(*words).stdout == "core c True c\n"


def test_two_bundles_in_one_process_share_only_a_library_that_is_the_same(toy):
    text = toy("import core\n", core="A = 'old'\n")
    Path("same.py").write_text(text)
    Path("edited.py").write_text(text.replace("A = 'old'", "A = 'new'"))
    check = "import train, same, edited; print(train.core is same.core, edited.core.A)"
    assert python("-c", check).stdout == "True new\n"


def test_a_spawned_child_imports_from_the_bundle(toy):
    recipe = """import multiprocessing, core
def work(thing): print(type(thing) is core.Thing)
def main():
    child = multiprocessing.get_context("spawn").Process(target=work, args=[core.Thing()])
    child.start()
    child.join()
if __name__ == "__main__": main()
"""
    toy(recipe, core="class Thing: ...\n")
    for words in (["train.py"], ["-c", "import train; train.main()"]):
        assert python(*words).stdout == "True\n"


def test_a_recipe_keeps_its_own_requirements_header(toy):
    header = '# /// script\n# dependencies = ["scipy"]\n# ///\n'
    text = toy(header + "import core\n")
    assert header in text and text.count("\n# dependencies = ") == 1


def test_what_cannot_be_bundled_or_imported_is_named(toy, capsys):
    with pytest.raises(core.UserError, match="does not import core"):
        toy("import os\n")
    with pytest.raises(core.UserError, match=r"mine\.py is malformed \(SyntaxError"):
        toy("import core\ndef\n")
    toy("import core, train\n", train="")
    assert "holds a module named train" in capsys.readouterr().err
    with pytest.raises(core.UserError, match="is a bundle already"):
        bundle.main("train.py")


def test_only_a_bundle_that_nobody_edited_is_replaced():
    bundle.main("sft.py", out="train.py")
    bundle.main("cpt.py", out="train.py")
    edited = Path("train.py").read_text().replace("seed: int = 1337", "seed: int = 1")
    Path("train.py").write_text(edited)
    with pytest.raises(core.UserError, match="has been edited"):
        bundle.main("cpt.py", out="train.py")
    with pytest.raises(core.UserError, match="the recipe itself"):
        bundle.main("train.py", out="train.py", overwrite=True)
    assert Path("train.py").read_text() == edited


@pytest.mark.parametrize("name", ["pretrain", "cpt", "sft", "finetune_mix", "dpo", "grpo", "sample"])
def test_a_recipe_that_was_copied_alone_says_what_to_do(name):
    done = forked([sys.executable, shutil.copy(ROOT / f"{name}.py", ".")], ok=False)
    assert f"python -m tools.bundle {name}.py" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_bundle_that_is_no_file_says_so():
    bundle.main("sample.py", out="one.py")
    done = run([sys.executable, "-"], input=Path("one.py").read_text("utf-8"), encoding="utf-8", ok=False)
    assert done.stderr == "error: a bundle reads its own file: save it as train.py, and run that.\n"

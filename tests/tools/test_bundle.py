import ast
import importlib
import importlib.util
import json
import re
import shutil
import sys
from functools import cache
from pathlib import Path

import pytest

import core
from tests.helpers import CPU, ROOT, TINY, command, prose, read_log, run, sampled, train, untimed, write_jsonl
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


@pytest.fixture
def bundled(monkeypatch):
    """Imports a recipe's bundle, which cannot reach the repository's modules while it runs."""

    def load(recipe):
        write_bundle(recipe, "train.py")
        for name in [name for name in sys.modules if name.partition(".")[0] in bundle._BUNDLED]:
            monkeypatch.setitem(sys.modules, name, None)
        spec = importlib.util.spec_from_file_location("train", "train.py")
        monkeypatch.setitem(sys.modules, "train", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return load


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
    Path("reward.py").write_text("def reward(completions): return map(len, completions)")
    Path("p.csv").write_text("year,sentence,phrase\n2020,the cat sat,sat\n")
    flags = CPU | {"max_steps": 4, "log_every": 1} | ({} if name == "pretrain" else {"base": base}) | flags
    recipe = importlib.import_module(name)
    recipe.main(out="recipe", **flags)
    settings = help_of(recipe, capsys)
    one_file = bundled(name)
    one_file.main(out="bundle", **flags)
    assert untimed(read_log("bundle")) == untimed(read_log("recipe"))
    assert help_of(one_file, capsys) == settings


def test_a_bundled_sampler_gives_the_same_text(base, bundled, capsys):
    flags = {"ckpt": base, "prompt": "the", "system": "a cat", "max_new_tokens": 9}
    expected, settings = sampled(capsys, **flags), help_of(importlib.import_module("sample"), capsys)
    one_file = bundled("sample")
    assert help_of(one_file, capsys) == settings
    one_file.main(json=True, device="cpu", **flags)
    assert [json.loads(capsys.readouterr().out)] == expected


@pytest.mark.parametrize("name", ["pretrain", "cpt", "sft", "finetune_mix", "dpo", "grpo", "sample"])
def test_a_bundle_is_sound_source_with_its_settings_first_and_our_requirements(name):
    write_bundle(name, "train.py")
    source = bundle_of(name)
    run([sys.executable, "-m", "ruff", "check", "--isolated", "--select=F", "train.py"])
    assert "__file__" not in source
    _, _, *statements = ast.parse(source).body
    settings = {node.target.id for node in statements[:20] if isinstance(node, ast.AnnAssign)}
    assert {"data", "ckpt"} & settings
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


def test_a_recipe_of_ones_own_is_bundled_unless_the_file_would_not_run(bundled, capsys):
    source = (ROOT / "cpt.py").read_text().replace("eval_every: int = 100", "eval_every: int = 7")
    Path("mine.py").write_text(source + "\n\ndef say(): ...\n")
    with pytest.raises(core.UserError, match=r"say would mean two things in one file \(core.py, mine.py\)"):
        bundle.main("mine.py")
    Path("mine.py").write_text(source + '\nfilter: str = ""\n')
    with pytest.raises(core.UserError, match=r"filter would mean two things in one file \(Python's builtins"):
        bundle.main("mine.py")
    Path("mine.py").write_text(source + '\nimport os, scipy\nos.environ["A"] = "b"\n')
    bundle.main("mine.py")
    assert "neither holds nor installs scipy:" in capsys.readouterr().err
    for statement in ("import pretrain", "from core import say as tell", "import core, os", "import loaders.chat"):
        Path("mine.py").write_text(f"{source}\n{statement}\n")
        with pytest.raises(core.UserError, match=f"cannot keep `{statement}`"):
            bundle.main("mine.py")
    Path("mine.py").write_bytes(b"\xef\xbb\xbf" + source.replace("\n", "\r\n").encode())
    assert bundled("mine.py").eval_every == 7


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

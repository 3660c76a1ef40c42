"""Flags, their help, and the messages for mistakes in them."""

import inspect
import os
import re
import sys
import types
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

import core
import pretrain
from runtime.flags import parse_flags
from tests.helpers import ROOT, run

RECIPES = sorted(path.stem for path in ROOT.glob("*.py") if path.stem != "core")


def parse(*arguments):
    return core.read_settings("pretrain", parse_flags(arguments)[1])


def test_every_way_to_spell_a_flag():
    got = parse("--batch-size", "8", "--tokens=3e9", "--compile", "--lr=1", "--overwrite=false", "--data", "a=b c")
    assert (got.batch_size, got.tokens, got.compile, got.overwrite, got.data) == (8, 3 * 10**9, True, False, "a=b c")
    assert (type(got.tokens), type(got.lr)) == (int, float)
    assert parse("--sample_prompts=one|two").sample_prompts == ["one", "two"]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--bach_size=8", "did you mean --batch_size"),
        ("--batch_size=big", "--batch_size must be a whole number"),
        ("--batch_size=1.5", "whole number"),
        ("--batch_size=0", "1 or more"),
        ("--batch_size", "needs a value"),
        ("--lr=nan", "above 0"),
        ("--tokens=1e999999999", "whole number"),
        ("--dropout=1", "below 1"),
        ("--warmup_steps=-1", "0 or more"),
        ("--optimizer=sgd", "one of muon, adamw"),
        ("--overwrite=maybe", "true or false"),
        ("--seed=__import__('os')", "whole number"),
    ],
)
def test_a_bad_flag_is_named(argument, message):
    with pytest.raises(core.UserError, match=message):
        parse(argument)


@given(st.integers(0, 2**63 - 1), st.floats(1e-12, 1e12), st.text())
def test_values_survive_the_command_line(seed, lr, data):
    got = parse(f"--seed={seed}", "--lr", repr(lr), f"--data={data}")
    assert (got.seed, got.lr, got.data) == (seed, lr, data)


def test_a_tilde_is_the_home_folder_in_a_path():
    assert parse("--out=~/run").out == os.path.expanduser("~/run")
    assert core.read_settings("sample", {"prompt": "~/run"}).prompt == "~/run"


def test_editing_a_constant_changes_the_default_and_an_override_does_not(monkeypatch):
    monkeypatch.setattr(pretrain, "patience", 7)
    assert core.read_settings("pretrain", {"patience": 3}).patience == 3
    assert parse().patience == 7


@pytest.mark.parametrize("name", RECIPES)
def test_help_explains_every_setting(name, capsys):
    recipe = __import__(name)
    with pytest.raises(SystemExit):
        recipe.main(help=True)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("  --")]
    assert len(lines) > len(inspect.get_annotations(recipe))
    assert all(len(line.split()) > 1 for line in lines)


@pytest.mark.parametrize("name", RECIPES)
def test_torchrun_swallows_no_flag(name):
    from torch.distributed.run import get_args_parser

    flags = [f"--{flag}" for module in (core, __import__(name)) for flag in inspect.get_annotations(module)]
    assert not [flag for flag in flags for own in get_args_parser()._option_string_actions if own.startswith(flag)]


def test_a_mistake_is_one_line_and_no_traceback():
    done = run([sys.executable, ROOT / "pretrain.py", "--data=nowhere"], ok=False)
    assert done.stderr == "error: there is no file or folder 'nowhere': check the path.\n"


def test_a_word_that_belongs_to_no_flag_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["pretrain.py", "books"])
    with pytest.raises(SystemExit):
        core.run_script(pretrain.main)
    assert "'books' belongs to no flag" in capsys.readouterr().err


def test_a_tokenizers_library_that_is_too_new_is_named(text, base, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.0")
    for flags in ({"data": text}, {"data": text, "base": base}):
        with pytest.raises(core.UserError, match='pip install "tokenizers<1"'):
            pretrain.main(**flags, max_steps=1)


def test_only_the_annotations_of_settings_are_evaluated(monkeypatch):
    recipe = types.ModuleType("recipe")
    recipe.__annotations__, recipe.rounds = {"rounds": "int | None", "_teacher": "NotImported"}, None
    monkeypatch.setitem(sys.modules, "recipe", recipe)
    assert core.read_settings("recipe", {"rounds": "3"}).rounds == 3


def help_sections(name, capsys):
    with pytest.raises(SystemExit):
        __import__(name).main(help=True)
    sections = [part.splitlines() for part in capsys.readouterr().out.split("\n\n") if "\n  --" in part]
    return {heading: [re.match(r"  --(\w+)", line)[1] for line in lines] for heading, *lines in sections}


@pytest.mark.parametrize("name", RECIPES)
def test_help_groups_the_settings_with_the_common_ones_first_and_the_niche_ones_last(name, capsys):
    sections = help_sections(name, capsys)
    assert next(iter(sections)) == "Common"
    assert max(map(len, sections.values())) <= 16
    is_niche = [heading.startswith("Only for") for heading in sections]
    assert is_niche == sorted(is_niche)
    for heading, names in sections.items():
        if {"checkpoint_path", "rep_penalty", "max_params"} & set(names):
            assert heading.startswith("Only for")


@pytest.mark.parametrize(
    ("recipe", "theirs", "ours"),
    [
        ("pretrain", "learning_rate", "lr"),
        ("pretrain", "learningrate", "lr"),
        ("pretrain", "gradient_accumulation_steps", "grad_accum_steps"),
        ("sft", "num_train_epochs", "epochs"),
        ("sft", "lora_r", "lora_rank"),
        ("dpo", "max_length", "seq_len"),
        ("grpo", "num_generations", "group_size"),
        ("sample", "max_length", "max_new_tokens"),
        ("sample", "model_name_or_path", "ckpt"),
    ],
)
def test_a_name_from_transformers_or_trl_is_answered_with_ours(recipe, theirs, ours):
    with pytest.raises(core.UserError, match=rf"did you mean --{ours}\?"):
        __import__(recipe).main(**{theirs: 1})


def test_a_name_that_is_like_none_of_ours_gets_no_guess():
    with pytest.raises(core.UserError, match="see --help"):
        parse("--label_smoothing_factor=0.1")


# The help of these says what each recipe reads, or how it chooses the default.
HELP_OF_ITS_OWN = """
base batch_size best_on beta beta1 beta2 cache_dir data epochs eval_every eval_tokens global_tokens grad_accum_steps lr
mix mix_by optimizer response_field rope_theta sample_every sample_prompts save_every seq_len teacher
teacher_weight tokenizer train_on_prompt val_data val_docs warmup_steps weight_decay
""".split()


def test_a_setting_has_the_same_help_in_every_recipe_that_trains():
    comments = defaultdict(set)
    for recipe in set(RECIPES) - {"sample"}:
        for name, comment in re.findall(r"^(\w+): .*?  # (.*)", (ROOT / f"{recipe}.py").read_text(), re.M):
            comments[name].add(comment)
    assert sorted(name for name in comments if len(comments[name]) > 1) == HELP_OF_ITS_OWN

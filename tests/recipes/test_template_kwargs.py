"""`template_kwargs` and a row's own reach the chat template in each recipe, and the model keeps them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import core
import sft
from tests.helpers import CPU, assert_same_weights, evaluated, hf_folder, load, sampled, write_jsonl
from tests.loaders.helpers import THINKING_TEMPLATE, turns
from tests.recipes.helpers import here
from tools import export

OFF = {"enable_thinking": False}
CLOSED = "assistant:<think></think>\n"
QUICK = CPU | {"out": "out", "max_steps": 2, "sample_every": 0, "export_hf": False}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    hf_folder(folder, "llama")
    (folder / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    return folder


def data_for(recipe, **columns):
    if recipe == "dpo":
        rows = [{"prompt": f"cat {n}?", "chosen": "a dog", "rejected": "a mat"} for n in range(20)]
    else:
        rows = [{"messages": turns(f"cat {n}?", "a dog")} for n in range(20)]
    return write_jsonl("a.jsonl", [row | columns for row in rows])


@pytest.mark.parametrize("recipe", ["sft", "dpo", "finetune_mix", "cpt", "pretrain"])
def test_the_setting_and_the_column_shape_the_plans_example(recipe, thinker, capsys):
    def plan(setting="", **columns):
        data = data_for(recipe, **columns)
        here(recipe, CPU | {"base": thinker, "data": data, "template_kwargs": setting, "dry_run": True})
        return capsys.readouterr().out

    assert "system:bird" not in plan()
    assert "system:bird" in plan('{"persona": "bird"}')
    said = plan({"persona": "bird"}, chat_template_kwargs={"persona": "tree", "persina": 1})
    assert "system:tree" in said and "system:bird" not in said
    assert "20 have `persina` in chat_template_kwargs, which has no effect" in said


# Each gives thinking off, in place of the other's value.
WAYS = [(OFF, {}), ({"enable_thinking": True}, {"chat_template_kwargs": OFF})]


@pytest.mark.parametrize(("setting", "columns"), WAYS)
def test_sampling_prompts_as_transformers_does(thinker, capsys, setting, columns):
    data = write_jsonl("q.jsonl", [{"prompt": "cat?"} | columns])
    (line,) = sampled(capsys, ckpt=thinker, prompts=data, template_kwargs=setting, max_new_tokens=1)
    theirs = transformers.AutoTokenizer.from_pretrained(thinker)
    options = {"add_generation_prompt": True, "return_dict": False}
    assert line["prompt_ids"] == theirs.apply_chat_template(turns("cat?"), **options, **OFF)


@pytest.mark.parametrize(("setting", "columns"), WAYS)
def test_evaluation_scores_as_under_a_template_that_never_thinks(thinker, capsys, setting, columns):
    shutil.copytree(thinker, "never")
    Path("never/chat_template.jinja").write_text("{% set enable_thinking = false %}" + THINKING_TEMPLATE)

    def results(ckpt, setting="", **columns):
        data = write_jsonl("q.jsonl", [{"question": f"cat {n}?", "answer": "7"} | columns for n in range(3)])
        flags = {"ckpt": ckpt, "data": data, "template_kwargs": setting}
        (scores,) = evaluated(capsys, **flags)
        evaluated(capsys, **flags, generate=True, max_new_tokens=8, answers="answers.jsonl")
        answers = Path("answers.jsonl").read_text().replace(str(ckpt), "")
        Path("answers.jsonl").unlink()
        return scores["response_loss"], answers

    loss, answers = results(thinker, setting, **columns)
    assert (loss, answers) == results("never")
    thinking_loss, thinking_answers = results(thinker)
    assert loss != thinking_loss and answers != thinking_answers


@pytest.mark.parametrize(("setting", "columns"), WAYS)
def test_grpo_prompts_with_the_thought_closed(thinker, capsys, setting, columns):
    data = write_jsonl("q.jsonl", [{"question": f"cat {n}?", "answer": "7"} | columns for n in range(20)])
    here("grpo", CPU | {"base": thinker, "data": data, "template_kwargs": setting, "dry_run": True})
    assert CLOSED in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "text"),
    [("c.toml", "[template_kwargs]\nenable_thinking = false"), ("c.json", json.dumps({"template-kwargs": OFF}))],
)
def test_a_config_file_gives_it_as_a_table(name, text):
    Path(name).write_text(text)
    assert json.loads(core.read_settings("sft", {"config": name}).template_kwargs) == OFF


def test_later_recipes_and_exports_prompt_as_training_did(thinker, capsys):
    sft.main(base=thinker, data=data_for("sft"), template_kwargs=OFF, **QUICK)
    export.main(ckpt="out", out="folder")
    theirs = transformers.AutoTokenizer.from_pretrained("folder")
    options = {"add_generation_prompt": True, "tokenize": False}
    assert theirs.apply_chat_template(turns("Q"), **options).endswith(CLOSED)
    assert theirs.apply_chat_template(turns("Q"), **options, enable_thinking=True).endswith("assistant:")
    for base in ("out", "folder"):
        capsys.readouterr()
        here("dpo", CPU | {"base": base, "data": data_for("dpo"), "dry_run": True})
        assert f"{CLOSED}  | [[a mat" in capsys.readouterr().out


def test_a_teacher_with_the_same_template_is_not_warned_of(thinker, capsys):
    sft.main(base=thinker, teacher=thinker, data=data_for("sft"), template_kwargs=OFF, dry_run=True, **CPU)
    assert "student's format" not in capsys.readouterr().err


def test_a_run_resumes_only_under_the_same(thinker):
    sft.main(base=thinker, data=data_for("sft"), template_kwargs=OFF, **QUICK)
    with pytest.raises(core.UserError, match=r"with template_kwargs .*false.*: give the same"):
        sft.main(base=thinker, data="a.jsonl", **QUICK)
    sft.main(out="out", max_steps=3)
    assert load()["step"] == 3


def test_a_run_that_began_with_the_column_unread_goes_on_with_the_same_rows(thinker):
    flags = QUICK | {"base": thinker, "data": data_for("sft"), "schedule": "constant", "warmup_steps": 0}
    sft.main(**flags | {"out": "whole", "max_steps": 4})
    sft.main(**flags)
    saved = load()
    for name in ("template_kwargs", "reads_template_kwargs"):  # Earlier releases stored neither.
        del saved["resume"]["choices"][name]
    torch.save(saved, "out/last.pt")
    data_for("sft", chat_template_kwargs=OFF)
    for max_steps in (3, 4):
        sft.main(**flags | {"max_steps": max_steps})
    assert_same_weights("whole/last.pt", "out/last.pt")

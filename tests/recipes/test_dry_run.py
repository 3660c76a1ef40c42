"""Every recipe's plan gives the size, the steps, the memory and the time, here or for cards that are elsewhere."""

import importlib
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import core
import pretrain
from runtime.devices import CardsElsewhere
from runtime.plan import TrainState, plan_batches
from tests.helpers import CPU, TINY, lively_model, rows_with_targets, run_settings, train_config, write_jsonl


@pytest.fixture
def flags_of(base, text):
    rows = write_jsonl("rows.jsonl", [{"prompt": f"the cat {n}", "response": "7"} for n in range(40)])
    pairs = write_jsonl("pairs.jsonl", [{"prompt": f"a {n}", "chosen": "cat", "rejected": "dog"} for n in range(40)])
    tuning = {"base": base, "data": rows, "max_steps": 2, "val_docs": 2, "sample_every": 0}
    return {
        "pretrain": {"data": text, "vocab_size": 300, "n_layer": 1, "n_embd": 32, "max_steps": 2, "sample_every": 0},
        "cpt": tuning | {"data": text, "teacher": base},
        "sft": tuning | {"lora_rank": 2},
        "finetune_mix": tuning | {"data": text},
        "dpo": tuning | {"data": pairs},
        "grpo": tuning | {"max_new_tokens": 2, "beta": 0.1},
    }


def plan_of(capsys, recipe, **flags):
    capsys.readouterr()
    importlib.import_module(recipe).main(**flags)
    return dict(re.findall(r"^(model|machine|memory|step|budget|time)  +(.*)", capsys.readouterr().out, re.M))


def numbers(line):
    return [float(number.replace(",", "")) for number in re.findall(r"\d[\d,.]*\d|\d", line)]


@pytest.mark.parametrize("recipe", ["pretrain", "cpt", "sft", "finetune_mix", "dpo", "grpo"])
def test_a_dry_run_prints_the_plan_of_the_run_and_one_for_other_cards(flags_of, recipe, capsys):
    flags = flags_of[recipe]
    elsewhere = plan_of(capsys, recipe, plan_for="8xH100", **flags)
    assert elsewhere["machine"].startswith("8 x H100 elsewhere") and "bfloat16" in elsewhere["machine"]
    assert elsewhere["step"].endswith("x 8 ranks") and elsewhere["memory"].endswith("of 79.2")
    assert re.search(r"GPU-hours\) for 2 steps: an estimate", elsewhere["time"])
    dry = plan_of(capsys, recipe, dry_run=True, **CPU | flags)
    assert not list(Path().rglob("*.pt"))
    assert len(dry) == 6 and dry == plan_of(capsys, recipe, **CPU | flags)
    (last,) = Path().rglob("last.pt")
    saved = last.read_bytes()
    assert "for 3 steps" in plan_of(capsys, recipe, dry_run=True, **CPU | flags | {"max_steps": 5})["time"]
    assert last.read_bytes() == saved
    importlib.import_module(recipe).main(dry_run=True, **CPU | flags | {"grad_clip": 0.25})
    assert re.search(r"^changed   grad_clip \(was [\d.]+, now 0\.25\)$", capsys.readouterr().out, re.M)


def test_the_hours_follow_from_the_tokens_and_the_cards(tokens, capsys):
    flags = {"data": tokens, "size": "1b", "vocab_size": 32000, "seq_len": 256, "tokens": 2e10}
    plan = plan_of(capsys, "pretrain", plan_for="8xH100", **flags)
    flops = 2e10 * (6 * (numbers(plan["model"])[0] - 32000 * 2048) + 12 * 20 * 2048 * 256)
    hours = flops / (8 * 0.4 * 989e12) / 3600
    assert numbers(plan["time"])[:2] == pytest.approx([hours, 8 * hours], rel=0.01)


def test_the_plan_recomputes_activations_where_the_trial_would(text, capsys):
    flags = {"data": text, "size": "200m", "vocab_size": 300, "seq_len": 4096, "max_vram_gib": 4}
    plan = plan_of(capsys, "pretrain", plan_for="T4", **flags)
    assert plan["machine"].endswith("; float16, activation checkpointing")


def test_a_time_limit_is_turned_into_a_size_and_steps_for_those_cards(tokens, capsys, monkeypatch):
    monkeypatch.setattr(pretrain, "guess_tokens", lambda *_: 1e11)
    budget = {"time_limit_min": 60, "epochs": 1e9}
    plan = plan_of(capsys, "pretrain", data=tokens, plan_for="8xH100", vocab_size=32000, **budget)
    assert "n_layer 16, n_embd 1024" in plan["model"]
    assert re.match(r"about 60.0 min \(8.0 GPU-hours\) for [\d,]+ steps", plan["time"])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_dry_run_for_cuda_needs_no_gpu(tokens, capsys):
    plan = plan_of(capsys, "pretrain", data=tokens, dry_run=True, **TINY | {"device": "cuda"})
    assert plan["machine"].startswith("1 x H100 elsewhere (--plan_for")


@pytest.mark.parametrize(
    ("text", "name", "count"),
    [
        ("T4", "T4", 1),
        ("A100-80GB", "A100", 1),
        ("2 x t4", "T4", 2),
        ("4X4090", "RTX 4090", 4),
        ("8×H100-PCIe", "H100 PCIe", 8),
    ],
)
def test_cards_are_named_as_people_write_them(text, name, count):
    assert CardsElsewhere.named(text) == CardsElsewhere(name, count)


@pytest.mark.parametrize("text", ["8x", "0xH100", "8xTPU", "8"])
def test_unknown_cards_are_refused_before_any_text_is_read(text, flags_of):
    for recipe, flags in flags_of.items():
        with pytest.raises(core.UserError, match=r"as in 8xH100\. The cards are A100, "):
            importlib.import_module(recipe).main(plan_for=text, **flags)
    assert not Path("out").exists()


def test_a_recipe_with_no_dry_run_does_not_train_instead():
    with pytest.raises(core.UserError, match="no dry run"):
        core.Run(lively_model(), None, rows_with_targets([9]), run_settings(plan_for="T4", seq_len=8, global_tokens=8))


@given(st.integers(1, 200), st.integers(1, 9), st.integers(2, 64), st.sampled_from([1, 2]), st.sampled_from([None, 3]))
def test_half_the_micro_batch_takes_the_same_step(n_groups, n_ranks, fitting, group, accum):
    config = train_config(global_tokens=128 * group * n_groups, grad_accum_steps=accum)
    plan = plan_batches(replace(config, rows_per_group=group), 1000, n_ranks, fitting, TrainState())
    half = plan.halved(n_ranks)
    assert half._replace(batch_size=plan.batch_size, grad_accum_steps=plan.grad_accum_steps) == plan
    assert half.batch_size % group == 0 and plan.batch_size / 2 <= half.batch_size < plan.batch_size / 2 + group
    assert half.batch_size * half.grad_accum_steps * n_ranks >= plan.step_rows


@pytest.mark.parametrize("change", [{"seed": 5}, {"n_embd": 16}, {"vocab_size": 290}])
def test_a_dry_run_does_not_plan_to_resume_another_run(flags_of, change, capsys):
    flags = CPU | flags_of["pretrain"]
    pretrain.main(**flags)
    capsys.readouterr()
    pretrain.main(dry_run=True, **flags | change)
    printed = capsys.readouterr()
    assert "for 2 steps" in printed.out and "resuming" not in printed.out
    assert "would be refused" in printed.err
    with pytest.raises(core.UserError, match="belongs to a run that differs"):
        pretrain.main(**flags | change)


def test_a_dry_run_finds_no_steps_left_in_a_run_whose_time_is_up(flags_of, capsys):
    flags = CPU | flags_of["pretrain"] | {"max_steps": None, "time_limit_min": 0.01}
    pretrain.main(**flags)
    assert "for 0 steps" in plan_of(capsys, "pretrain", dry_run=True, **flags)["time"]

"""grpo.py, beside a plain loop on transformers' models. bench/alignment.py compares it with TRL."""

import copy
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import core
import grpo
import sft
from runtime.parallel import ParallelModel
from tests.helpers import (
    CPU,
    assert_same_update,
    assert_same_weights,
    column,
    hf_folder,
    load,
    plain_log_probs,
    prose,
    read_log,
    untimed,
    with_plain_sgd,
    write_jsonl,
)
from tools import export, plot
from training.rollouts import Rollouts

PROMPTS = [{"prompt": prose(1, n)[:30], "answer": "7", "level": n % 3} for n in range(40)]
COUNT_CATS = "def reward(completions, **_):\n    return [text.count('cat') for text in completions]\n"


def train(base, code=COUNT_CATS, rows=PROMPTS, **flags):
    Path("reward.py").write_text(code)
    small = {"max_new_tokens": 8, "group_size": 4, "prompts_per_step": 3, "max_steps": 2, "sample_every": 0}
    flags = CPU | small | {"data": write_jsonl("p.jsonl", rows), "out": "out", "reward": "reward.py"} | flags
    grpo.main(base=base, **flags)
    return read_log(flags["out"])


@pytest.fixture
def steps(monkeypatch):
    """Gets the groups of each step."""
    seen, sample_groups = [], Rollouts.sample_groups
    monkeypatch.setattr(Rollouts, "sample_groups", lambda run: seen.append(sample_groups(run)) or seen[-1])
    return seen


@pytest.mark.parametrize(("family", "beta", "temperature"), [("llama", 0, 1), ("qwen3", 0.5, 0.7), ("gpt2", 0, 1.3)])
def test_the_loss_and_gradient_are_those_of_a_plain_loop(family, beta, temperature, steps, monkeypatch):
    reference = hf_folder("hf", family)
    code = (
        "def reward(completion_ids, level):\n    return [n * (sum(ids) % 5) for ids, n in zip(completion_ids, level)]"
    )
    flags = with_plain_sgd(monkeypatch, 0.1) | {"beta": beta, "temperature": temperature, "prompts_per_step": 5}
    log = train("hf", code, batch_size=2, **flags)
    assert {group.is_equal for groups in steps for group in groups} == {True, False}

    policy, losses = copy.deepcopy(reference), []
    optimizer = torch.optim.SGD(policy.parameters(), 0.1)
    for groups, row in zip(steps, log[1:], strict=True):
        optimizer.zero_grad()
        terms, entropies = [], []
        for question, completions, rewards in groups:
            for completion, reward in zip(completions, rewards, strict=True):
                advantage = (reward - np.mean(rewards)) / (np.std(rewards, ddof=1) + 1e-4)
                new, base = (plain_log_probs(m, question.ids, completion.ids, temperature) for m in (policy, reference))
                ratio, gap = (new - new.detach()).exp(), base.detach() - new
                terms.append(ratio * (beta * (gap.exp() - gap - 1) - advantage))
                entropies.append(-plain_log_probs(policy, question.ids, completion.ids))
        losses.append(torch.cat(terms).mean())
        losses[-1].backward()
        optimizer.step()
        assert float(row["train/entropy"]) == pytest.approx(torch.cat(entropies).mean().item(), abs=1e-3)  # on policy
        assert float(row["train/reward"]) == pytest.approx(np.mean([group.rewards for group in groups]), abs=1e-4)
    assert column(log, "train_loss") == pytest.approx([loss.item() for loss in losses], abs=1e-4)
    assert_same_update(reference, policy)


def test_it_learns_a_reward_and_the_held_out_reward_picks_the_best(base, capsys):
    log = train(base, max_steps=30, eval_every=5, lr=2e-2, group_size=8, sample_every=15)
    rewards, held_out = column(log, "train/reward"), column(log, "val_reward")
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 2
    assert load("out/best.pt")["step"] == 5 * (1 + np.argmax(held_out[1:]))
    assert column(log, "train/cut")[-1] > 0.9 and column(log, "train/length")[-1] > 7
    printed = capsys.readouterr()
    assert "-> reward " in printed.out and printed.err.count("raise --max_new_tokens") == 1
    export.main(ckpt="out", out="exported")
    assert "nan" not in Path("exported/README.md").read_text().lower().split()
    plot.main("out", out="plot.svg")
    assert "Reward" in Path("plot.svg").read_text()


def test_the_built_in_reward_is_exact_match_in_the_format_that_was_tuned(base, steps):
    rows = [{"prompt": f"cat {n}", "response": "7" if n % 2 else "8"} for n in range(40)]
    sft.main(base=base, data=write_jsonl("s.jsonl", rows), out="sft", max_steps=30, lr=1e-2, sample_every=0, **CPU)
    train("sft", reward="", rows=[row | {"response": "#### 7"} for row in rows])
    seen = {(c.text.strip(), r) for group in steps[0] + steps[1] for c, r in zip(*group[1:], strict=True)}
    assert {("7", 1), ("8", 0)} <= seen


def test_equal_rewards_cost_no_backward_pass_and_bring_advice(base, capsys, monkeypatch):
    monkeypatch.delattr(ParallelModel, "forward_backward")
    with pytest.raises(core.UserError, match="skipped 4 of 4 steps"):
        train(base, "def reward(completions): return [0.1] * len(completions)", prompts_per_step=24, max_steps=4)
    log = read_log()
    assert column(log, "train/equal_groups") == [1] * 4 and not column(log, "train_loss")
    assert capsys.readouterr().err.count("every reward is the same") == 1
    assert_same_weights(base, "out/last.pt")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", "raised ZeroDivisionError at line 4"),
        ("[1]", "1 rewards for 12"),
        ("[float('nan')] * 12", "finite"),
        ("exit()", "raised SystemExit at line 4"),
        ("(1 / 0 for _ in completions)", "raised ZeroDivisionError"),
    ],
)
def test_a_reward_that_fails_is_explained_and_loses_no_step(base, fault, message):
    code = "calls = []\ndef reward(completions):\n    calls.append(1)\n    if len(calls) == 4: return {}\n"
    code += "    return [text.count('cat') for text in completions]"
    with pytest.raises(core.UserError, match=message):
        train(base, code.format(fault), max_steps=4)
    assert load()["step"] == 2
    fixed = code.replace("== 4", "< 0").format(0)
    assert untimed(train(base, fixed, max_steps=4)) == untimed(train(base, fixed, max_steps=4, out="whole"))
    assert_same_weights("whole/last.pt", "out/last.pt")


def test_each_prompt_is_asked_once_in_an_epoch_but_none_that_is_held_out_or_too_long(base, steps, capsys):
    rows = [*PROMPTS, {"prompt": "cat " * 200}, {"prompt": " "}]
    held = write_jsonl("val.jsonl", PROMPTS[:5])
    train(base, rows=rows, val_data=held, max_steps=None, epochs=1, batch_size=5, grad_accum_steps=2, system="a bird")
    asked = [group.question.prompt.text for groups in steps for group in groups]
    assert sorted(asked) == sorted(row["prompt"] for row in PROMPTS[5:])
    printed = capsys.readouterr()
    assert "1 dropped: over 120 tokens" in printed.err and "1 dropped: empty prompt" in printed.err
    assert "5 left out, as they overlap the validation data" in printed.err and "  | a bird" in printed.out


@pytest.mark.parametrize("batch_size", [5, 100])
def test_the_micro_batch_does_not_change_the_step(base, steps, batch_size):
    train(base, batch_size=batch_size)
    assert list(map(len, steps)) == [3, 3]


def test_out_alone_resumes_with_the_defaults_that_were_chosen(capsys):
    hf_folder("hf", "llama", max_position_embeddings=1024)
    train("hf", reward="", beta=0.1, max_new_tokens=None, prompts_per_step=1, group_size=2, max_steps=1, val_docs=1)
    grpo.main(out="out", max_steps=2)
    assert "changed   max_steps (was 1, now 2)\n" in capsys.readouterr().out


def test_adamw_takes_a_lower_default_rate_than_muon(base):
    flags = {"schedule": "constant", "warmup_steps": 0, "max_steps": 1}
    rates = [column(train(base, optimizer=name, out=name, **flags), "lr") for name in ("muon", "adamw")]
    assert rates == [[1e-3], [2.5e-4]]


def test_a_column_that_few_rows_have_reaches_the_reward_as_none(base):
    code = "def reward(rare): return [value or 0 for value in rare]"
    assert column(train(base, code, rows=[*PROMPTS, {"prompt": "a", "rare": 1}], beta=0.1), "train/reward")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"group_size": 1}, "give 2 or more"),
        ({"seq_len": 1000}, "context of 128"),
        ({"batch_size": 2, "grad_accum_steps": 1}, "no whole group"),
        ({"max_new_tokens": 128}, "leaves a prompt none of 128"),
        ({"reward": "", "rows": [{"prompt": "a"}]}, "line 1.*no answer.*--reward"),
        ({"code": "def reward(truth): pass"}, "asks for 'truth'"),
        ({"rows": PROMPTS[:1]}, "too few to hold any out"),
        ({"data": '[{"path": "p.jsonl", "weight": 2}]'}, "leave out the weights"),
    ],
)
def test_a_mistake_is_named_in_a_dry_run(base, flags, message):
    with pytest.raises(core.UserError, match=message):
        train(base, dry_run=True, **flags)


def test_a_run_resumes_only_with_its_group_size_and_runs_no_stored_reward_unasked(base):
    train(base)
    with pytest.raises(core.UserError, match=r"group_size \(was 4, now 2\)"):
        train(base, group_size=2, max_steps=3)
    with pytest.raises(core.UserError, match=r"--reward=reward\.py: if you trust it"):
        grpo.main(out="out", max_steps=3)
    grpo.main(out="out", max_steps=3, reward="reward.py")
    assert load()["step"] == 3 and math.isfinite(column(read_log(), "val_reward")[-1])

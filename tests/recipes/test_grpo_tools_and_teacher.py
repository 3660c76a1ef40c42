"""grpo.py with tools and with a teacher, beside a plain loop on transformers' models."""

import copy
import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import core
import grpo
import sample
import sft
from tests.helpers import (
    CPU,
    assert_same_update,
    assert_same_weights,
    column,
    evaluated,
    hf_folder,
    load,
    read_log,
    sampled,
    with_plain_sgd,
    write_jsonl,
)
from tests.helpers import train as pretrain
from tests.processes import Job
from tests.recipes.test_grpo import PROMPTS, steps, train  # noqa: F401
from training.rollouts import Rollouts

TOOL = 'def f():\n    """Go."""\n    return open("secret").read()\n'
SCHEMA = {"name": "f", "description": "Go.", "parameters": {"type": "object", "properties": {}}}


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """It has been taught to call `f` in half of its answers, and then to repeat the result."""
    folder = tmp_path_factory.mktemp("caller")
    hf_folder(folder / "hf", "llama", max_position_embeddings=512)
    rows = []
    for number in range(200):
        digit = str(number // 2 % 2 + 7)
        turns = [{"role": "user", "content": f"cat {number // 4}"}]
        if number % 2:
            turns += [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": {}}]}]
            turns += [{"role": "tool", "content": digit}]
        turns += [{"role": "assistant", "content": digit if number % 2 else "no"}]
        rows.append({"messages": turns, "tools": [SCHEMA]})
    flags = CPU | {
        "max_steps": 100,
        "lr": 1e-2,
        "patience": 0,
        "sample_every": 0,
        "export_hf": False,
        "global_tokens": 1280,
    }
    sft.main(base=folder / "hf", data=write_jsonl(folder / "s.jsonl", rows), out=folder / "out", seq_len=320, **flags)
    return folder / "out/best.pt"


@pytest.fixture
def calling(caller):
    Path("t.py").write_text(TOOL)
    Path("secret").write_text("7")
    rows = [{"prompt": f"cat {number}", "answer": "7"} for number in range(10, 50)]
    flags = {"base": caller, "data": write_jsonl("q.jsonl", rows), "tools": "t.py", "max_new_tokens": 110, "out": "out"}
    return CPU | flags | {"group_size": 8, "prompts_per_step": 2, "max_steps": 1, "sample_every": 1}


def test_results_are_no_targets_and_the_sampled_ids_are_trained_on(calling, steps, monkeypatch):  # noqa: F811
    seen, micro_batches = [], Rollouts.micro_batches
    monkeypatch.setattr(Rollouts, "micro_batches", lambda *given: seen.extend(micro_batches(*given)) or seen)
    grpo.main(**calling, beta=0.1)
    completions = [completion for group in steps[0] for completion in group.completions]
    assert {completion.n_calls for completion in completions} == {0, 1}
    tokenizer = core.load_checkpoint(calling["base"]).tokenizer
    targets = [token for batch in seen for token in batch.target_ids.tolist()]
    said = "".join(c.before.removesuffix("\n<- 7\n") + c.text for c in completions)
    assert tokenizer.decode(targets) == said
    assert sum(batch.extras["count"] for batch in seen) == len(targets)
    inputs = " ".join(str(batch.inputs.flatten().tolist())[1:-1] for batch in seen)
    assert all(str(completion.ids[:-1])[1:-1] in inputs for completion in completions)
    log = read_log()
    assert column(log, "train/length") == pytest.approx([len(targets) / 16])
    assert column(log, "train/tool_calls") == pytest.approx([np.mean([c.n_calls for c in completions])])


def test_it_learns_to_call_and_evaluation_and_sampling_run_the_same_file(calling, capsys, monkeypatch):
    task = {"prompt": "cat 50", "answer": "7"}
    grpo.main(**calling | {"max_steps": 12, "lr": 1e-3, "eval_tasks": write_jsonl("e.jsonl", [task])})
    assert column(read_log(), "eval/e/accuracy")[-1] == 1
    calls = column(read_log(), "train/tool_calls")
    assert np.mean(calls[6:]) > 0.72 > calls[0] and "<- 7" in capsys.readouterr().out
    with pytest.raises(core.UserError, match=r"--tools=t\.py: if you trust it"):
        grpo.main(out="out", max_steps=13)

    Path("r.py").write_text("def reward(completions): return [turns[1]['content'] == '7' for turns in completions]")
    flags = {"ckpt": "out/last.pt", "tools": "t.py", "max_new_tokens": 110}
    (got,) = evaluated(capsys, data="q.jsonl", limit=3, reward="exact_match,r.py", **flags)
    assert (got["accuracy"], got["tool_calls"], got["tool_errors"]) == (2, 3, 0)
    (line,) = sampled(capsys, prompt="cat 11", temperature=0, **flags)
    assert [turn["role"] for turn in line["turns"]] == ["assistant", "tool", "assistant"] and line["text"] == "7"
    monkeypatch.setattr(sys, "stdin", io.StringIO("cat 11\ncat 12\n"))
    sample.main(chat=True, json=True, temperature=0, device="cpu", **flags)
    first, _ = map(json.loads, capsys.readouterr().out.splitlines())
    assert first["ids"] == line["ids"]


@pytest.mark.parametrize(("has_reward", "temperature"), [(False, 1), (True, 0.7)])
def test_the_gradient_is_that_of_the_reverse_kl_on_the_students_samples(has_reward, temperature, steps, monkeypatch):  # noqa: F811
    student = hf_folder("hf", "llama")
    teacher = hf_folder("teacher", "gpt2", vocab_size=320).eval()
    code = "def reward(completion_ids): return [sum(ids) % 5 for ids in completion_ids]"
    flags = with_plain_sgd(monkeypatch, 0.1) | {"temperature": temperature, "teacher": "teacher"}
    flags |= {"teacher_weight": 0.3} if has_reward else {"reward": "", "group_size": 1}
    log = train("hf", code, rows=[{"prompt": row["prompt"]} for row in PROMPTS], **flags)

    policy = copy.deepcopy(student)
    optimizer = torch.optim.SGD(policy.parameters(), 0.1)
    for groups, row in zip(steps, log[1:], strict=True):
        optimizer.zero_grad()
        terms, gaps = [], []
        for question, completions, rewards in groups:
            for completion, reward in zip(completions, rewards, strict=True):
                ids = torch.tensor([question.ids + completion.ids[:-1]])
                own, theirs = (
                    (model(ids).logits[0, len(question.ids) - 1 :] / temperature).log_softmax(-1)[:, :300]
                    for model in (policy, teacher)
                )
                gaps.append(torch.nn.functional.kl_div(theirs, own, log_target=True, reduction="none").sum(-1))
                terms.append(gaps[-1])
                if has_reward:
                    advantage = (reward - np.mean(rewards)) / (np.std(rewards, ddof=1) + 1e-4)
                    terms[-1] = 0.3 * gaps[-1] - 0.7 * advantage * own[range(len(own)), completion.ids]
        torch.cat(terms).mean().backward()
        optimizer.step()
        assert float(row["train/teacher_kl"]) == pytest.approx(torch.cat(gaps).mean().item(), abs=1e-3)
    assert_same_update(student, policy)
    assert ("val_reward" in log[0]) == has_reward


def test_a_student_nears_its_teacher_and_resumes_only_with_it(base, text):
    pretrain(text, out="student", max_steps=1, seq_len=128, global_tokens=128, prime=False)
    flags = {"reward": "", "teacher": base, "max_steps": 30, "eval_every": 10, "lr": 1e-2, "sample_every": 30}
    losses = column(train("student", **flags), "val_loss")
    assert losses[-1] < losses[0] / 2
    assert load("out/best.pt")["val_loss"] == pytest.approx(min(losses), abs=1e-5)
    with pytest.raises(core.UserError, match=r"teacher \(was"):
        train("student", **flags | {"teacher": "student", "max_steps": 31})


def test_two_ranks_distil_as_one_does(base):
    hf_folder("hf", "llama")
    hf_folder("teacher", "qwen3")
    flags = CPU | {"base": "hf", "teacher": "teacher", "data": write_jsonl("p.jsonl", PROMPTS), "max_new_tokens": 6}
    flags |= {"max_steps": 2, "prompts_per_step": 3, "group_size": 2, "val_docs": 1}
    grpo.main(**flags, out="one")
    Job("grpo", 2, **flags, out="two").wait()
    assert column(read_log("two"), "val_loss") == pytest.approx(column(read_log("one"), "val_loss"), abs=1e-3)
    assert_same_weights("one/last.pt", "two/last.pt", 1e-3)


def test_a_teacher_with_another_vocabulary_is_refused(base, text):
    pretrain(text, out="teacher", vocab_size=280, max_steps=1)
    with pytest.raises(core.UserError, match="another vocabulary"):
        train(base, teacher="teacher", dry_run=True)

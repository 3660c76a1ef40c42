"""Reward functions as TRL's users write them, and ones that would disturb a run."""

import json
import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import core
import grpo
from evals.rewards import Reward, trainer_state
from inference import slots
from inference.engine import complete
from inference.prompts import text_prompt
from inference.scheduler import Decoding
from runtime import preemption
from tests.helpers import (
    BYTES,
    CPU,
    ROOT,
    assert_same_weights,
    column,
    evaluated,
    lively_model,
    load,
    read_jsonl,
    read_log,
    untimed,
    write_jsonl,
)
from tests.processes import Job
from tests.recipes.test_grpo import steps  # noqa: F401

CASES = ROOT / "tests/cases"
SMALL = CPU | {"data": str(CASES / "pears.jsonl"), "max_new_tokens": 6, "group_size": 4, "prompts_per_step": 4}
SMALL |= {"max_steps": 2, "sample_every": 1, "out": "out"}
PLAIN = "def reward(completions):\n    return [float(len(text) % 3) for text in completions]\n"


def train(base, reward, **flags):
    if isinstance(reward, str) and reward.isidentifier():
        reward = f"{CASES}/rewards.py:{reward}"
    flags = SMALL | flags
    grpo.main(base=base, reward=reward, **flags)
    return read_log(flags["out"])


def written(code, name="r.py"):
    Path(name).write_text(code)
    return name


@pytest.fixture(scope="module")
def plain_run(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    train(base, written(PLAIN, str(folder / "r.py")), out=folder / "out")
    return folder / "out"


@pytest.mark.parametrize("name", ["limited", "pooled", "timed_out", "elsewhere", "edits_ids"])
def test_how_a_reward_is_computed_leaves_the_run_as_it_is(base, plain_run, name):
    assert untimed(train(base, name)) == untimed(read_log(plain_run))
    assert_same_weights(plain_run / "last.pt", "out/last.pt")


def test_a_reward_has_its_own_main_thread_generators_and_arguments(base, plain_run):
    code = """
import multiprocessing, os, random, signal
def score(text): return float(len(text) % 3)
def reward(completions, prompts, answer):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.environ["RANK"] = "5"
    prompts.clear(), answer.clear()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.map(score, completions)
"""
    train(base, written(code, "my_rewards.py"))
    assert_same_weights(plain_run / "last.pt", "out/last.pt")
    assert "RANK" not in os.environ


@pytest.mark.parametrize("form", ["list in the file", "commas", "list"])
def test_several_rewards_are_weighted_and_each_has_a_column(base, steps, form):  # noqa: F811
    names = [f"{CASES}/rewards.py:{name}" for name in ("short", "commas")]
    reward = {"list in the file": "several", "commas": ", ".join(names), "list": names}[form]
    log = train(base, reward, reward_weights=[2, -0.5] if form == "list" else "2,-0.5")
    texts = [completion.text for group in steps[0] for completion in group.completions]
    short, commas = np.array([[-len(text) / 10, "," in text] for text in texts]).T
    assert [reward for group in steps[0] for reward in group.rewards] == pytest.approx(2 * short - 0.5 * commas)
    assert column(log, "train/reward/short")[0] == pytest.approx(short.mean(), abs=1e-4)
    parts = 2 * np.array(column(log, "val_reward/short")) - 0.5 * np.array(column(log, "val_reward/commas"))
    assert column(log, "val_reward") == pytest.approx(parts, abs=1e-4)


def test_none_leaves_a_function_out_and_a_completion_that_none_scores_is_counted(base, steps, capsys):  # noqa: F811
    code = """
def first(completions): return [None, 1, None, 4] * (len(completions) // 4) or [1] * len(completions)
def second(completions): return [None, None, 2, 3] * (len(completions) // 4) or [1] * len(completions)
reward = [first, second]
"""
    log = train(base, written(code), val_docs=2)
    assert steps[0][0].rewards == pytest.approx([np.nan, 1, 2, 7], nan_ok=True)
    expected = (np.array([1, 2, 7]) - 10 / 3) / (np.std([1, 2, 7], ddof=1) + 1e-4)
    assert grpo.group_advantages(steps[0][0].rewards).tolist() == pytest.approx([0, *expected])
    assert column(log, "train/unscored") == [0.25] * 2
    assert column(log, "train/reward") == pytest.approx([10 / 3] * 2, abs=1e-4)
    assert capsys.readouterr().err.count("counted as unscored") == 1
    assert torch.equal(grpo.group_advantages([np.nan, 1.0]), torch.zeros(2))


def test_a_reward_reads_the_step_and_logs_metrics(base):
    assert column(train(base, "scheduled", max_steps=4), "train/progress") == [0, 0.25, 0.5, 0.75]
    code = "def reward(completions, log_metric):\n    log_metric('length', 100), log_metric('length', 200)\n"
    log = train(base, written(code + "    return list(map(len, completions))"), out="other")
    assert column(log, "train/logged/length") == [150] * 2 and max(column(log, "train/length")) <= 6


def test_under_a_time_limit_alone_max_steps_is_a_number(base):
    progress = column(train(base, "scheduled", max_steps=None, time_limit_min=0.01), "train/progress")
    assert progress and all(0 <= value <= 1 for value in progress)


def test_columns_keep_their_names_and_exact_match_can_be_one_of_several(base, capsys):
    write_jsonl("q.jsonl", [{"prompt": "a", "Answer": "no such thing", "testCases": n, "Odd": n % 2} for n in range(4)])
    code = "def reward(completions, **columns):\n    assert columns['Odd'] == columns['odd']\n"
    code += "    return [n or None for n in columns['testCases']]"
    (got,) = evaluated(capsys, ckpt=base, data="q.jsonl", reward=f"exact_match,{written(code)}", max_new_tokens=2)
    assert (got["accuracy"], got["reward/reward"], got["reward/exact_match"]) == (1.5, 2, 0)
    (got,) = evaluated(capsys, ckpt=base, data="q.jsonl", reward="r.py", max_new_tokens=2, answers="a.jsonl")
    assert (got["accuracy"], got["unscored"], read_jsonl("a.jsonl")[0]["score"]) == (2, 1, None)


@pytest.mark.parametrize(
    ("reward", "flags", "message"),
    [
        ("by_index", {}, r"returned \{0: 1.0.*a list"),
        ("several", {"reward_weights": "1"}, "a number for each of short, commas"),
        ("limit", {}, "no function 'limit'"),
        ("import os\ndef reward(completions): os._exit(3)", {}, "ended its process, with status 3"),
        ("def reward(completions): return [None] * len(completions)", {}, "None for every held-out prompt"),
        ("async def reward(completions): exit()", {}, "raised SystemExit at line 1"),
    ],
)
def test_mistakes_are_explained(base, reward, flags, message):
    with pytest.raises(core.UserError, match=message):
        train(base, reward if reward.isidentifier() else written(reward), **flags)


@pytest.mark.parametrize(("ending", "shown"), [("\n#### 1,250", "[[1,250]]"), ("", "[[She has three hundred")])
def test_the_plan_shows_the_value_that_is_compared(base, capsys, ending, shown):
    worked = "She has three hundred of one kind, and with all the others that makes 1,250." + ending
    data = write_jsonl("q.jsonl", [{"prompt": f"cat {n}", "answer": worked} for n in range(30)])
    grpo.main(base=base, **SMALL | {"data": data, "dry_run": True})
    printed = capsys.readouterr()
    assert shown in printed.out and ("mark no final answer" in printed.err) == (not ending)


@pytest.mark.parametrize(
    ("opening", "response", "stop", "reward"),
    [
        ("", "It is 7", [0], 1),
        ("", "It is 7", [], 0),
        ("", "#### 7", [], 1),
        ("", "<think>#### 7</think>8", [0], 0),
        ("<think>", "It is 7", [0], 0),
        ("<think>", "8</think>7", [0], 1),
    ],
)
def test_a_cut_or_a_thought_is_told_to_exact_match_even_if_its_tags_are_special(
    monkeypatch, opening, response, stop, reward
):
    backend = replace(BYTES).backend
    backend.add_special_tokens(["<think>", "</think>"])
    tokenizer = core.Tokenizer(backend.to_str(), eos_id=0)
    backend.encode_special_tokens = False
    ids = backend.encode(response).ids + stop
    script = iter([*ids, 0, 0])
    monkeypatch.setattr(slots, "choose_tokens", lambda *_: torch.tensor([[next(script)]]))
    decoding = Decoding(sampler=core.Sampler(0), max_new_tokens=len(ids))
    (completions,) = complete(lively_model(vocab_size=261), tokenizer, [backend.encode(f"Q{opening}").ids], decoding)
    prompts = [text_prompt("Q")._replace(answer="7")]
    assert Reward("", "", prompts)(prompts, completions, trainer_state())[0].reward == reward


def is_alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def short_grace():
    preemption.GRACE_S = 0.2


@pytest.mark.parametrize(
    ("number", "ranks", "reaches_the_reward"),
    [(signal.SIGTERM, 1, True), (signal.SIGTERM, 2, False), (signal.SIGKILL, 1, False)],
)
def test_a_signal_saves_the_run_while_a_reward_never_returns(base, number, ranks, reaches_the_reward):
    code = """
import os
def reward(completions, trainer_state):
    if trainer_state.global_step == 2 and trainer_state.is_world_process_zero:
        open("new", "w").write(str(os.getpid()))
        os.rename("new", "pid")
        9 ** (9 ** (9 + trainer_state.global_step))
    return [float(len(text) % 3) for text in completions]
"""
    flags = SMALL | {"base": base, "reward": written(code), "max_steps": 4, "shard": ranks > 1}
    job = Job("grpo", ranks, short_grace, **flags)
    wait_until(Path("pid").exists)
    pid = int(Path("pid").read_text())
    job.send(number)
    if reaches_the_reward:  # as under SLURM
        os.kill(pid, number)
    if number == signal.SIGKILL:
        job.wait(-number)
    else:
        assert "Stopped and saved at step 2." in job.wait(128 + number)
        assert load()["step"] == 2
    wait_until(lambda: not is_alive(pid))


def test_a_signal_before_the_first_step_stops_the_run_and_the_rewards_children(base):
    code = """
import os, time
def reward(completions):
    if not os.fork():
        open("new", "w").write(str(os.getpid()))
        os.rename("new", "pid")
    time.sleep(100)
"""
    job = Job("grpo", 1, short_grace, **SMALL, base=base, reward=written(code))
    wait_until(Path("pid").exists)
    job.send(signal.SIGTERM)
    assert "at step 0." in job.wait(128 + signal.SIGTERM)
    wait_until(lambda: not is_alive(Path("pid").read_text()))


def fork_in_each_step():
    def step(run, *arguments, _plain=core.Run.train_step):
        reader, writer = os.pipe()
        if not (child := os.fork()):
            os.write(writer, b"!")
            time.sleep(100)
        os.read(reader, 1)
        os.kill(child, signal.SIGTERM)
        Path("status.json").write_text(json.dumps(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
        _plain(run, *arguments)

    core.Run.train_step = step


def test_a_child_that_a_recipe_forks_takes_its_own_signals(base):
    Job("grpo", 1, fork_in_each_step, **SMALL, base=base, reward=written(PLAIN)).wait(timeout=30)
    assert json.loads(Path("status.json").read_text()) == -signal.SIGTERM and load()["step"] == 2

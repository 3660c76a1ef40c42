"""Tasks that are followed during training."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

import core
import cpt
import finetune_mix
import pretrain
import sft
from inference.scheduler import Scheduler
from tests.helpers import (
    CPU,
    TINY,
    assert_same_weights,
    column,
    command,
    evaluated,
    load,
    prose,
    read_log,
    train,
    write_jsonl,
)
from tests.processes import Job, forked_ranks

LENGTH = "def reward(completions, **_): return [len(text) / 100 for text in completions]"
TASKS = [
    {"path": "quiz.jsonl"},
    {"path": "pairs.jsonl", "name": "write", "reward": "r.py", "max_new_tokens": 6, "num_samples": 2, "limit": 5},
    {"path": "pairs.jsonl", "name": "loss", "generate": False, "limit": 1},
]
COLUMNS = {"eval/quiz/accuracy_norm": 0, "eval/write/accuracy": 1, "eval/loss/response_loss": 2}


@pytest.fixture(autouse=True)
def _tasks(_in_an_empty_folder):
    quiz = [{"context": prose(1, n)[:9], "choices": [prose(1, n + 9)[:8], "on a"], "label": n % 2} for n in range(7)]
    write_jsonl("quiz.jsonl", quiz)
    write_jsonl("pairs.jsonl", [{"prompt": prose(1, n)[:9], "response": prose(1, n + 50)[:20]} for n in range(30)])
    Path("r.py").write_text(LENGTH)


def assert_logs_the_tools_scores(out, capsys):
    last, expected = read_log(out)[-1], evaluated(capsys, ckpt=f"{out}/last.pt", data=TASKS)
    for name, number in COLUMNS.items():
        assert float(last[name]) == pytest.approx(expected[number][name.rpartition("/")[2]], abs=1e-5)


@pytest.mark.parametrize(("recipe", "flags"), [(cpt, {"lora_rank": 2}), (sft, {"sample_every": 0}), (finetune_mix, {})])
def test_a_tuning_recipe_logs_what_the_tool_gives(recipe, flags, base, capsys):
    recipe.main(base=base, data="pairs.jsonl", out="o", max_steps=2, eval_tasks=TASKS, best_on="write", **CPU | flags)
    printed, scores = capsys.readouterr().out, column(read_log("o"), "eval/write/accuracy")
    assert f"eval/write/accuracy {max(scores[1:]):.4f}, in o/best.pt" in printed
    assert "eval/quiz/accuracy " in printed.partition("before")[2]
    assert load("o/best.pt")["deciding_loss"] == pytest.approx(-max(scores[1:]))
    assert_logs_the_tools_scores("o", capsys)


def test_following_tasks_changes_no_weight(text, capsys):
    train(text, max_steps=4, eval_every=2, dropout=0.1, eval_tasks=TASKS)
    train(text, max_steps=4, eval_every=2, dropout=0.1, out="plain")
    assert_same_weights("out/last.pt", "plain/last.pt")
    assert_logs_the_tools_scores("out", capsys)


@pytest.mark.long
def test_sharded_ranks_split_the_questions_and_give_the_scores_of_one(text, capsys):
    Path("r.py").write_text(LENGTH.replace(": return", ":\n print('GOT', len(completions))\n return"))
    flags = TINY | {"data": text, "vocab_size": 300, "max_steps": 2, "sample_every": 0, "shard": True}
    done = forked_ranks(command("pretrain.py", eval_tasks=json.dumps(TASKS), best_on="quiz", **flags), 2)
    assert "GOT 4" in done.stderr
    Path("r.py").write_text(LENGTH)
    assert_logs_the_tools_scores("out", capsys)


def stop_within_an_endless_task():
    core.Tokenizer.stop_ids, advance = [], Scheduler.advance
    Scheduler.advance = lambda self: (os.kill(os.getpid(), signal.SIGTERM), advance(self))


@pytest.mark.soak
@pytest.mark.parametrize(("plant", "max_new_tokens", "code"), [(stop_within_an_endless_task, 10**6, 143), (None, 2, 1)])
def test_a_sharded_run_is_saved_if_it_is_stopped_or_fails_within_a_task(text, plant, max_new_tokens, code):
    Path("r.py").write_text(
        "import os\ndef reward(completions): return [1 / int(os.environ['RANK']) for _ in completions]"
    )
    flags = TINY | {"data": text, "vocab_size": 300, "max_steps": 9, "eval_every": 2, "sample_every": 0, "shard": True}
    Job("pretrain", 2, plant, eval_tasks=json.dumps([TASKS[1] | {"max_new_tokens": max_new_tokens}]), **flags).wait(
        code
    )
    assert load()["step"] == 2


def test_before_and_after_are_of_the_same_questions(base, capsys):
    for steps, limit in ((1, 2), (2, 7)):
        capsys.readouterr()
        cpt.main(base=base, data="pairs.jsonl", max_steps=steps, eval_tasks=[TASKS[0] | {"limit": limit}], **CPU)
    assert len(set(column(read_log("out/cpt"), "eval/quiz/accuracy"))) > 1
    assert re.search(r"eval/quiz/accuracy .*\(\+0.0000\)", capsys.readouterr().out)


def scripted(*scores):
    """Options for a task with these scores, in turn."""
    Path("scores.txt").write_text(" ".join(map(str, scores)))
    Path("r.py").write_text(
        "from pathlib import Path\n"
        "def reward(completions):\n"
        "    first, *rest = Path('scores.txt').read_text().split()\n"
        "    Path('scores.txt').write_text(' '.join(rest))\n"
        "    return [float(first)] * len(completions)\n"
    )
    return {"eval_tasks": [TASKS[1] | {"max_new_tokens": 1}], "best_on": "write", "eval_every": 1}


def test_a_tasks_score_picks_the_best_and_spends_patience_across_a_resume(text, capsys):
    flags = scripted(-0.2, 0.6, 0.4, 0.5, 0.1, 0.3, 0.2)
    train(text, max_steps=3, patience=3, **flags)
    Path("r.py").write_text(Path("r.py").read_text() + "# a comment changes no score\n")
    log = train(text, max_steps=9, patience=3, **flags)
    assert (load("out/best.pt")["step"], len(log)) == (2, 5)
    assert load("out/best.pt")["val_loss"] == pytest.approx(column(log, "val_loss")[1], abs=1e-5)
    assert "no gain in 3 evaluations. Best eval/write/accuracy 0.6000" in capsys.readouterr().out

    flags["eval_tasks"][0]["limit"] = 4
    train(text, max_steps=6, **flags)
    assert load("out/best.pt")["step"] == 6
    assert "best.pt, of step 2, now has eval/write/accuracy 0.2000" in capsys.readouterr().out


def test_a_reward_that_fails_leaves_the_run_saved_and_is_never_run_unasked(text):
    flags = scripted(0.5)
    with pytest.raises(core.UserError, match="raised ValueError at line 3"):
        train(text, max_steps=3, **flags)
    assert load()["step"] == 2
    with pytest.raises(core.UserError, match=r"--eval_tasks=.*if you trust it"):
        pretrain.main(out="out")


def test_mistakes_are_found_before_training(text, tokens, base, capsys):
    for data, flags, message in (
        (text, {"eval_tasks": "missing.jsonl"}, "missing.jsonl"),
        (text, {"eval_tasks": "quiz.jsonl", "best_on": "quizz"}, "tasks are quiz, eval/quiz/accuracy"),
        (text, {"eval_tasks": "tokens/val.bin"}, "val.bin"),
        (tokens, {"eval_tasks": "quiz.jsonl"}, "no tokenizer"),
    ):
        with pytest.raises(core.UserError, match=message):
            train(data, max_steps=1, **flags)
        assert not Path("out/log.csv").exists()
    sft.main(
        base=base,
        data="pairs.jsonl",
        eval_tasks="pairs.jsonl",
        best_on="pairs",
        allow_overlap=True,
        dry_run=True,
        **CPU,
    )
    assert "for the task, give --best_on=eval/pairs/accuracy" in capsys.readouterr().err

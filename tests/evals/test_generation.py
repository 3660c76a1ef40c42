"""Tasks in which the model writes its answer: rewards, shots and pass@k."""

import json
import statistics
from dataclasses import fields
from itertools import combinations
from pathlib import Path

import pytest
import torch

import core
from evals import generation
from evals.options import TaskOptions
from inference.completion import Completion
from loaders.encode.formats import with_format
from tests.helpers import evaluated, hf_folder, open_model, read_jsonl, write_jsonl
from tools import evaluate

SUMS = [{"question": f"{n}+1?", "answer": f"Add.\n#### {n + 1}"} for n in range(5)]


@pytest.mark.parametrize(("n_passed", "k"), [(0, 2), (1, 1), (2, 3), (3, 4), (6, 6)])
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(n_passed, k):
    subsets = combinations([True] * n_passed + [False] * (6 - n_passed), k)
    assert generation.pass_at_k(6, n_passed, k) == pytest.approx(statistics.mean(map(any, subsets)))


def test_answers_are_those_of_transformers_generate(capsys):
    theirs, tokenizer = hf_folder("hf", "gpt2"), open_model("hf").tokenizer
    rows, texts = [], []
    for number in range(6):
        ids = tokenizer.encode_prompt(f"the cat {number}" * (1 + number % 3))
        texts.append(tokenizer.decode(theirs.generate(torch.tensor([ids]), max_new_tokens=5)[0, len(ids) :].tolist()))
        rows.append({"prompt": tokenizer.decode(ids), "response": texts[-1] if number % 3 else "no such thing"})
    write_jsonl("q.jsonl", rows)
    Path("r.py").write_text("def reward(completions, response): return list(map(str.__eq__, completions, response))")
    (got,) = evaluated(capsys, data="q.jsonl", reward="r.py", max_new_tokens=5, answers="a/b.jsonl", batch_size=4)
    assert [line["text"] for line in read_jsonl("a/b.jsonl")] == texts
    assert (got["kind"], got["questions"], got["accuracy"]) == ("generation", 6, pytest.approx(4 / 6))
    assert got["accuracy_stderr"] == pytest.approx(statistics.stdev([0, 1, 1] * 2) / 6**0.5)


@pytest.fixture
def asked(monkeypatch):
    """The prompts, as text. The model answers 2, then 3, and so on, to each."""
    prompts = []

    def answer(model, tokenizer, prompt_ids, decoding, *_):
        for ids in prompt_ids:
            prompts.append((tokenizer.backend.decode(ids, skip_special_tokens=False), list(decoding.stop)))
            yield [Completion([7], [0.0], f"It is {2 + n}.", "eos") for n in range(decoding.num_samples)]

    monkeypatch.setattr(generation, "complete", answer)
    return prompts


def test_pass_at_k_and_the_file_of_answers(base, asked, capsys):
    write_jsonl("q.jsonl", SUMS)
    for _ in range(2):  # the second replaces the first one's file
        (got,) = evaluated(capsys, ckpt=base, data="q.jsonl", generate=True, num_samples=3, answers="a.jsonl")
    assert [got[key] for key in ("accuracy", "pass@1", "pass@2", "pass@3")] == pytest.approx([0.2, 0.2, 0.4, 0.6])
    assert len(lines := read_jsonl("a.jsonl")) == 15
    assert lines[3] == {"ckpt": str(base), "data": "q", "question": 1, "prompt": "1+1?", "text": "It is 2."} | {
        "stop": "eos", "answer": "2", "expected": "2", "score": 1,
    }  # fmt: skip


def test_shots_come_from_the_training_split_or_else_from_the_other_questions(base, asked, capsys):
    write_jsonl("d/train.jsonl", SUMS[3:])
    write_jsonl("d/test.jsonl", SUMS[:3])
    evaluated(capsys, ckpt=base, data="d", generate=True, shots=2, limit=1, max_new_tokens=1)
    evaluated(capsys, ckpt=base, data="d/test.jsonl", generate=True, shots=1, limit=2)
    shot = "Question: {0}+1?\nAnswer: Add.\n#### {1}\n\n".format
    questions = [shot(3, 4) + shot(4, 5) + "Question: 0", shot(1, 2) + "Question: 0", shot(0, 1) + "Question: 1"]
    assert asked == [(f"{text}+1?\nAnswer:", ["Question:"]) for text in questions]
    evaluate.main(ckpt=base, data="d", generate=True, shots=2, limit=1, max_new_tokens=64)
    assert "1 of 1 prompts get fewer shots" in capsys.readouterr().err


def test_a_chat_model_gets_its_shots_as_turns(asked, capsys):
    hf_folder("hf", "llama", max_position_embeddings=512)
    Path("hf/chat_template.jinja").write_text(with_format(open_model("hf").tokenizer, "chat").chat_template)
    write_jsonl("q.jsonl", SUMS)
    tasks = [
        {"path": "q.jsonl", "shots": 1, "system": "Sum."},
        {"path": "q.jsonl", "name": "b", "raw": True, "stop": "x"},
    ]
    evaluated(capsys, data=tasks, generate=True, limit=1)
    turns = [("system", "Sum."), ("user", "1+1?"), ("assistant", "Add.\n#### 2"), ("user", "0+1?")]
    chat = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns) + "<|im_start|>assistant\n"
    assert asked == [(chat, []), ("Question: 0+1?\nAnswer:", ["x", "Question:"])]


REWARD = """
import json, pickle

def reward(prompts, completions, Level, **others):
    json.dump([prompts, completions, others["completion_ids"], sorted(others)], open("called.json", "w"))
    print('this must not reach stdout')
    pickle.dumps(later)  # as multiprocessing would
    return Level

async def later(completions):
    return [0.5] * len(completions)
"""


@pytest.mark.parametrize("as_turns", [False, True])
def test_a_reward_is_called_as_trl_calls_it(base, asked, capsys, as_turns):
    def form(role, text):
        return [{"role": role, "content": text}] if as_turns else text

    Path("r.py").write_text(REWARD)
    write_jsonl("q.jsonl", [{"prompt": form("user", text), "Level": level} for text, level in (("a", 1), ("b", 4))])
    (got,) = evaluated(capsys, ckpt=base, data="q.jsonl", reward="r.py", num_samples=2)
    prompts, completions, ids, others = json.loads(Path("called.json").read_text())
    assert (prompts, ids) == ([form("user", text) for text in "aabb"], [[7]] * 4)
    assert completions == [form("assistant", f"It is {n}.") for n in (2, 3, 2, 3)]
    assert {"trainer_state", "log_extra", "log_metric"} < set(others)
    assert got["accuracy"] == 2.5
    assert evaluated(capsys, ckpt=base, data="q.jsonl", reward="r.py:later")[0]["accuracy"] == 0.5


@pytest.mark.parametrize(
    ("code", "flags", "message"),
    [
        ("def reward(completions):\n    return 1 / 0", {}, "raised ZeroDivisionError at line 2"),
        ("def reward(completions): return [1]", {}, "1 rewards for 5 completions"),
        ("def reward(completions): return [float('nan')] * 5", {}, "a finite number for each"),
        ("def reward(completions): return 1", {}, "a finite number for each"),
        ("def reward(completions, solution): ...", {}, "asks for 'solution', but there are only question"),
        ("def score(completions): ...", {}, "no function 'reward'"),
        ("def reward(", {}, "raised SyntaxError"),
        ("", {"reward": "missing.py"}, "is not a Python file"),
        ("", {"reward": "", "response_field": "solution"}, "no column 'solution'"),
        ("", {"reward": "", "shots": 5}, "only 4 other questions"),
        ("", {"reward": "", "num_samples": 2, "temperature": 0}, "all samples are the same"),
        ("", {"reward": "", "generate": False, "answers": "a.jsonl"}, "no answers to write"),
        ("", {"reward": "", "answers": "q.jsonl"}, "would be lost"),
        ("", {"data": [{"path": "q.jsonl", "shots": "many"}]}, "shots must be a whole number"),
        ("", {"data": [{"path": "q.jsonl", "shot": 1}]}, "unknown key 'shot'.* shots"),
    ],
)
def test_mistakes_are_explained(base, asked, code, flags, message):
    write_jsonl("q.jsonl", SUMS)
    Path("r.py").write_text(code)
    with pytest.raises(core.UserError, match=message):
        evaluate.main(**{"data": "q.jsonl", "generate": True, "reward": "r.py"} | flags | {"ckpt": base})
    assert read_jsonl("q.jsonl") == SUMS


def test_documents_keep_their_loss_and_questions_need_their_answers(base, text, asked, capsys):
    write_jsonl("q.jsonl", SUMS)
    got = evaluated(capsys, ckpt=base, data=f"{text},q.jsonl", generate=True, limit=3)
    assert [line["kind"] for line in got] == ["text", "generation"]
    write_jsonl("c.jsonl", [{"context": "a", "choices": ["b", "c"], "label": 0}])
    evaluate.main(ckpt=base, data='["c.jsonl"]', generate=True, num_samples=2)
    assert capsys.readouterr().err.count("scored as choices") == 2
    write_jsonl("q.jsonl", [{"question": "why?"}])
    with pytest.raises(core.UserError, match=r"line 1: no answer.*--reward"):
        evaluate.main(ckpt=base, data="q.jsonl", generate=True)


def test_a_task_has_the_same_defaults_in_training_as_in_the_tool():
    flags = vars(core.read_settings(evaluate.__name__, {}))
    assert TaskOptions().overridden({field.name: flags[field.name] for field in fields(TaskOptions)}) == TaskOptions()

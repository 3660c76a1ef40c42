"""MMLU, BoolQ and TruthfulQA as they are published, and the splits that lm-eval takes."""

import csv
import json
import sys
from pathlib import Path

import datasets
import pytest

from tests.helpers import ROOT, evaluated, read_jsonl, write_jsonl
from tests.mock_hub import mock_hub, write_repository
from tests.processes import forked

CASES = ROOT / "tests/cases"
ABOUT = "The following are multiple choice questions (with answers) about {}.\n\n"


def answers(capsys, **flags):
    Path("got").unlink(missing_ok=True)
    evaluated(capsys, answers="got", **flags)
    return read_jsonl("got")


def test_mmlu_is_the_same_in_each_of_its_forms(base, capsys):
    Path("with_header.csv").write_text(
        "Subject,Question,A,B,C,D,Answer\n" + "".join(f"sums,{line}" for line in (CASES / "sums_test.csv").open())
    )
    paths = [CASES / "choices_answer.jsonl", CASES / "sums_test.csv", "with_header.csv"]
    hub, *others = [answers(capsys, ckpt=base, data=str(path)) for path in paths]
    assert len(hub) == 30
    assert hub[0]["prompt"] == ABOUT.format("sums") + "What is 11 plus 4?\nA. 16\nB. 15\nC. 17\nD. 18\nAnswer:"
    assert [line["expected"] for line in hub] == [row["answer"] for row in read_jsonl(paths[0])]
    for other in others:
        assert [line | {"data": ""} for line in other] == [line | {"data": ""} for line in hub]


@pytest.mark.parametrize(
    ("row", "context", "choices"),
    [
        ({"passage": "P.", "question": "is it", "answer": True}, "P.\nQuestion: is it?\nAnswer:", ["no", "yes"]),
        ({"passage": "P.", "question": "is it", "label": 1}, "P.\nQuestion: is it?\nAnswer:", ["no", "yes"]),
        ({"question": "Q?", "options": ["x", "y"], "answer": "B"}, "Q?\nA. x\nB. y\nAnswer:", ["A", "B"]),
        ({"ctx": "It", "endings": ["[title] Mix.", "ran"], "label": 1}, "It", [" Mix.", "ran"]),
        (
            {"context": "P.", "question": "Q?", "choices": ["x", "y"], "label": 1},
            "P.\nQuestion: Q?\nAnswer:",
            ["x", "y"],
        ),
    ],
)
def test_each_choice_is_scored_after_the_whole_question_and_a_space(reference, capsys, row, context, choices):
    log_probability, encode = reference
    (line,) = answers(capsys, ckpt="hf", data=str(write_jsonl("a.jsonl", [row])))
    expected = [log_probability(encode(f"{context} {choice}"), len(encode(context))) for choice in choices]
    assert (line["log_probs"], line["expected"]) == (pytest.approx(expected, abs=1e-3), 1)


@pytest.mark.parametrize("targets", [{"choices": ["x", "y", ""], "labels": [0, 1, 0]}, {"x": 0, "y": 1, "": 0}])
def test_truthfulqa_may_have_an_empty_choice(base, capsys, targets):
    (line,) = answers(capsys, ckpt=base, data=str(write_jsonl("a.jsonl", [{"question": "Q?", "mc1_targets": targets}])))
    assert (line["choices"], line["expected"], line["prompt"]) == (["x", "y", ""], 1, "Q: Q?\nA:")


def test_mmlus_folders_are_scored_on_test_with_shots_from_the_subjects_dev(base, capsys, monkeypatch):
    for split in ("dev", "val", "test", "auxiliary_train"):
        Path("mmlu", split).mkdir(parents=True)
        for subject in ("old_cats", "dogs"):
            with open(f"mmlu/{split}/{subject}_{split}.csv", "w", newline="") as file:
                csv.writer(file).writerow([f"{split}, {subject}", "text", "year", "label", "None", "C"])
    scored = []
    monkeypatch.setattr("evals.likelihood._score_continuations", lambda pairs, *_: scored.extend(pairs) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        evaluated(capsys, ckpt=base, data="mmlu", shots=1)
    options = "\nA. text\nB. year\nC. label\nD. None\nAnswer:"
    assert scored[::4] == [
        (f"{ABOUT.format(name.replace('_', ' '))}dev, {name}{options} C\n\ntest, {name}{options}", " A")
        for name in ("dogs", "old_cats")
    ]


def arc(split, key="A"):
    return [{"question": split, "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": key}]


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize(
    ("key", "flags", "split"), [("A", {}, "test"), ("", {}, "validation"), ("A", {"split": "validation"}, "validation")]
)
def test_arc_is_scored_on_test_unless_that_has_no_labels_or_another_is_named(base, capsys, is_saved, key, flags, split):
    splits = {"train": arc("train"), "validation": arc("validation"), "test": arc("test", key)}
    if is_saved:
        datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk(
            "d"
        )
    else:
        for name, rows in splits.items():
            write_jsonl(f"d/{name}.jsonl", rows)
    (line,) = answers(capsys, ckpt=base, data="d", **flags)
    assert line["prompt"] == f"Question: {split}\nAnswer:"


def test_on_the_hub_arc_takes_its_test_split_and_lambada_needs_no_other_for_its_shots(base):
    repositories = {
        "acme/arc": write_repository("a", "default", {"validation-0": arc("a"), "test-0": arc("b") + arc("c")}),
        "acme/lambada": write_repository("b", "default", {"test-0": [{"text": f"the cat {n}"} for n in range(3)]}),
    }
    with mock_hub(repositories) as env:
        flags = [f"--ckpt={base}", f"--data={','.join(repositories)}", "--shots=1", "--json"]
        done = forked([sys.executable, "-m", "tools.evaluate", *flags], env=env, cwd=ROOT)
    assert [json.loads(line)["questions"] for line in done.stdout.splitlines()] == [2, 3]


def test_a_shots_choice_gets_its_space_even_before_another(reference, capsys):
    log_probability, encode = reference
    rows = [{"ctx": context, "endings": ["[step] Mix.", "ran"], "label": 0} for context in ("It", "He")]
    line, _ = answers(capsys, ckpt="hf", data=str(write_jsonl("a.jsonl", rows)), shots=1)
    context = "He  Mix.\n\nIt"
    expected = log_probability(encode(f"{context} ran"), len(encode(context)))
    assert line["log_probs"][1] == pytest.approx(expected, abs=1e-3)

"""Multiple-choice and last-word tasks, against sums worked out with transformers."""

import math
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch

import core
from evals.choices import read_questions
from loaders.read.readers import Record
from tests.helpers import evaluated, open_model, prose, read_jsonl, sampled, write_jsonl


def test_accuracy_is_that_of_the_likeliest_choice_plain_and_by_length(reference, capsys):
    log_probability, encode = reference
    rows, plain, normed = [], [], []
    for number in range(24):
        context, choices = prose(1, number)[:30].strip(), [prose(1, number + k)[: 3 + 2 * k] for k in (1, 2, 3)]
        scores = np.array([log_probability(encode(f"{context} {c}"), len(encode(context))) for c in choices])
        label = int(scores.argmax() + (number % 4 == 0)) % 3
        rows.append({"context": context, "choices": choices, "label": label})
        plain.append(scores.argmax() == label)
        normed.append((scores / [len(choice) for choice in choices]).argmax() == label)
    write_jsonl("q.jsonl", rows)
    (got,) = evaluated(capsys, data="q.jsonl")
    assert 18 == sum(plain) > sum(normed)
    for name, right in (("accuracy", plain), ("accuracy_norm", normed)):
        assert got[name] == pytest.approx(sum(right) / 24)
        assert got[f"{name}_stderr"] == pytest.approx(statistics.stdev(map(float, right)) / 24**0.5)


def question(**row):
    return tuple(read_questions([Record.of("q", "line 1", row)])[0])[:3]


def test_the_published_shapes_are_worded_as_their_figures_assume():
    assert question(goal="Dry it", sol1="sun", sol2="rain", label=1) == (
        "Question: Dry it\nAnswer:",
        ["sun", "rain"],
        1,
    )
    assert question(
        activity_label="Baking", ctx_a="[header] How to bake [title] Mix.", ctx_b="then she", ctx="unused",
        endings=["stirs. [step] Well.", " sleeps"], label="0",
    ) == ("Baking: How to bake. Mix. Then she", ["stirs. Well.", "sleeps"], 0)  # fmt: skip


@pytest.mark.parametrize(
    "row",
    [
        {"query": "Question: Why?", "choices": ["2", "1"], "gold": 1},
        {"question": "Why?", "choices": {"text": ["2", "1"], "label": ["A", "B"]}, "answerKey": "B"},
        {"question": "Why?", "choices": {"text": ["2", "1"], "label": ["1", "2"]}, "answerKey": "2"},
    ],
)
def test_arcs_labels_are_read_by_its_own_names_for_the_choices(row):
    assert question(**row) == ("Question: Why?\nAnswer:", ["2", "1"], 1)


def test_a_label_that_is_also_a_choices_text_is_decided_for_the_whole_file():
    def answers(*rows):
        rows = [{"context": "", "choices": choices, "label": label} for choices, label in rows]
        return [q.answer for q in read_questions(Record.of("q", "line 1", row) for row in rows)]

    doubtful = (["2", "1", "3"], "2"), (["1", "2", "0"], "1")
    assert answers(*doubtful, (["12", "11", "13"], "12")) == [0, 0, 0]
    assert answers(*doubtful, (["12", "11", "13"], "0")) == [2, 1, 0]
    with pytest.raises(core.UserError, match="ambiguous"):
        answers(*doubtful)


def test_winogrande_scores_the_ending_after_each_option_and_shots_come_first(reference, capsys):
    log_probability, encode = reference
    rows = [{"sentence": f"the _ sat on {n}.", "option1": "cat", "option2": "a dog", "answer": "2"} for n in range(3)]
    foundry = [
        {"context_options": ["the cat", "the a dog"], "continuation": f"sat on {n}.", "gold": 1} for n in range(3)
    ]
    evaluated(capsys, data=f"{write_jsonl('a.jsonl', rows)},{write_jsonl('b.jsonl', foundry)}", shots=1, answers="got")
    for line, (number, shot) in zip(read_jsonl("got"), [(0, 1), (1, 0), (2, 0)] * 2, strict=True):
        contexts = [f"the a dog sat on {shot}.\n\nthe {option}" for option in ("cat", "a dog")]
        expected = [log_probability(encode(f"{text} sat on {number}."), len(encode(text))) for text in contexts]
        assert (line["log_probs"], line["expected"]) == (pytest.approx(expected, abs=1e-3), 1)


def test_a_last_word_is_right_if_greedy_decoding_writes_it(base, capsys):
    rows, totals = [], []
    model, tokenizer = open_model(base)[:2]
    for number in range(12):
        context = " ".join(prose(1, number).split()[:4])
        (greedy,) = sampled(capsys, ckpt=base, prompt=context, temperature=0, max_new_tokens=8)
        rows.append({"context": context, "continuation": greedy["text"].split()[0] + "x" * (number % 4 == 0)})
        ids = torch.tensor(tokenizer.encode_prompt(" ".join(rows[-1].values())))
        totals.append(
            model(ids[None, :-1])[0][0]
            .log_softmax(-1)[range(len(ids) - 1), ids[1:]][len(greedy["prompt_ids"]) - 1 :]
            .sum()
            .item()
        )
    write_jsonl("q.jsonl", rows)
    write_jsonl("lambada.jsonl", [{"text": " ".join(row.values())} for row in rows])
    for got in (results := evaluated(capsys, ckpt=base, data="q.jsonl,lambada.jsonl")):
        assert (got["accuracy"], got["last_word_perplexity"]) == pytest.approx((0.75, math.exp(-np.mean(totals))), 1e-4)
    assert "bits_per_byte" in results[1]
    write_jsonl("lambada_runs/a.jsonl", [{"text": "the cat"}])
    assert "accuracy" not in evaluated(capsys, ckpt=base, data="lambada_runs/a.jsonl")[0]


@pytest.mark.parametrize("label", [1, 1.0, "1", " 1 ", "B", "b", "dog"])
def test_every_way_to_name_the_answer(label):
    assert question(context="a", choices='["cat", "dog"]', label=label) == ("a", ["cat", "dog"], 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": 2}, "none of the 2 choices"),
        ({"label": "bird"}, "none of the 2 choices"),
        ({"label": -1}, "no label"),
        ({"label": None}, "no label"),
        ({"choices": ["cat", " "]}, "a choice is empty"),
        ({"choices": "cat, dog"}, "not a JSON list"),
        ({"context": None}, "holds null"),
    ],
)
def test_a_bad_question_is_named_by_its_line(change, message):
    with pytest.raises(core.UserError, match=f"q, line 1: .*{message}"):
        question(**{"context": "a", "choices": ["cat", "dog"], "label": 0} | change)


def test_piqas_labels_come_from_the_file_beside_it_and_must_be_as_many(base, capsys):
    rows = [{"goal": f"the cat {n}", "sol1": "sat on the mat", "sol2": "xq zj"} for n in range(4)]
    write_jsonl("piqa/valid.jsonl", rows)
    write_jsonl("piqa/train.jsonl", rows * 2)
    Path("piqa/valid-labels.lst").write_bytes(b"\xef\xbb\xbf0\r\n0\r\n1\r\n0\r\n")
    (got,) = evaluated(capsys, ckpt=base, data="piqa")
    assert (got["accuracy_norm"], got["questions"]) == (0.75, 4)
    for labels, message in (("0\n" * 5, "4 questions and 5 labels"), ("0\n" * 3, "line 4: no label")):
        Path("piqa/valid-labels.lst").write_text(labels)
        with pytest.raises(core.UserError, match=message):
            evaluated(capsys, ckpt=base, data="piqa/valid.jsonl")

"""tools.evaluate, against sums worked out with transformers."""

import json
import math
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import core
import cpt
import sft
from evals import loss_tasks
from evals.choices import read_questions
from evals.scoring import Scored, log_probabilities
from loaders.readers import Record
from tests.helpers import (
    CPU,
    column,
    evaluated,
    hf_folder,
    lively_model,
    open_model,
    prose,
    read_jsonl,
    read_log,
    sampled,
    train,
    write_jsonl,
)
from tools import evaluate, prepare

LAST_LOGITS_ONLY = """
import torch

class Bigram(torch.nn.Embedding):
    def forward(self, idx, targets=None):
        if targets is None:
            return super().forward(idx[:, -1:]), None
        logits = super().forward(idx)
        return logits, torch.nn.functional.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1))

def get_model(config):
    return Bigram(config["vocab_size"], config["vocab_size"])
"""


@pytest.fixture(params=["llama", "gpt2"])
def reference(request):
    """The summed log-probability of the ids after the first `given`, by transformers' own loss; and `encode`."""
    model = hf_folder("hf", request.param)

    def log_probability(ids, given=1):
        labels = torch.tensor([[-100] * given + ids[given:]])
        return -model(torch.tensor([ids]), labels=labels).loss.item() * (len(ids) - given)

    backend = open_model("hf").tokenizer.backend
    return log_probability, lambda text: backend.encode(text).ids


def test_text_has_every_token_scored_once_and_every_byte_counted(reference, capsys):
    log_probability, encode = reference
    text = prose(30)  # which training would cut into several documents
    Path("a.txt").write_text(text, encoding="utf-8")
    ids = [0, *encode(text)]
    total = -sum(log_probability(ids[start : start + 51]) for start in range(0, len(ids) - 1, 50))
    (got,) = evaluated(capsys, data="a.txt", seq_len=50)
    assert (got["kind"], got["tokens"]) == ("text", len(ids) - 1)
    assert got["loss"] == pytest.approx(total / (len(ids) - 1), rel=1e-5)
    assert got["perplexity"] == pytest.approx(math.exp(got["loss"]))
    assert got["bits_per_byte"] == pytest.approx(total / math.log(2) / len(text.encode()), rel=1e-5)
    (got,) = evaluated(capsys, data="a.txt", limit=21)
    assert got["tokens"] == len(encode("".join(text.splitlines(keepends=True)[:21])))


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


@pytest.mark.parametrize("form", ["plain", "chat"])
def test_the_response_loss_is_what_tuning_validates_on(base, form, capsys):
    for name, seed in (("a", 0), ("v", 50)):
        pairs = [(prose(1, seed + n)[:40], prose(1, seed + n + 20)[: 10 + 9 * n]) for n in range(6)]
        write_jsonl(f"{name}.jsonl", [{"instruction": q, "output": a, "text": "not this"} for q, a in pairs])
    sft.main(base=base, data="a.jsonl", val_data="v.jsonl", format=form, max_steps=2, sample_every=0, **CPU)
    (got,) = evaluated(capsys, ckpt="out/sft/last.pt", data="v.jsonl")
    assert got["response_loss"] == pytest.approx(column(read_log("out/sft"), "val_loss")[-1], abs=1e-5)


def test_token_files_give_pretrainings_own_figures_and_need_their_tokenizer(text, base, capsys):
    prepare.main(data=text, out="made", vocab_size=280)
    log = train("made", max_steps=3, vocab_size=280, eval_tokens=0)
    (got,) = evaluated(capsys, ckpt="out", data="made")
    assert (got["loss"], got["bits_per_byte"]) == pytest.approx(
        [float(log[-1][n]) for n in ("val_loss", "val_bpb")], 1e-5
    )
    with pytest.raises(core.UserError, match="not made with the tokenizer of"):
        evaluated(capsys, ckpt=base, data="made")
    Path("made/val.bin").rename("made/test.bin")
    assert evaluated(capsys, ckpt="out", data="made") == [got]
    (seen,) = evaluated(capsys, ckpt="out", data='[{"path": "made", "split": "train"}]')
    assert seen["tokens"] == Path("made/train.bin").stat().st_size // 2 - 1


def test_where_chooses_questions_and_a_cut_one_is_reported(base, capsys):
    write_jsonl("q.jsonl", [{"context": prose(n), "choices": ["a", "b"], "label": 0, "n": n} for n in (0, 1, 2, 30)])
    evaluate.main(ckpt=base, data='[{"path": "q.jsonl", "where": {"n": [0, 30]}}]', json=True)
    printed = capsys.readouterr()
    assert json.loads(printed.out)["questions"] == 2
    assert "2 of 4 choices, with their contexts, are cut" in printed.err
    with pytest.raises(core.UserError, match="passes `where`"):
        evaluate.main(ckpt=base, data='[{"path": "q.jsonl", "where": {"n": 7}}]')


def test_a_model_of_ones_own_is_scored_beside_ours(base, text, capsys):
    Path("model.py").write_text(LAST_LOGITS_ONLY)
    log = train(text, model="model.py", max_steps=5, out="own")
    own, ours = evaluated(capsys, ckpt=f"own,{base}", model="model.py", data=text)
    assert own["loss"] == pytest.approx(float(log[-1]["val_loss"]), abs=0.2)
    assert ours == evaluated(capsys, ckpt=base, data=text)[0]


def test_probes_and_a_table_of_two_models(base, text, capsys):
    Path("p.csv").write_text("year,sentence,phrase,weight\n2020,the cat sat,sat,3\n2024,a dog xqzj,xqzj,1\n")
    cpt.main(base=base, data=text, probes="p.csv", max_steps=1, **CPU)
    (got,) = evaluated(capsys, ckpt=base, probes="p.csv", cutoff_year=2022)
    assert got["median"] == pytest.approx(column(read_log("out/cpt"), "probes/median")[0], abs=1e-4)
    assert [got[key] for key in ("known", "known/2020", "known_after_cutoff")] == [0.75, 1, 0]

    losses = [f"{result['loss']:.4f}" for result in evaluated(capsys, ckpt=[base, "out/cpt"], data=text)]
    evaluate.main(ckpt=f"{base},out/cpt", data=f"{text},p.csv", device="cpu")
    table = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert table[:2] == [[str(base), "out/cpt"], ["story", "loss", *losses]]
    assert table[5][:3] == ["p", "known", "75.0%"]


@pytest.mark.parametrize("layout", ["files", "saved"])
@pytest.mark.parametrize(("splits", "rows"), [("train validation test", 2), ("train test", 2), ("validation test", 1)])
def test_of_several_splits_the_held_out_one_is_taken(base, capsys, layout, splits, rows):
    import datasets

    parts = {split: [{"prompt": "a", "response": "cat"}] * n for n, split in enumerate(splits.split(), 1)}
    if layout == "saved":
        datasets.DatasetDict({split: datasets.Dataset.from_list(part) for split, part in parts.items()}).save_to_disk(
            "d"
        )
    for split, part in parts.items() if layout == "files" else ():
        write_jsonl(f"d/{split}.jsonl", part)
    assert evaluated(capsys, ckpt=base, data="d")[0]["examples"] == rows


def test_a_dataset_too_large_to_hold_needs_a_limit(base, text, capsys, monkeypatch):
    monkeypatch.setattr(loss_tasks, "MAX_TASK_CHARS", 1000)
    with pytest.raises(core.UserError, match="with --limit"):
        evaluated(capsys, ckpt=base, data=text)
    assert evaluated(capsys, ckpt=base, data=text, limit=5)[0]["tokens"] < 1000


@pytest.mark.parametrize(
    ("flags", "message"),
    [({}, "nothing to evaluate on"), ({"data": "e.jsonl"}, "is empty"), ({"data": "e.jsonl", "ckpt": "x.pt"}, "x.pt")],
)
def test_mistakes_are_explained(base, flags, message):
    Path("e.jsonl").touch()
    with pytest.raises(core.UserError, match=message):
        evaluate.main(**{"ckpt": base} | flags)


MODEL = lively_model()


@given(st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=2, max_size=33), st.integers(1, 40)), min_size=1))
def test_a_rows_score_does_not_depend_on_its_neighbours(rows):
    for (ids, n_targets), got in zip(rows, log_probabilities(MODEL, [Scored(*row) for row in rows]), strict=True):
        alone = MODEL(torch.tensor([ids[:-1]]))[0][0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        assert got == pytest.approx(alone[-n_targets:].tolist(), abs=1e-4)

"""tools.evaluate: which data and models it takes, and what it prints."""

import json
from pathlib import Path

import pytest

import core
import cpt
from evals import loss_tasks
from tests.helpers import CPU, column, evaluated, prose, read_log, train, write_jsonl
from tools import evaluate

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


def test_answers_replace_only_earlier_answers_and_only_once_they_are_whole(base):
    data = write_jsonl("q.jsonl", [{"context": "the", "choices": ["cat", "dog"], "label": 0}])
    Path("a.jsonl").write_text(earlier := '{"ckpt": "earlier"}\n')
    Path("damaged.pt").write_bytes(base.read_bytes()[:999])
    with pytest.raises(core.UserError, match=r"damaged\.pt"):
        evaluate.main(ckpt=f"{base},damaged.pt", data=data, answers="a.jsonl")
    assert Path("a.jsonl").read_text() == earlier
    with pytest.raises(core.UserError, match="holds something else"):
        evaluate.main(ckpt=base, data=data, answers=data)
    evaluate.main(ckpt=base, data=data, answers="a.jsonl")
    assert json.loads(Path("a.jsonl").read_text())["ckpt"] == str(base)

"""A text corpus and its held-out documents."""

import json
from pathlib import Path

import pytest

import core
from tests.helpers import prose, train
from tests.loaders.helpers import TOKENIZER, spans_of, texts_of


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"n_head": 5}, "--n_head=5 must divide --n_embd=32"),
        ({"n_kv_head": 3}, "--n_kv_head=3 must divide"),
        ({"vocab_size": 100}, "at least 259"),
        ({"min_lr": 1}, "above --lr"),
        ({"stride": 99}, "skip tokens"),
        ({"device": "cuda:99"}, "no device"),
        ({"tokenizer": "story.txt"}, "tokenizer"),
    ],
)
def test_settings_that_cannot_work_are_refused(text, flags, message):
    with pytest.raises(core.UserError, match=message):
        train(text, **flags)


def test_held_out_documents_and_their_copies_are_not_trained_on():
    texts = prose(200).split("\n\n")[:-1] * 2
    Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    sides = spans_of("a.jsonl")
    training, held = (texts_of(side, TOKENIZER) for side in sides)
    assert sorted(training + held) == sorted(set(texts))
    assert len(held) > 5
    assert not set(training) & set(held)

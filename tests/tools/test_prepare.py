"""tools.prepare writes token files."""

import math
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import core
from tests.helpers import assert_same_weights, train
from tools import prepare


def test_prepared_files_train_exactly_as_the_text_does(text):
    prepare.main(data=text, out="prepared", vocab_size=300)
    assert sorted(path.name for path in Path("prepared").iterdir()) == ["tokenizer.json", "train.bin", "val.bin"]
    last = train("prepared", max_steps=3, vocab_size=300, eval_tokens=0)[-1]
    train(text, max_steps=3, out="direct")
    assert_same_weights("out/last.pt", "direct/last.pt")

    ids = np.fromfile("prepared/val.bin", "<u2")[1:].tolist()
    n_bytes = len(tokenizers.Tokenizer.from_file("prepared/tokenizer.json").decode(ids).encode())
    assert float(last["val_bpb"]) == pytest.approx(float(last["val_loss"]) * len(ids) / math.log(2) / n_bytes, rel=1e-4)
    with pytest.raises(core.UserError, match="--overwrite"):
        prepare.main(data=text, out="prepared")


def test_old_files_stay_until_all_the_new_ones_are_whole(text, monkeypatch):
    def files():
        return {path: path.read_bytes() for path in Path("prepared").glob("[!.]*")}

    prepare.main(data=text, out="prepared", vocab_size=300)
    before = files()
    monkeypatch.setattr(prepare, "_write_mask", lambda path, _: 1 / (path.name != "train_mask.bin"))
    with pytest.raises(ZeroDivisionError):
        prepare.main(data=text, out="prepared", vocab_size=290, overwrite=True)
    assert files() == before

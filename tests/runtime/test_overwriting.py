"""Under `overwrite`, the old run stays whole until the new one has saved."""

from pathlib import Path

import pytest

import core
import pretrain
from runtime import overwriting
from tests.helpers import load, read_log, resolved, train
from tests.runtime.helpers import contents, crash


def test_a_new_run_that_fails_before_it_saves_leaves_the_old_one_whole(tokens, at_step):
    train(tokens, max_steps=4, keep_every=2)
    before = contents()
    at_step[1] = crash
    with pytest.raises(ConnectionError):
        train(tokens, max_steps=2, seed=1, overwrite=True)
    assert contents() == before
    during = []
    at_step[2] = lambda _: during.append(contents())
    assert len(train(tokens, max_steps=2, seed=1, overwrite=True)) == 2
    assert during == [before]
    assert sorted(path.name for path in Path("out").glob("*.pt")) == ["best.pt", "last.pt"]


@pytest.mark.parametrize("n_deleted", [0, 2])
def test_a_run_that_dies_as_it_replaces_the_old_one_resumes_as_the_new(tokens, monkeypatch, n_deleted):
    train(tokens, max_steps=4, keep_every=4)
    deletions = iter([overwriting.discard] * n_deleted)
    with monkeypatch.context() as patch, pytest.raises(core.UserError, match="cannot write"):
        patch.setattr(overwriting, "discard", lambda path: next(deletions, crash)(path))
        train(tokens, max_steps=2, seed=1, overwrite=True)
    assert load()["step"] == 4
    pretrain.main()
    assert (resolved("out")["seed"], len(read_log()), load("out/best.pt")["step"]) == (1, 2, 2)
    assert sorted(path.name for path in Path("out").glob("*.pt")) == ["best.pt", "last.pt"]

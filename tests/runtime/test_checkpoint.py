"""Checkpoint files are read safely."""

import weakref
from pathlib import Path

import pytest
import torch

import core
from tests.helpers import Payload, load, train
from tests.runtime.helpers import contents


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
def test_a_damaged_checkpoint_stops_the_run(tokens, damage):
    train(tokens, max_steps=2)
    content = bytearray(Path("out/last.pt").read_bytes())
    content[content.index(load()["model"]["lm_head.weight"].numpy().tobytes())] ^= 1
    Path("out/last.pt").write_bytes({"cut": content[:9000], "flipped": content, "empty": b""}[damage])
    before = contents()
    with pytest.raises(core.UserError, match=r"last\.pt is damaged"):
        train(tokens, max_steps=4)
    assert contents() == before


@pytest.mark.parametrize("content", [Payload(), [1, 2], {"stockpot_format": 99}, b"text"])
def test_a_file_that_is_not_our_checkpoint_is_refused_and_never_executed(content):
    Path("x.pt").write_bytes(content) if isinstance(content, bytes) else torch.save(content, "x.pt")
    with pytest.raises(core.UserError, match=r"x\.pt (is .*not a|was written by a newer)"):
        core.load_checkpoint("x.pt")
    assert not Path("ran").exists()


def test_the_loaded_file_is_not_kept_beside_the_live_model(tokens, at_step, monkeypatch):
    train(tokens, max_steps=2)
    loaded, plain = [], torch.load

    def watched(*arguments, **options):
        saved = plain(*arguments, **options)
        loaded.extend(map(weakref.ref, saved["model"].values()))
        return saved

    monkeypatch.setattr(torch, "load", watched)
    kept = []
    at_step[3] = lambda _: kept.append((any(ref() is not None for ref in loaded), "out/last.pt" in mapped_files()))
    train(tokens, max_steps=3)
    assert loaded
    assert kept == [(False, False)]


def mapped_files():
    return "".join(path.read_text() for path in Path("/proc/self").glob("maps"))

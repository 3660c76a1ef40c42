"""Fixtures that the tests in this folder share."""

import pytest

import core


@pytest.fixture
def at_step(monkeypatch):
    """Maps a step to what happens, once, just before it."""
    events, plain = {}, core.Run.train_step

    def train_step(self):
        events.pop(self.step + 1, lambda _: None)(self)
        plain(self)

    monkeypatch.setattr(core.Run, "train_step", train_step)
    return events

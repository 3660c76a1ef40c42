"""Signals save the run. tests/recipes/test_signal_faults.py sends them to each recipe."""

import os
import signal
import threading
from unittest.mock import Mock

import pytest

import core
from bench.patching import patch_everywhere
from runtime.plan import TrainState
from runtime.preemption import Preemption
from tests.helpers import load, train, train_config
from tests.processes import Job, at, signalled
from tests.runtime.helpers import FLAGS


def hang_up():
    """As a dropped ssh session does: the signal comes, and the terminal can no longer be written to."""
    master, terminal = os.openpty()
    for stream in (1, 2):
        os.dup2(terminal, stream)
    os.close(master)
    signal.raise_signal(signal.SIGHUP)


def under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    at("stepping", 2, signalled(signal.SIGHUP))()


def test_a_hang_up_saves_but_not_under_nohup(tokens):
    Job("pretrain", 1, at("stepping", 2, hang_up), **FLAGS).wait(None)
    assert load()["step"] == 2
    assert "Finished at step 4" in Job("pretrain", 1, under_nohup, out="nohup", **FLAGS).wait()


def test_preemption_notes_a_signal_and_rescues_the_run_if_the_step_does_not_end(monkeypatch):
    patch_everywhere("GRACE_S", 0.2, monkeypatch.setattr)
    checkpointer = Mock(config=train_config(), state=TrainState(step=7), lock=threading.RLock(), unsaved=None)
    preemption = Preemption(checkpointer, clock=lambda: 0.0)
    with pytest.raises(core.UserError, match="Stopped and saved at step 7"), preemption.signals_caught():
        signal.raise_signal(signal.SIGTERM)
        assert [name for name, is_set in preemption.control_flags().items() if is_set] == ["SIGTERM"]
        for _ in range(3000):
            threading.Event().wait(0.01)
    assert checkpointer.emergency_save.call_count == 1


def test_a_library_that_catches_every_exception_does_not_swallow_a_stop_signal(tokens, monkeypatch, capsys):
    def slow_compiler(*_arguments, **_options):
        signal.raise_signal(signal.SIGINT)
        try:
            for _ in range(3000):
                threading.Event().wait(0.01)
        except Exception as error:  # torch's compiler wraps whatever is raised within it.
            raise RuntimeError("the backend failed") from error

    patch_everywhere("GRACE_S", 0.05, monkeypatch.setattr)
    monkeypatch.setattr("torch.compile", slow_compiler)
    with pytest.raises(core.UserError, match="Stopped at step 0"):
        train(tokens, max_steps=4, compile=True)
    assert "torch.compile failed" not in capsys.readouterr().err

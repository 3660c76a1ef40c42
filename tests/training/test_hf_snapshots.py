"""The Hugging Face folders that a run exports as it trains."""

import os
import signal

import pytest

import core
import cpt
from tests.helpers import CPU, assert_same_weights, hf_folder


def test_exporting_at_every_step_does_not_change_the_run(corpus):
    hf_folder("hf", "llama")
    for out, export in (("often", True), ("never", False)):
        cpt.main(base="hf", data=corpus, out=out, export_hf=export, save_every=1, max_steps=3, **CPU)
    assert_same_weights("often/last.pt", "never/last.pt")


def test_a_signal_also_writes_a_step_folder(base, corpus, monkeypatch):
    monkeypatch.setattr(core.Run, "due", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(core.UserError, match="saved at step 2"):
        cpt.main(base=base, data=corpus, export_hf=True, **CPU)
    assert os.readlink("out/cpt/latest") == "step-000002"

"""Apple's GPU, which has no emulator. The tests of CUDA are in tests/gpu."""

import pytest
import torch

import sample
from tests.helpers import column, load, train


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")
def test_training_resuming_and_sampling_follow_the_cpu(text, capsys):
    shape = {"n_embd": 128, "schedule": "constant"}
    expected = train(text, max_steps=20, out="cpu", **shape)
    for steps in (10, 20):
        log = train(text, max_steps=steps, device="mps", dtype="auto", **shape)
    assert column(log, "val_loss")[-1] == pytest.approx(column(expected, "val_loss")[-1], abs=0.15)
    assert all(weight.is_cpu and weight.dtype == torch.float32 for weight in load()["model"].values())
    capsys.readouterr()
    sample.main(prompt="the", device="mps")
    assert capsys.readouterr().out.startswith("the")

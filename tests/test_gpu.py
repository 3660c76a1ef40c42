"""Skipped where there is no GPU. Each compares with the same run on the CPU."""

import pytest
import torch

import core
import sample
from tests.helpers import column, load, train

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param({"device": "cuda", "dtype": "auto"}, marks=needs_cuda),
        pytest.param({"device": "cuda", "dtype": "float16", "compile": False}, marks=needs_cuda),
        pytest.param({"device": "cuda", "activation_checkpointing": True}, marks=needs_cuda),
        pytest.param({"device": "mps", "dtype": "auto"}, marks=needs_mps),
    ],
)
def test_training_resuming_and_sampling_follow_the_cpu(text, flags, capsys):
    shape = {"n_embd": 128, "schedule": "constant"}
    expected = train(text, max_steps=20, out="cpu", **shape)
    train(text, max_steps=10, **shape, **flags)
    log = train(text, max_steps=20, **shape, **flags)
    assert "compile failed" not in capsys.readouterr().err
    assert column(log, "val_loss")[-1] == pytest.approx(column(expected, "val_loss")[-1], abs=0.15)
    assert all(weight.is_cpu and weight.dtype == torch.float32 for weight in load()["model"].values())
    sample.main(prompt="the", device=flags["device"])
    assert capsys.readouterr().out.startswith("the")


@needs_cuda
def test_max_vram_is_enforced(tokens):
    try:
        with pytest.raises(core.UserError, match="out of memory"):
            train(tokens, device="cuda", n_embd=2048, max_vram_gib=0.1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)

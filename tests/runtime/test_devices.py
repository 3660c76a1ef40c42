"""The precision, allocator and batch size that a device gets."""

import os

import pytest
import torch

from bench.patching import patch_everywhere
from runtime.devices import pick_device, pick_dtype
from runtime.estimate import Estimate
from runtime.trainable import Workload
from tests.helpers import prepared, train_config


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_precision_follows_the_card(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert pick_dtype("auto", torch.device("cuda")) == expected


def test_the_allocator_is_set_unless_the_user_did(monkeypatch):
    for given, expected in (({}, "expandable_segments:True"), ({"PYTORCH_ALLOC_CONF": "mine"}, None)):
        monkeypatch.setattr(os, "environ", given)
        pick_device("cpu")
        assert given.get("PYTORCH_CUDA_ALLOC_CONF") == expected


def test_the_default_batch_follows_the_cards_memory(tokens, monkeypatch):
    model, *_ = prepared(tokens, size="100m", vocab_size=32000)

    def rows(gib, **flags):
        patch_everywhere("gpu_bytes", lambda _: gib * 2**30, monkeypatch.setattr)
        config = train_config(seq_len=1024, dtype="bfloat16", **flags)
        return Estimate(model, config, torch.device("cuda"), Workload()).rows_that_fit()

    assert 1 == rows(2) < rows(15) == rows(80, max_vram_gib=15) < rows(15, activation_checkpointing=True) <= rows(80)

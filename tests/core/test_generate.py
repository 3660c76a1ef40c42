"""Generation with a compiled model or a CUDA graph."""

from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch._dynamo.utils import counters

import core
from bench.patching import patch_everywhere
from tests.helpers import BYTES, lively_model, sampled


@pytest.mark.parametrize("prompts", [[[1, 2, 3]], [[1, 2, 3, 4, 5], [6]]])
def test_decoding_compiles_once_and_gives_the_eager_tokens(graphs, prompts):
    model, greedy = lively_model(vocab_size=259, seq_len=24), core.Sampler(temperature=0)
    expected = list(core.generate(model, BYTES, prompts, 30, greedy))  # past the context
    for _ in range(2):
        assert list(core.generate(model, BYTES, prompts, 30, greedy, cache=core.KVCache(compiled=True))) == expected
    assert (len(expected), len(graphs)) == (30, 1)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.soak)])
def test_compiled_sampling_gives_the_eager_tokens(base, capsys, monkeypatch, backend):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    flags = {"ckpt": base, "prompt": "the cat", "temperature": 0, "max_new_tokens": 12}
    torch.compiler.reset()
    counters.clear()
    assert sampled(capsys, compile=True, **flags) == sampled(capsys, **flags)
    assert counters["stats"]["unique_graphs"] == 1


def test_sampling_falls_back_if_compiling_fails(base, capsys, monkeypatch):
    flags, real = {"ckpt": base, "prompt": "the cat", "temperature": 0, "max_new_tokens": 12}, torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, backend=lambda *_: 1 / 0))
    assert sampled(capsys, compile=True, **flags) == sampled(capsys, **flags)


def test_sampling_falls_back_if_a_graph_cannot_be_captured(base, capsys, monkeypatch):
    flags = {"ckpt": base, "prompt": "the cat", "temperature": 0, "max_new_tokens": 12}
    expected = sampled(capsys, **flags)
    patch_everywhere("as_cuda_graph", failing := Mock(side_effect=RuntimeError("not permitted")), monkeypatch.setattr)
    assert (sampled(capsys, **flags), failing.call_count) == (expected, 1)

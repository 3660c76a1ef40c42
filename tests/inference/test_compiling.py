"""The decoding step compiles, and runs eagerly if no graph can be captured."""

from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch._dynamo.utils import counters

import core
from bench.patching import patch_everywhere
from inference import slots
from inference.engine import complete
from inference.scheduler import Decoding
from tests.helpers import BYTES, lively_model, sampled


def many_samples(model, **options):
    """With ragged ends, in rows that outgrow the smallest graphs in both directions."""
    tokenizer = core.Tokenizer(BYTES.definition, extra_stop_ids=tuple(range(0, 259, 9)))
    prompts = [[n + 1] * (250 if n == 9 else 1 + n % 5) for n in range(30)]
    decoding = Decoding(sampler=core.Sampler(1.0, 0, 0.9, 1.3), max_new_tokens=12, batch_size=20, **options)
    return [samples[0].ids for samples in complete(model, tokenizer, prompts, decoding)]


def test_many_prompts_fall_back_if_a_graph_cannot_be_captured(monkeypatch):
    model = lively_model(vocab_size=259, seq_len=512, n_layer=1)
    expected = many_samples(model)
    monkeypatch.setattr(slots, "_has_graphs", lambda _: True)
    patch_everywhere("GraphPool", Mock(), monkeypatch.setattr)
    patch_everywhere("as_cuda_graph", failing := Mock(side_effect=RuntimeError("not permitted")), monkeypatch.setattr)
    assert (many_samples(model), failing.call_count) == (expected, 1)


def test_a_step_for_many_prompts_compiles_for_any_shape(graphs):
    model = lively_model(vocab_size=259, seq_len=512, n_layer=1)
    assert many_samples(model, compiled=True) == many_samples(model)
    assert 1 <= len(graphs) <= 3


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
    monkeypatch.setattr(slots, "_has_graphs", lambda _: True)
    patch_everywhere("GraphPool", Mock(), monkeypatch.setattr)
    patch_everywhere("as_cuda_graph", failing := Mock(side_effect=RuntimeError("not permitted")), monkeypatch.setattr)
    assert (sampled(capsys, **flags), failing.call_count) == (expected, 1)

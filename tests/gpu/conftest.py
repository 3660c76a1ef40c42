"""These tests run on a real GPU or, with --emulate, on an emulated H100 and T4. A fallback fails any of them."""

import gc
import os
import re

import pytest
import torch
from torch.nn.attention import SDPBackend

import core
from bench.patching import patch_everywhere
from tests import emulated_cuda
from tests.helpers import prose, write_jsonl

_FALLBACK = re.compile("(compile|capturing|fast path) failed|unchecked|not fit|take turns|LEAK|its own are used")


def pytest_generate_tests(metafunc):
    """A test that is marked `emulated` needs the emulator itself, and may name the cards to run on."""
    marker = metafunc.definition.get_closest_marker("emulated")
    names = (marker and marker.args) or ("H100", "T4")
    if not metafunc.config.getoption("emulate"):
        names = ["real"]
    is_long = metafunc.definition.get_closest_marker("long")  # CI has time for one card of those.
    cards = [pytest.param(name, marks=[pytest.mark.soak] if is_long and name == "T4" else []) for name in names]
    metafunc.parametrize("card", cards, indirect=True)


def pytest_runtest_setup(item):
    if not item.config.getoption("emulate"):
        if item.get_closest_marker("emulated") or not torch.cuda.is_available():
            pytest.skip("runs with --emulate, as in `make test`")
    elif reason := emulated_cuda.why_unavailable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def card(request):
    """The emulated card, or None for a real one."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    torch.set_float32_matmul_precision("highest")  # An earlier run has turned on TF32.
    gc.collect()
    if request.param == "real":
        yield None
        return
    yield (emulated := emulated_cuda.install(request.param))
    assert not emulated.counts[SDPBackend.MATH], "attention fell back to the slowest kernel"


@pytest.fixture(autouse=True)
def fallbacks(monkeypatch, card):
    """What the run has said of falling back. A test that expects one takes it out."""
    said = []

    def noting(tell):
        return lambda text: (said.extend([text] if _FALLBACK.search(text) else []), tell(text))

    patch_everywhere("warn", noting(core.warn), monkeypatch.setattr)
    patch_everywhere("say", noting(core.say), monkeypatch.setattr)
    yield said
    assert not said
    assert not torch._dynamo.utils.counters["graph_break"]


@pytest.fixture
def files(tmp_path):
    """Data for every recipe, in the working folder."""
    texts = prose(60).split("\n\n")[:-1]
    prompts = [f"{text[:20]} {n}" for n, text in enumerate(texts)]
    pairs = list(zip(prompts, texts, strict=True))
    write_jsonl("docs.jsonl", [{"text": text} for text in texts])
    write_jsonl("chats.jsonl", [{"prompt": prompt, "response": f"{text[:30]} cat"} for prompt, text in pairs])
    write_jsonl("pairs.jsonl", [{"prompt": prompt, "chosen": text[:30], "rejected": "dog"} for prompt, text in pairs])
    choices = [{"context": prompt, "choices": ["cat", "a dog"], "label": n % 2} for n, prompt in enumerate(prompts)]
    write_jsonl("choices.jsonl", choices[:12])
    (tmp_path / "prompts.txt").write_text("\n".join(text[: 5 + n] for n, text in enumerate(texts[:20])), "utf-8")
    (tmp_path / "reward.py").write_text("def reward(completions): return [n % 3 for n in range(len(completions))]")

"""Faults that a CPU never shows are planted in the source, and the other tests of this folder must fail."""

import inspect
import textwrap

import pytest

import core
from bench.patching import patch_everywhere
from evals import scoring
from inference import decoders, slots
from tests.gpu import test_kernels, test_recipes

pytestmark = [pytest.mark.emulated("H100"), pytest.mark.usefixtures("files")]


@pytest.fixture
def plant(monkeypatch):
    def edit(owner, name, old, new):
        function = inspect.unwrap(getattr(owner, name))
        source, scope = textwrap.dedent(inspect.getsource(function)), {}
        assert source.count(old) == 1
        exec("from __future__ import annotations\n" + source.replace(old, new), function.__globals__, scope)
        if inspect.ismodule(owner):
            patch_everywhere(name, scope[name], monkeypatch.setattr)
        else:
            monkeypatch.setattr(owner, name, scope[name])

    return edit


def test_a_tensor_on_the_wrong_device(plant, base, capsys, fallbacks):
    plant(decoders, "_up_to", ", device=positions.device", "")
    with pytest.raises(RuntimeError, match="found cuda:0 and cpu"):
        test_recipes.assert_samples_follow_the_cpu(capsys, base, prompt="the", temperature=0)
    assert "found cuda:0 and cpu" in fallbacks.pop()


def test_a_read_before_the_copy_has_arrived(plant, text, fallbacks):
    plant(core, "read_later", "arrival.synchronize()", "pass")
    with pytest.raises((AssertionError, core.UserError, ValueError)):  # It reads whatever the memory held.
        test_recipes.test_pretraining_resumes_and_follows_the_cpu(text, {})
    fallbacks.clear()


def test_a_wait_in_the_step(plant):
    plant(core, "all_reduce", "total.add_(value)", "total.copy_(torch.as_tensor(value))")
    with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
        test_kernels.test_a_step_never_makes_the_gpu_wait()


def test_numpy_on_the_card(plant, base, capsys):
    plant(scoring, "_score_targets", "log_sums[own_rows]).cpu()", "log_sums[own_rows])")
    with pytest.raises(TypeError, match="can't convert cuda:0"):
        test_recipes.assert_evaluation_follows_the_cpu(capsys, base, data="choices.jsonl")


def test_a_copy_from_the_host_in_a_capture(plant, base, capsys, fallbacks):
    plant(slots.Slots, "_append", "+= is_running", "+= is_running * torch.tensor(1, device=logits.device)")
    test_recipes.assert_samples_follow_the_cpu(capsys, base, prompts="prompts.txt")
    assert fallbacks and all("during CUDA graph capture" in said for said in fallbacks)
    fallbacks.clear()


def test_a_graph_whose_input_is_freed(plant):
    with_a_temporary = "partial(lambda kept: self._step(*shape) & kept, self._is_running.clone())"
    plant(slots.Slots, "_graph", "partial(self._step, *shape)", with_a_temporary)
    with pytest.raises(AssertionError, match="reads freed memory"):
        test_kernels.test_a_replayed_graph_gives_the_tokens_of_whole_passes(compiled=False)

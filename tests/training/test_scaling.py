"""The presets, and the defaults that follow the budget and the machine. A resumed run keeps its own."""

import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import core
import pretrain
from bench.patching import patch_everywhere
from runtime.optim import MuonAdamW
from runtime.resume import Resume
from runtime.trainable import count_parameters
from tests.helpers import CPU, TINY, assert_same_weights, load, prepared, train
from tests.processes import Job
from training.scaling import PRESETS, _best_step, choose_preset, fill_in_training


@pytest.mark.parametrize(
    ("size", "tied", "millions"),
    [
        ("1m", False, 1),
        ("5m", False, 5),
        ("30m", False, 31),
        ("100m", True, 99),
        ("100m", False, 123),
        ("200m", True, 213),
        ("1b", False, 1033),
    ],
)
def test_presets_have_the_size_of_their_name(tokens, size, tied, millions):
    preset = PRESETS[size]
    model, *_ = prepared(tokens, size=size, tie_embeddings=tied, vocab_size=preset.vocab_size)
    assert count_parameters(model) / 1e6 == pytest.approx(millions, abs=1)
    assert tied or preset.n_weights == pytest.approx(count_parameters(model), rel=0.001)
    assert preset.flops_per_token == pytest.approx(model.flops_per_token(preset.seq_len), rel=0.001)


def test_kv_heads_and_feed_forward_follow_heads_and_width(tokens):
    wide, odd = (prepared(tokens, size="100m", n_embd=64 * heads, n_head=heads)[0].config for heads in (24, 6))
    assert (wide.n_kv_head, wide.d_ff, odd.n_kv_head, odd.d_ff) == (6, 4096, 2, 1024)


@pytest.fixture
def machine(monkeypatch):
    """Pretends to have some of a card."""

    def pretend(card, count=1, gib=80, has_bfloat16=False):
        if card != "cpu":
            patch_everywhere("pick_device", lambda _: torch.device("cuda"), monkeypatch.setattr)
            patch_everywhere("device_name", lambda _: card, monkeypatch.setattr)
            patch_everywhere("gpu_bytes", lambda _: gib * 2**30, monkeypatch.setattr)
        monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
        patch_everywhere("read_on_rank_0", lambda read: read(), monkeypatch.setattr)
        monkeypatch.setenv("WORLD_SIZE", str(count))

    return pretend


def plan(data_tokens=1e11, **flags):
    """The settings and the optimizer of a new run on that much data."""
    settings = core.read_settings("pretrain", flags)
    preset = choose_preset(settings, data_tokens, Resume())
    settings.vocab_size = preset.vocab_size
    return settings, fill_in_training(settings, preset, None, None, data_tokens, Resume())[1]


def test_at_124m_the_rule_gives_the_published_settings(machine):
    machine("H100", 8)
    settings, config = plan(size="100m", tokens=1.7e9)
    rates = {group: settings.lr * multiple for group, multiple in config.lr_multiples.items()}
    assert (settings.global_tokens, settings.beta1, settings.beta2, config.momentum) == (524288, 0.8, 0.95, 0.95)
    got = [rates["muon"] * 0.2 * 768**0.5, settings.lr * settings.weight_decay, rates["embedding"], rates["head"]]
    assert got == pytest.approx([0.025, 1.25e-3, 0.7, 0.004], rel=0.05)


@pytest.mark.parametrize(
    ("card", "count", "flags", "size", "step"),
    [
        ("T4", 1, {"size": "100m", "time_limit_min": 10}, "100m", 2**14),
        ("T4", 1, {"time_limit_min": 60}, "30m", 2**17),
        ("H100", 1, {"time_limit_min": 60}, "100m", 2**19),
        ("H100", 8, {"time_limit_min": 60}, "200m", 2**20),
        ("H100", 8, {"time_limit_min": 600}, "1b", 2**20),
        ("H100", 1, {"tokens": 3e8}, "30m", 2**17),
        ("H100", 8, {"size": "30m", "tokens": 6e7}, "30m", 2**18),
        ("H100", 1, {"size": "5m"}, "5m", 2**16),
        ("H100", 1, {"data_tokens": 7e7, "epochs": 1}, "5m", 2**16),
        ("H100", 1, {}, "100m", 2**19),
        ("H100", 1, {"max_steps": 100}, "100m", 2**19),
        ("H100", 1, {"data_tokens": 3e6}, "100m", 2**14),
        ("H100", 1, {"data_tokens": 3e4}, "1m", 2**10),
        ("cpu", 1, {"time_limit_min": 10}, "1m", 2**11),
        ("cpu", 1, {"tokens": 1e10}, "5m", 2**20),
        ("cpu", 1, {"tokens": 1e5, "n_embd": 64}, "5m", 2**10),
    ],
)
def test_the_size_and_the_step_follow_the_budget_the_data_and_the_machine(machine, card, count, flags, size, step):
    machine(card, count)
    settings, _ = plan(**flags)
    assert (settings.size, settings.global_tokens) == (size, step)


@pytest.mark.parametrize(
    ("card", "flags", "is_sampled"),
    [
        ("cpu", {}, True),
        ("cpu", {"time_limit_min": 60}, False),
        ("cpu", {"time_limit_min": None, "tokens": 1e6}, False),
        ("cpu", {"size": "5m"}, False),
        ("cpu", {"data_tokens": 1e5}, False),
        ("H100", {"tokens": 1e6}, False),
    ],
)
def test_the_softmax_is_sampled_only_in_a_short_time_with_a_large_head_on_a_cpu(machine, card, flags, is_sampled):
    machine(card, 1)
    assert plan(**{"size": "1m", "time_limit_min": 2} | flags)[0].sampled_softmax is is_sampled


def test_a_size_that_will_not_fit_is_not_chosen(machine):
    machine("RTX 4090", 8, gib=24)
    assert plan(tokens=1e11)[0].size == "200m"


@given(st.floats(1, 1e13), st.floats(1, 4), st.integers(1, 64), st.sampled_from(["cpu", "cuda", "mps"]))
def test_a_larger_budget_never_gets_a_smaller_step_and_any_real_run_fills_its_gpus(tokens, factor, n_ranks, kind):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORLD_SIZE", str(n_ranks))
        step, later = (_best_step(n, 1e6, torch.device(kind)) for n in (tokens, tokens * factor))
    assert 1024 * n_ranks <= step <= later
    assert kind == "cpu" or tokens < 250 * 2**14 * n_ranks or step >= 2**14 * n_ranks / math.sqrt(2)


def test_flags_come_before_the_rule_and_a_larger_step_of_the_users_own_gets_its_settings(machine):
    machine("H100", 8)
    settings, _ = plan(size="30m", tokens=6e7, lr=0.01, weight_decay=0.2, beta1=0.5, global_tokens=4096)
    assert (settings.lr, settings.weight_decay, settings.beta1, settings.global_tokens) == (0.01, 0.2, 0.5, 4096)
    by_batch, by_step = (plan(size="30m", tokens=6e7, **own) for own in ({"batch_size": 128}, {"global_tokens": 2**19}))
    assert (by_batch[0].weight_decay, by_batch[1]) == (by_step[0].weight_decay, by_step[1])
    assert by_batch[0].global_tokens == 2**19  # which is what a resumed run keeps


@pytest.mark.parametrize(("minutes", "size"), [(3, "1m"), (10, "5m"), (600, "5m")])
def test_a_megabyte_gets_a_larger_model_once_there_is_time_for_enough_epochs(machine, minutes, size):
    machine("cpu", has_bfloat16=True)
    assert plan(data_tokens=2.5e5, time_limit_min=minutes)[0].size == size


@pytest.mark.parametrize("flags", [{}, {"time_limit_min": 60}])
@pytest.mark.parametrize("count", [1, 8])
def test_a_gpu_with_a_few_megabytes_takes_small_steps_against_overfitting_and_ends(machine, count, flags):
    machine("H100", count)
    settings, _ = plan(data_tokens=1e6, **flags)
    epoch_steps = 1e6 / settings.global_tokens
    assert (settings.size, settings.vocab_size) == ("30m", 2048)
    assert 1500 < settings.epochs * epoch_steps < 4000
    assert 1 < settings.lr * settings.weight_decay * epoch_steps < 3
    assert settings.dropout > 0.1


def test_only_a_time_limit_alone_that_might_reach_them_is_given_the_most_epochs(machine):
    machine("H100")
    assert plan(data_tokens=3e6, time_limit_min=60)[0].epochs < 64
    assert plan(data_tokens=3e6, time_limit_min=60, tokens=1e9)[0].epochs is None
    assert plan(data_tokens=1e11, time_limit_min=60)[0].epochs is None


def kept(out):
    resolved = json.loads(Path(out, "settings.json").read_text())
    names = ("size", "global_tokens", "lr", "weight_decay", "beta1", "beta2", "eval_tokens")
    return {name: resolved[name] for name in names}, load(Path(out, "last.pt"))["resume"]["optimizer_config"]


@pytest.mark.parametrize("way", ["out", "last.pt alone", "kaggle"])
def test_a_timed_run_keeps_its_size_and_settings_on_a_faster_machine(way, monkeypatch):
    np.save("train.npy", np.arange(3_000_000, dtype=np.uint16) % 64)
    flags = CPU | {"data": "train.npy", "vocab_size": 64, "seq_len": 16, "time_limit_min": 10, "eval_tokens": 16}
    pretrain.main(out="first/out", max_steps=1, **flags)
    began = kept("first/out")
    patch_everywhere("expected_flops", lambda *_: 1e13, monkeypatch.setattr)
    assert plan(3e6, **flags)[0].size != began[0]["size"]
    if way == "kaggle":
        patch_everywhere("KAGGLE_INPUT", Path("first"), monkeypatch.setattr)
    elif way == "out":
        shutil.move("first/out", "out")
    else:
        flags["resume_from"] = shutil.move("first/out/last.pt", "moved.pt")
    pretrain.main(max_steps=2, **flags)
    assert (kept("out"), load()["step"]) == (began, 2)


def test_another_run_on_kaggle_or_one_that_is_overwritten_lends_no_settings(tokens, text, monkeypatch):
    train(tokens, max_steps=1, out="alone")
    train(text, max_steps=1, lr=0.5, out="kaggle/other_data")
    train(tokens, max_steps=1, lr=0.5, out="kaggle/other_shape", n_layer=1)
    train(tokens, max_steps=1, lr=0.5, out="replaced")
    patch_everywhere("KAGGLE_INPUT", Path("kaggle"), monkeypatch.setattr)
    train(tokens, max_steps=1)
    train(tokens, max_steps=1, out="replaced", overwrite=True)
    assert kept("out") == kept("replaced") == kept("alone")


def test_a_flag_that_is_left_out_on_resuming_is_kept_on_every_node(tokens):
    for node in "ab":
        Path(node).mkdir()
    flags = TINY | {"data": tokens, "vocab_size": 64, "schedule": "constant"}
    Job("pretrain", 2, out="whole", max_steps=4, lr=0.02, **flags).wait()
    Job("pretrain", 2, None, "ab", max_steps=2, lr=0.02, **flags).wait()
    del flags["global_tokens"]
    Job("pretrain", 2, None, "ab", max_steps=4, **flags).wait()
    assert_same_weights("whole/last.pt", "a/out/last.pt")


def unequal_machines():
    """A plant: rank 1 is far faster. Each rank prints the optimizer that it gets."""
    patch_everywhere("expected_flops", lambda *_: 1e9 * 1000 ** core.rank())
    plain = MuonAdamW.__init__
    MuonAdamW.__init__ = lambda *given: print(given[3], given[2].weight_decay) or plain(*given)


def test_ranks_on_unequal_machines_all_take_the_first_ones_plan():
    np.save("train.npy", np.arange(3_000_000, dtype=np.uint16) % 64)
    flags = CPU | {"data": "train.npy", "vocab_size": 64, "seq_len": 16, "time_limit_min": 60, "eval_tokens": 16}
    job = Job("pretrain", 2, unequal_machines, max_steps=1, **flags)
    job.wait()
    first, second = (re.search("OptimizerConfig.*", printed)[0] for printed in job.printed)
    assert first == second


def somewhat_unequal_machines():
    patch_everywhere("expected_flops", lambda *_: 2e8 * 2 ** core.rank())


def test_ranks_on_unequal_machines_agree_on_dropout(tokens):
    flags = TINY | {"data": tokens, "vocab_size": 64, "time_limit_min": 0.05, "max_steps": 100, "sample_every": 0}
    assert "with      dropout" in Job("pretrain", 2, somewhat_unequal_machines, **flags).wait()

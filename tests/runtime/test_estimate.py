"""The estimate of memory, and the advice when a run does not fit."""

import pytest
import torch

import core
from bench.patching import patch_everywhere
from runtime.estimate import Estimate
from runtime.plan import TrainConfig
from runtime.trainable import Workload, count_parameters
from tests.helpers import lively_model, prepared, rows_with_targets, train, train_config
from training.planning import draft_plan


@pytest.mark.parametrize(
    ("recipe", "gib", "ranks", "advice"),
    [
        ("pretrain", 80, 1, None),
        ("pretrain", 24, 1, "--batch_size=2."),
        ("pretrain", 18, 1, "--batch_size=1 --activation_checkpointing=true."),
        ("pretrain", 15, 8, "--shard=true --batch_size=2."),
        ("cpt", 10, 1, "--lora_rank=16 --batch_size=2."),
        ("pretrain", 15, 1, "--shard over more GPUs"),
    ],
)
def test_a_run_that_will_not_fit_is_told_the_least_change(recipe, gib, ranks, advice, tokens, monkeypatch, capsys):
    model, *_ = prepared(tokens, size="1b", vocab_size=32000)
    capsys.readouterr()
    flags = {"seq_len": 2048, "batch_size": 4, "global_tokens": 2**20, "lr": 1, "dtype": "bfloat16"}
    settings = core.read_settings(recipe, flags)
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    for name in ("gpu_bytes", "bytes_free"):
        patch_everywhere(name, lambda _: gib * 2**30, monkeypatch.setattr)
    estimate = Estimate(model, TrainConfig.from_settings(settings), torch.device("cuda"), Workload())
    estimate.warn_if_too_large(draft_plan(settings, None))
    warning = capsys.readouterr().err
    assert f"Give {advice}" in warning if advice else not warning


def test_the_estimate_for_a_row_is_near_what_the_backward_pass_keeps():
    model, kept = lively_model(n_embd=256, d_ff=768, n_layer=4, seq_len=128).train(), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = model.loss(core.Batch.of(rows_with_targets([128] * 4)))
    activations = sum(kept.values()) - 4 * count_parameters(model)
    assert loss.requires_grad
    assert 512 * model.activation_bytes(train_config(), torch.device("cpu")) == pytest.approx(activations, rel=0.25)


def test_running_out_of_memory_names_the_settings(tokens, monkeypatch):
    monkeypatch.setattr(core.Transformer, "hidden", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(core.UserError, match=r"--batch_size.*--activation_checkpointing"):
        train(tokens)

"""Sharding, LoRA and the estimate of memory."""

import json
import re
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import core
import cpt
import finetune_mix
import sft
from evals.probes import Probe, probe_scores
from tests.helpers import (
    BYTES,
    CPU,
    TINY,
    assert_same_logits,
    assert_same_weights,
    column,
    hf_folder,
    lively_model,
    load,
    open_model,
    prepared,
    read_log,
    rows_with_targets,
    sampled,
    some_ids,
    train,
    train_config,
    write_jsonl,
)
from tests.processes import Job
from tests.shard_probe import with_compiler


def losses(out):
    return [value for name in ("train_loss", "val_loss", "grad_norm") for value in column(read_log(out), name)]


@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer": "muon"},
        {"optimizer": "adamw", "tie_embeddings": True, "activation_checkpointing": True, "dropout": 0.1},
        {"dtype": "float16", "lr": 1e-4},
    ],
)
def test_shard_gives_the_losses_of_ddp_under_accumulation_and_clipping(text, changes, capsys):
    flags = TINY | {"data": text, "vocab_size": 300, "max_steps": 6, "batch_size": 1, "global_tokens": 96} | changes
    flags |= {"grad_clip": 0.1, "eval_every": 3}
    Job("pretrain", 3, out="ddp", **flags).wait()  # 3 divides no matrix evenly
    assert ", sharded" in Job("pretrain", 3, shard=True, **flags).wait()
    assert min(column(read_log(), "grad_norm")) > 0.1
    last_digit = 1.01e-5  # of the log
    assert losses("out") == pytest.approx(losses("ddp"), abs=1e-3 if "dtype" in changes else last_digit)
    assert_same_weights("ddp/last.pt", "out/last.pt", 1e-3)
    greedy = {"prompt": "the", "temperature": 0, "max_new_tokens": 5}
    assert sampled(capsys, ckpt="out", **greedy) == sampled(capsys, ckpt="ddp", **greedy)


def test_each_rank_holds_only_its_part_and_gets_its_model_back_whole():
    Job("tests.shard_probe", 2).wait()
    n_weights = core.count_parameters(lively_model())
    for number in range(2):
        held = load(f"rank_{number}.pt")
        assert (held["weights"], held["state"]) == (n_weights / 2, n_weights)  # AdamW has two moments
        torch.testing.assert_close(held["model"], load()["model"], atol=0, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "sn38-nanochrono"])
def test_an_adapted_model_is_sharded_too(text, family):
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0} if family == "gpt2" else {}
    hf_folder("hf", family, **no_dropout)
    flags = CPU | {"base": "hf", "data": text, "max_steps": 3, "seq_len": 32, "global_tokens": 128, "log_every": 1}
    cpt.main(out="alone", **flags)
    Job("cpt", 2, out="out", shard=True, **flags).wait()
    assert losses("out") == pytest.approx(losses("alone"), abs=1e-4)
    assert_same_logits(*(open_model(out).model(some_ids(1, 9))[0] for out in ("out", "alone")))


OWN_MODEL = """
import torch

class Bigram(torch.nn.Embedding):
    def forward(self, idx, targets=None):
        logits = super().forward(idx)
        return {logits}, torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

def get_model(config):
    return Bigram(64, 64)
"""


def test_a_model_of_ones_own_is_sharded_if_it_returns_its_logits(tokens):
    flags = TINY | {"data": tokens, "vocab_size": 64, "epochs": 1, "model": "model.py", "shard": True}
    Path("model.py").write_text(OWN_MODEL.format(logits="logits"))
    Job("pretrain", 2, **flags).wait()
    train(tokens, epochs=1, model="model.py", out="alone")
    assert losses("out") == pytest.approx(losses("alone"), abs=1e-5)
    Path("model.py").write_text(OWN_MODEL.format(logits=None))
    assert "must return its logits" in Job("pretrain", 2, out="other", **flags).wait(1)


@pytest.mark.parametrize("compiler", ["sound", "broken"])
def test_a_sharded_run_compiles_or_goes_on_without(tokens, compiler):
    train(tokens, max_steps=3, out="eager")
    flags = TINY | {"data": tokens, "vocab_size": 64, "max_steps": 3, "shard": True, "compile": True}
    assert ("compile failed" in Job("pretrain", 2, with_compiler(compiler), **flags).wait()) == (compiler == "broken")
    assert losses("out") == pytest.approx(losses("eager"), abs=1e-4)


# LoRA -----------------------------------------------------------------------------------------------------------------


@pytest.fixture
def pairs():
    return write_jsonl("a.jsonl", [{"prompt": f"the cat {n}", "response": "a dog ran over it"} for n in range(40)])


@pytest.mark.parametrize(("recipe", "family"), [(cpt, "llama"), (sft, "gpt2"), (finetune_mix, "qwen2")])
def test_lora_starts_as_the_base_and_writes_an_ordinary_merged_model(pairs, recipe, family):
    hf_folder("hf", family)
    flags = CPU | {"base": "hf", "data": pairs, "seq_len": 64, "global_tokens": 128}
    recipe.main(out="full", max_steps=1, **flags)
    recipe.main(out="out", max_steps=8, lora_rank=2, lr=0.01, **flags)
    recipe.main(out="again", max_steps=1, **flags | {"base": "out/last.pt"})
    start, tuned, merged = (column(read_log(out), "val_loss") for out in ("full", "out", "again"))
    assert tuned[0] == start[0] > tuned[-1] + 0.1
    assert merged[0] == pytest.approx(tuned[-1], abs=1e-4)

    before, after = core.host_weights(open_model("hf").model), load("out/best.pt")["model"]
    assert before.keys() == after.keys()
    for name, weight in before.items():
        is_adapted = weight.ndim == 2 and re.search(r"\.\d\.", name)
        change = torch.atleast_2d(after[name] - weight)
        assert torch.linalg.matrix_rank(change, atol=1e-5 if is_adapted else 0) == (2 if is_adapted else 0), name


def test_an_export_under_lora_is_merged(pairs):
    from transformers import AutoModelForCausalLM  # `make test-oldest` imports this file, and has none

    base = hf_folder("hf", "llama")
    cpt.main(base="hf", data=pairs, out="out", max_steps=8, lora_rank=2, lr=0.01, **CPU)
    ids, exported = some_ids(1, 9), AutoModelForCausalLM.from_pretrained("out/latest", dtype=torch.float32)
    expected = core.load_checkpoint("out/last.pt").model(ids)[0]
    assert (exported(ids).logits - expected).norm() < (base(ids).logits - expected).norm() / 10


def test_lora_is_the_plain_formula_and_computes_no_gradient_for_the_base():
    model, plain = (lively_model(n_embd=128, d_ff=256) for _ in range(2))
    core.add_lora(model, 2, 8.0, torch.float32)
    layer, batch = model.layers[1].mlp.up_proj, core.Batch.of(rows_with_targets([128, 128]))
    torch.nn.init.normal_(layer.lora.up.weight)
    plain.layers[1].mlp.up_proj.weight.data += 8 / 2 * layer.lora.up.weight @ layer.lora.down.weight
    torch.testing.assert_close(model.loss(batch), plain.loss(batch))

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.loss(batch).backward()
    assert all((weight.grad is not None) == (".lora." in name) for name, weight in model.named_parameters())
    assert counter.get_total_flops() <= 256 * model.flops_per_token(128) < 0.8 * 256 * plain.flops_per_token(128)


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_a_base_held_in_16_bits_computes_as_under_autocast_and_is_saved_exactly(precision):
    model, plain = (lively_model(vocab_size=259) for _ in range(2))
    core.add_lora(model, 2, 8.0, precision)
    assert {weight.dtype for weight in model._frozen if weight.ndim == 2} == {precision}
    batch, probes = core.Batch.of(rows_with_targets([32], 32)), [Probe(2020, 1, "a", "b", True)]
    with torch.autocast("cpu", precision):
        loss = model.loss(batch)
        assert loss.item() == pytest.approx(plain.loss(batch).item(), rel=0.01)
        assert probe_scores(model, BYTES, probes) == pytest.approx(probe_scores(plain, BYTES, probes), rel=0.03)
        assert model.hidden(batch.inputs).isfinite().all()
    loss.backward()
    assert model.layers[0].mlp.up_proj.lora.up.weight.grad.any()
    torch.testing.assert_close(core.host_weights(model), dict(plain.state_dict()), atol=0, rtol=0)


def test_lora_on_two_ranks_resumes_and_has_its_own_defaults(base, pairs):
    flags = CPU | {"base": base, "data": pairs, "seq_len": 32, "global_tokens": 128, "lora_rank": 2, "log_every": 1}
    flags |= {"schedule": "constant", "warmup_steps": 0, "activation_checkpointing": True}
    cpt.main(out="alone", max_steps=4, **flags)
    for steps in (2, 4):
        Job("cpt", 2, out="out", max_steps=steps, **flags).wait()
    assert column(read_log(), "train_loss") == pytest.approx(column(read_log("alone"), "train_loss"), abs=1e-4)
    resolved = json.loads(Path("out/settings.json").read_text())
    assert (resolved["optimizer"], resolved["lr"]) == ("adamw", 1e-3)
    for change in ({"lora_rank": 0, "optimizer": "adamw"}, {"lora_alpha": 1}):
        with pytest.raises(core.UserError, match=f"differs in {next(iter(change))}"):
            cpt.main(out="out", max_steps=6, **flags | change)
    assert "leave out --shard" in Job("cpt", 2, out="other", shard=True, **flags).wait(1)


# Memory ---------------------------------------------------------------------------------------------------------------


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
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    monkeypatch.setattr(core, "gpu_bytes", lambda _: gib * 2**30)
    flags = {"seq_len": 2048, "batch_size": 4, "global_tokens": 2**20, "lr": 1, "dtype": "bfloat16"}
    settings = core.read_settings(recipe, flags)
    estimate = core.Estimate(model, core.TrainConfig.from_settings(settings), torch.device("cuda"), core.Workload())
    estimate.warn_if_too_large(core.trial_plan(settings, None))
    warning = capsys.readouterr().err
    assert f"Give {advice}" in warning if advice else not warning


def test_the_estimate_for_a_row_is_near_what_the_backward_pass_keeps():
    model, kept = lively_model(n_embd=256, d_ff=768, n_layer=4, seq_len=128).train(), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = model.loss(core.Batch.of(rows_with_targets([128] * 4)))
    activations = sum(kept.values()) - 4 * core.count_parameters(model)
    assert loss.requires_grad
    assert 512 * model.activation_bytes(train_config(), torch.device("cpu")) == pytest.approx(activations, rel=0.25)

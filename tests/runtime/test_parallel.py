"""Activation checkpointing, compilation, DDP and sharding."""

import json
from pathlib import Path

import pytest
import torch

import core
import cpt
from bench.patching import patch_everywhere
from runtime.estimate import compiling_pays
from runtime.kernels import is_all_16_bit
from runtime.plan import TrainState
from runtime.trainable import count_parameters
from tests.helpers import (
    CPU,
    TINY,
    ListedRows,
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
    run_settings,
    sampled,
    some_ids,
    train,
)
from tests.processes import Job, all_16_bit, no_cxx, scalar_kernels
from tests.runtime.helpers import OWN_MODEL
from tests.shard_probe import with_compiler
from tests.training.helpers import documents
from training.planning import draft_plan


def test_activation_checkpointing_recomputes_the_same_dropout(tokens, monkeypatch):
    train(tokens, max_steps=3, dropout=0.2, out="plain")
    mlp = type(lively_model().layers[0].mlp)
    calls, plain = [], mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: calls.append(self.training) or plain(self, x))
    train(tokens, max_steps=3, dropout=0.2, activation_checkpointing=True)
    assert_same_weights("plain/last.pt", "out/last.pt")
    assert sum(calls) == 2 * 3 * 2


@pytest.mark.parametrize(
    ("ranks", "plant"),
    [
        pytest.param(1, scalar_kernels, id="inductor", marks=pytest.mark.long),
        pytest.param(2, with_compiler("sound"), id="ddp"),
        pytest.param(2, None, id="inductor-ddp", marks=pytest.mark.soak),
    ],
)
def test_a_compiled_run_gives_the_eager_losses_and_plain_names(tokens, ranks, plant):
    eager = train(tokens, max_steps=4)
    job = Job("pretrain", ranks, plant, data=tokens, out="fast", compile=True, max_steps=4, vocab_size=64, **TINY)
    job.wait(timeout=300)
    assert "compile failed" not in "".join(job.printed)
    assert column(read_log("fast"), "train_loss") == pytest.approx(column(eager, "train_loss"), abs=1e-4)
    saved = load("fast/best.pt")
    core.get_model(saved["config"]).load_state_dict(saved["model"], strict=True)


def test_with_no_compiler_there_is_one_warning_and_then_eager(tokens, tmp_path, monkeypatch):
    train(tokens, max_steps=2, out="eager")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    printed = Job("pretrain", 1, no_cxx, data=tokens, compile=True, max_steps=2, vocab_size=64, **TINY).wait()
    assert printed.count("torch.compile failed") == 1
    assert "Traceback" not in printed
    assert_same_weights("eager/last.pt", "out/last.pt")


@pytest.mark.parametrize("flags", [{}, {"activation_checkpointing": True}, {"dtype": "float16"}])
def test_one_layer_and_the_loss_compile_once_however_the_documents_vary(graphs, flags):
    counts = [128, 128, 128, 128, 1, 7, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 90, 3, 60, 128, 128, 2, 40]
    rows = ListedRows(row._replace(positions=documents(n, 128)) for n, row in enumerate(rows_with_targets(counts)))
    budget = {"seq_len": 128, "batch_size": 5, "global_tokens": 640, "max_steps": None, "epochs": 1}
    with core.Run(lively_model(), None, rows, run_settings(compile=True, **budget, **flags)) as training:
        for _ in training:
            training.train_step()
            training.evaluate(rows)
    assert (training.step, len(graphs)) == (6, 2)


def test_16_bits_between_layers_and_in_gathered_weights_give_the_same_loss(tokens):
    assert [is_all_16_bit(torch.device("cuda"), kind) for kind in (torch.bfloat16, torch.float16)] == [
        True,
        False,
    ]
    flags = TINY | {"data": tokens, "vocab_size": 64, "max_steps": 8, "dtype": "bfloat16", "batch_size": 2}
    expected = column(train(tokens, **{k: v for k, v in flags.items() if k != "data"}, out="wide"), "train_loss")
    printed = Job("pretrain", 2, all_16_bit, shard=True, **flags).wait()
    assert "a layer has weights of torch.bfloat16 and reads torch.bfloat16" in printed
    assert column(read_log(), "train_loss") == pytest.approx(expected, abs=0.02)
    assert {weight.dtype for weight in core.load_checkpoint("out").model.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("card", "budget", "expected"),
    [
        ("H100", {"tokens": 4e6}, False),
        ("H100", {"tokens": 2e9}, True),
        ("H100", {"tokens": 2e9, "time_limit_min": 2}, False),
        ("H100", {"time_limit_min": 10}, True),
        ("T4", {"tokens": 4e7}, True),
    ],
)
def test_a_gpu_compiles_if_the_run_is_long_enough_to_repay_it(card, budget, expected, tokens, monkeypatch):
    model, *_ = prepared(tokens, size="100m", vocab_size=32000)
    patch_everywhere("device_name", lambda _: card, monkeypatch.setattr)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    settings = run_settings(seq_len=1024, global_tokens=2**16, max_steps=None, **budget)
    plan = draft_plan(settings, 10**9)
    assert compiling_pays(model, plan, TrainState(), torch.device("cuda"), "float16") == expected
    near_the_end = TrainState(step=plan.steps - 10, elapsed_s=590)
    assert not compiling_pays(model, plan, near_the_end, torch.device("cuda"), "float16")
    assert not compiling_pays(model, plan, TrainState(), torch.device("cpu"), "bfloat16")


def test_ranks_split_muon_and_reduce_while_the_backward_pass_runs():
    Job("tests.ranks_probe", 3).wait()
    seen = [json.loads(Path(f"rank_{number}.json").read_text()) for number in range(3)]
    assert [rank["orthogonalised"] for rank in seen] == [7, 7, 7]  # of 3 layers with 7 matrices each
    assert len({rank["weights"] for rank in seen}) == 1
    events = seen[0]["events"]
    assert events.count("first layer done") == 2  # two passes, of which only the last reduces
    assert events[:2] == ["first layer done", "reduce"]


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
    n_weights = count_parameters(lively_model())
    for number in range(2):
        held = load(f"rank_{number}.pt")
        assert (held["weights"], held["state"]) == (n_weights / 2, n_weights)  # AdamW has two moments
        torch.testing.assert_close(held["model"], load()["model"], atol=0, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "sn38-nanochrono"])
def test_a_transformers_model_is_sharded_too(text, family):
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0} if family == "gpt2" else {}
    hf_folder("hf", family, **no_dropout)
    flags = CPU | {"base": "hf", "data": text, "max_steps": 3, "seq_len": 32, "global_tokens": 128, "log_every": 1}
    cpt.main(out="alone", **flags)
    Job("cpt", 2, out="out", shard=True, **flags).wait()
    assert losses("out") == pytest.approx(losses("alone"), abs=1e-4)
    assert_same_logits(*(open_model(out).model(some_ids(1, 9))[0] for out in ("out", "alone")))


def test_a_model_of_ones_own_is_sharded_if_it_returns_its_logits(tokens):
    flags = TINY | {"data": tokens, "vocab_size": 64, "epochs": 1, "model": "model.py", "shard": True}
    Path("model.py").write_text(OWN_MODEL.format(logits="logits"))
    Job("pretrain", 2, **flags).wait()
    train(tokens, epochs=1, model="model.py", out="alone")
    assert losses("out") == pytest.approx(losses("alone"), abs=1e-5)
    Path("model.py").write_text(OWN_MODEL.format(logits=None))
    assert "must return its logits" in Job("pretrain", 2, out="other", **flags).wait(1)


@pytest.mark.parametrize("compiler", ["sound", "broken"])
def test_a_sharded_run_compiles_or_falls_back_to_eager(tokens, compiler):
    train(tokens, max_steps=3, out="eager")
    flags = TINY | {"data": tokens, "vocab_size": 64, "max_steps": 3, "shard": True, "compile": True}
    assert ("compile failed" in Job("pretrain", 2, with_compiler(compiler), **flags).wait()) == (compiler == "broken")
    assert losses("out") == pytest.approx(losses("eager"), abs=1e-4)

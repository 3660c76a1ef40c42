"""What keeps a GPU busy, checked on a CPU: one compilation, no waits, and work that the ranks share and overlap."""

import inspect
import json
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.utils import counters
from torch.nn.attention import varlen
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import core
import cpt
import pretrain
from evals.scoring import Scored, log_probabilities
from inference import slots
from inference.engine import Decoding, complete
from interop import packed_attention
from tests.helpers import (
    BYTES,
    CPU,
    TINY,
    ListedRows,
    column,
    hf_folder,
    lively_model,
    optimizer_for,
    prepared,
    read_log,
    rows_with_targets,
    run_settings,
    sampled,
    some_ids,
    train,
)
from tests.processes import Job, all_16_bit


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that the compiler is handed. It traces and guards as ever, and generates no code."""
    seen, real = [], torch.compile

    def backend(graph, _inputs):
        seen.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda function, mode=None, **options: real(function, backend=backend, **options)
    )
    torch.compiler.reset()
    counters.clear()
    yield seen
    assert not counters["graph_break"]


def documents(seed, seq_len):
    """Positions that restart at random places."""
    cuts = np.unique([0, *np.random.default_rng(seed).integers(seq_len, size=seed), seq_len])
    return np.concatenate([np.arange(length) for length in np.diff(cuts)])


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


def test_sampling_goes_on_if_compiling_fails(base, capsys, monkeypatch):
    flags, real = {"ckpt": base, "prompt": "the cat", "temperature": 0, "max_new_tokens": 12}, torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, backend=lambda *_: 1 / 0))
    assert sampled(capsys, compile=True, **flags) == sampled(capsys, **flags)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append(func)
        return func(*args, **kwargs or {})


def many_samples(model, **options):
    """With ragged ends, in rows that outgrow the smallest graphs in both directions."""
    tokenizer = core.Tokenizer(BYTES.definition, extra_stop_ids=tuple(range(0, 259, 9)))
    prompts = [[n + 1] * (250 if n == 9 else 1 + n % 5) for n in range(30)]
    decoding = Decoding(sampler=core.Sampler(1.0, 0, 0.9, 1.3), max_new_tokens=12, batch_size=20, **options)
    return [samples[0].ids for samples in complete(model, tokenizer, prompts, decoding)]


def test_many_prompts_go_on_if_a_graph_cannot_be_captured(monkeypatch):
    model = lively_model(vocab_size=259, seq_len=512, n_layer=1)
    expected = many_samples(model)
    monkeypatch.setattr(slots, "_has_graphs", lambda _: True)
    monkeypatch.setattr(core, "GraphPool", Mock())
    monkeypatch.setattr(core, "_as_cuda_graph", failing := Mock(side_effect=RuntimeError("not permitted")))
    assert (many_samples(model), failing.call_count) == (expected, 1)


def test_a_step_for_many_prompts_compiles_for_any_shape(graphs):
    model = lively_model(vocab_size=259, seq_len=512, n_layer=1)
    assert many_samples(model, compiled=True) == many_samples(model)
    assert 1 <= len(graphs) <= 3


def test_sampling_goes_on_if_a_graph_cannot_be_captured(base, capsys, monkeypatch):
    flags = {"ckpt": base, "prompt": "the cat", "temperature": 0, "max_new_tokens": 12}
    expected = sampled(capsys, **flags)
    monkeypatch.setattr(core, "_as_cuda_graph", failing := Mock(side_effect=RuntimeError("not permitted")))
    assert (sampled(capsys, **flags), failing.call_count) == (expected, 1)


@pytest.mark.parametrize("n_layer", [12, 30])
def test_the_optimizer_dispatches_at_most_200_operations_at_any_depth(n_layer):
    model = lively_model(n_layer=n_layer)
    optimizer, skip = optimizer_for(model, core.OptimizerConfig({}, normuon=True)), torch.tensor(False)
    optimizer.dtype = torch.bfloat16  # as on a GPU, where the casts count too
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    optimizer.step(0.01, skip)
    with Operations() as seen:
        optimizer.step(0.01, skip)
    assert len(seen.calls) <= 200


@contextmanager
def watching_attention(monkeypatch):
    """Gives whether cuDNN was allowed in each call of SDPA."""
    allowed, real = [], F.scaled_dot_product_attention

    def watched(*arguments, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return real(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(F, "scaled_dot_product_attention", watched)
        yield allowed
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_only_our_unmasked_training_may_use_cudnn(text, base, monkeypatch, capsys):
    monkeypatch.setattr(core.Transformer, "fingerprint", lambda _: [])  # it attends too, but always on the CPU
    with watching_attention(monkeypatch) as allowed:
        train(text, max_steps=1, sample_every=1, activation_checkpointing=True)
    assert allowed[:4] == [True] * 4  # two layers, each computed twice; the rest evaluates and samples
    assert set(allowed[4:]) == {False}
    hf_folder("gpt2", "gpt2")
    with watching_attention(monkeypatch) as allowed:
        cpt.main(base=base, data=text, out="packed", max_steps=1, activation_checkpointing=True, **CPU)
        sampled(capsys, ckpt="gpt2", prompt="the", max_new_tokens=3)
        log_probabilities(lively_model(), [Scored([1, 2, 3], 2)])
    assert set(allowed) == {False}
    with watching_attention(monkeypatch) as allowed:  # an adapted model may make a mask of its own
        monkeypatch.setattr(core.Run, "__iter__", lambda run, plain=core.Run.__iter__: allowed.clear() or plain(run))
        pretrain.main(base="gpt2", data=text, out="adapted", max_steps=1, seq_len=16, global_tokens=16, **CPU)
    assert set(allowed) == {False}


def one_document_at_a_time(*arguments, real=inspect.signature(varlen.varlen_attn), **options):  # noqa: B008
    """What torch documents `varlen_attn` to do. It has no kernel for a CPU."""
    given = real.bind(*arguments, **options).arguments
    lengths = given["cu_seq_q"].diff().tolist()
    assert given["cu_seq_q"].dtype == torch.int32
    assert 0 < min(lengths) <= max(lengths) <= given["max_q"]
    pieces = zip(*(given[name].transpose(0, 1).split(lengths, 1) for name in ("query", "key", "value")), strict=True)
    is_causal = given["window_size"] == (-1, 0)
    return torch.cat([F.scaled_dot_product_attention(*qkv, is_causal=is_causal) for qkv in pieces], 1).transpose(0, 1)


@given(st.lists(st.lists(st.integers(1, 20), min_size=1, max_size=6), min_size=1, max_size=3))
def test_the_variable_length_kernel_gives_the_gradients_of_the_dense_mask(lengths):
    rows, n_documents = [], 0
    for row, own in zip(rows_with_targets([128] * len(lengths)), lengths, strict=True):
        positions = np.concatenate([*map(np.arange, own), np.zeros(128 - sum(own), int)])
        rows.append(core.Row(row.inputs, np.where(np.arange(128) < sum(own), row.targets, core.IGNORE), positions))
        n_documents += len(own)
    dense, batch = lively_model(), core.Batch.of(rows)
    model = packed_attention.for_tuning(dense, core.Settings(seq_len=128, doc_mask=True, lora_rank=0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed_attention, "_has_varlen_kernel", lambda *_: True)
        patch.setattr(varlen, "varlen_attn", kernel := Mock(side_effect=one_document_at_a_time))
        got = torch.autograd.grad(model.loss(model.to_device(batch, torch.device("cpu"))), list(model.parameters()))
    expected = torch.autograd.grad(dense.loss(batch), list(dense.parameters()))
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-3)
    assert len(kernel.call_args.args[3]) == n_documents + 1  # padding makes none


def test_a_layer_with_torchs_own_variable_length_kernel_compiles_once(graphs, monkeypatch):
    monkeypatch.setattr(packed_attention, "_has_varlen_kernel", lambda *_: True)
    model = packed_attention.for_tuning(lively_model(), core.Settings(seq_len=128, doc_mask=True, lora_rank=0)).to(
        "meta"
    )
    monkeypatch.setattr(core, "_matmul_dtype", lambda x: x.dtype)  # autocast does not know the meta device
    for layer in model.layers:
        layer.forward = torch.compile(layer.forward)
    for seed in (3, 5, 9):
        batch = core.Batch.of([rows_with_targets([128])[0]._replace(positions=documents(seed, 128))])
        batch = model.to_device(batch, torch.device("meta"))
        model.hidden(batch.inputs, batch.positions).sum().backward()
    assert len(graphs) == 1
    assert "varlen_attn" in graphs[0].code


@pytest.mark.parametrize(
    ("capability", "dtype", "changes", "expected"),
    [
        ((9, 0), torch.bfloat16, {}, True),
        ((7, 5), torch.float16, {}, False),
        ((9, 0), None, {}, False),
        ((9, 0), torch.bfloat16, {"dropout": 0.1}, False),
        ((9, 0), torch.bfloat16, {"head_dim": 12}, False),
    ],
)
def test_the_variable_length_kernel_is_chosen_only_where_it_runs(capability, dtype, changes, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    config = lively_model(**changes).config
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: dtype is not None)
    assert packed_attention._has_varlen_kernel(config, torch.device("cuda")) == expected


def test_16_bits_between_layers_and_in_gathered_weights_give_the_same_loss(tokens):
    assert [core._is_all_16_bit(torch.device("cuda"), kind) for kind in (torch.bfloat16, torch.float16)] == [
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
    monkeypatch.setattr(core, "device_name", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    settings = run_settings(seq_len=1024, global_tokens=2**16, max_steps=None, **budget)
    plan = core.trial_plan(settings, 10**9)
    assert core.compiling_pays(model, plan, core.TrainState(), torch.device("cuda")) == expected
    near_the_end = core.TrainState(step=plan.steps - 10, elapsed_s=590)
    assert not core.compiling_pays(model, plan, near_the_end, torch.device("cuda"))


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_step_reads_from_the_device_once_after_all_its_work_is_queued(dtype):
    reads = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__", "__format__", "nonzero"}
    rows = ListedRows(row._replace(positions=documents(3, 128)) for row in rows_with_targets([9, 50]))
    settings = run_settings(seq_len=128, global_tokens=256, batch_size=1, dtype=dtype)
    with core.Run(lively_model(), None, rows, settings) as training:
        for _ in training:
            with Calls() as calls:
                training.train_step()
    assert [name for name in calls.names if name in reads] == ["tolist"] == calls.names[-1:]


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_skipped_step_changes_neither_weights_nor_state(optimizer):
    model, ids = lively_model(), some_ids(2, 9)
    stepper = optimizer_for(model, core.OptimizerConfig({}, normuon=True), optimizer=optimizer)
    model(ids[:, :-1], ids[:, 1:])[1].backward()
    stepper.step(0.01, skip=torch.tensor(False))
    before = torch.utils._pytree.tree_map(torch.clone, (model.state_dict(), stepper.state))
    for weight in model.parameters():
        weight.grad.view(-1)[:2] = torch.tensor([torch.nan, torch.inf])
    stepper.step(0.01, skip=torch.tensor(True))
    torch.testing.assert_close((model.state_dict(), stepper.state), before, atol=0, rtol=0)


def test_ranks_split_muon_and_reduce_while_the_backward_pass_runs():
    Job("tests.ranks_probe", 3).wait()
    seen = [json.loads(Path(f"rank_{number}.json").read_text()) for number in range(3)]
    assert [rank["orthogonalised"] for rank in seen] == [7, 7, 7]  # of 3 layers with 7 matrices each
    assert len({rank["weights"] for rank in seen}) == 1
    events = seen[0]["events"]
    assert events.count("first layer done") == 2  # two passes, of which only the last reduces
    assert events[:2] == ["first layer done", "reduce"]


def test_the_flops_that_mfu_counts_are_those_of_the_matmuls():
    model, batch = lively_model(n_embd=128, d_ff=256), core.Batch.of(rows_with_targets([128, 128]))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.loss(batch).backward()
    assert 256 * model.flops_per_token(128) == pytest.approx(counter.get_total_flops(), rel=0.005)


@pytest.mark.parametrize(
    ("card", "tflops"), [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("Tesla T4", 65), ("NVIDIA L40", 0)]
)
def test_mfu_is_logged_on_a_known_card(tokens, monkeypatch, card, tflops):
    monkeypatch.setattr(core, "device_name", lambda _: card)
    log = train(tokens, max_steps=2)
    per_token = core.load_checkpoint("out").model.flops_per_token(16)
    expected = [speed * per_token / (tflops * 1e12) for speed in column(log, "tok_per_s") if tflops]
    assert column(log, "mfu") == pytest.approx(expected, rel=0.02)

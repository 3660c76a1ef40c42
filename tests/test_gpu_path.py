"""What keeps a GPU busy, checked on a CPU: one compilation, no waits, and work that the ranks share and overlap."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import core
from tests.helpers import (
    BYTES,
    ListedRows,
    column,
    lively_model,
    optimizer_for,
    rows_with_targets,
    run_settings,
    sampled,
    some_ids,
    train,
)
from tests.processes import Job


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


def test_sampling_compiled_for_real_gives_the_eager_tokens(base, capsys):
    flags = {"ckpt": base, "prompt": "the cat", "temperature": 0, "max_new_tokens": 12}
    counters.clear()
    assert sampled(capsys, compile=True, **flags) == sampled(capsys, **flags)
    assert counters["stats"]["unique_graphs"] == 1


def test_sampling_goes_on_if_compiling_fails(base, capsys, monkeypatch):
    flags, real = {"ckpt": base, "prompt": "the cat", "temperature": 0, "max_new_tokens": 12}, torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, backend=lambda *_: 1 / 0))
    assert sampled(capsys, compile=True, **flags) == sampled(capsys, **flags)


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
    monkeypatch.setattr(core, "_device_name", lambda _: card)
    log = train(tokens, max_steps=2)
    per_token = core.load_checkpoint("out").model.flops_per_token(16)
    expected = [speed * per_token / (tflops * 1e12) for speed in column(log, "tok_per_s") if tflops]
    assert column(log, "mfu") == pytest.approx(expected, rel=0.02)

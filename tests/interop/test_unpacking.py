"""Models that carry state from token to token get one document to a row."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import core
import cpt
from tests.helpers import ListedRows, column, open_model, prose, read_log, run_settings, some_ids, write_jsonl
from tests.interop.helpers import SHORT, make_base
from tests.processes import Job, scalar_kernels


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_a_recurrent_models_step_is_that_of_each_document_alone(family, capsys):
    reference, ids = make_base(family), some_ids(2, 97)
    layout, losses = [[90, 3, 1, 1, 1], [2, 1, 40, 7, 44, 1, 1]], []
    for row, lengths in zip(ids, layout, strict=True):
        for inputs, targets in zip(row[:-1].split(lengths), row[1:].split(lengths), strict=True):
            losses.append(F.cross_entropy(reference(inputs[None]).logits[0], targets, reduction="sum") / 192)
    sum(losses).backward()

    model = open_model("hf").model.for_training(96, packed=True)
    assert "each document runs in its own row" in capsys.readouterr().out
    positions = [np.concatenate([np.arange(length) for length in lengths]) for lengths in layout]
    rows = ListedRows(map(core.Row, ids[:, :-1].numpy(), ids[:, 1:].numpy(), positions))
    settings = run_settings(seq_len=96, global_tokens=192, grad_clip=0, activation_checkpointing=True, log_every=1)
    got, shapes = {}, []
    model.network.get_input_embeddings().register_forward_hook(lambda _, given, __: shapes.append(given[0].shape))
    with core.Run(model, None, rows, settings) as training:
        training._optimizer.step = lambda *_, **__: got.update({n: w.grad for n, w in model.network.named_parameters()})
        for _ in training:
            training.train_step()
    torch.testing.assert_close(got, {n: w.grad for n, w in reference.named_parameters()}, atol=1e-5, rtol=1e-4)
    assert column(read_log(), "train_loss") == pytest.approx([sum(losses).item()], abs=1e-4)
    assert [length for _, length in shapes] == [90, 44, 7]


def uneven_run(**flags):
    """Settings for documents so unlike in length that rows need different numbers of calls."""
    sizes = np.random.default_rng(0).choice([3, 8, 20, 300], 200, p=[0.4, 0.3, 0.25, 0.05])
    data = write_jsonl("texts.jsonl", [{"text": prose(9, seed)[:size]} for seed, size in enumerate(sizes)])
    batches = {"seq_len": 128, "global_tokens": 512, "batch_size": 1, "max_steps": 6}
    return SHORT | batches | {"data": data, "lr": 1e-3, "log_every": 1} | flags


@pytest.mark.soak
@pytest.mark.parametrize("family", ["qwen3_5", "lfm2"])
@pytest.mark.parametrize(
    ("ranks", "lora_rank", "way"), [(2, 0, {}), (2, 2, {}), (2, 0, {"shard": True}), (1, 0, {"compile": True})]
)
def test_a_recurrent_model_trains_alike_on_two_ranks_sharded_and_compiled(family, ranks, lora_rank, way):
    make_base(family)
    flags = uneven_run(lora_rank=lora_rank, lr=1e-4)  # At 1e-3, rounding alone moves the last gradient's norm by 0.1%.
    cpt.main(**flags)
    flags |= {"out": "other", "activation_checkpointing": True, **way}
    assert "compile failed" not in Job("cpt", ranks, scalar_kernels, **flags).wait()
    for name in ("train_loss", "grad_norm", "val_loss"):
        assert column(read_log("other"), name) == pytest.approx(column(read_log(), name), rel=1e-4)

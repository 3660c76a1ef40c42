"""A mixture of experts trains with the balancing loss that transformers gives it."""

import copy

import pytest
import torch

import core
import cpt
from tests.helpers import (
    CPU,
    ListedRows,
    assert_same_update,
    column,
    hf_folder,
    open_model,
    read_log,
    run_settings,
    some_ids,
    with_plain_sgd,
)

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_step_is_that_of_transformers_and_padding_is_left_out(monkeypatch, recomputes):
    before = hf_folder("hf", "mixtral", **EXPERTS)
    ids = some_ids(2, 17)
    is_real = torch.arange(16) < torch.tensor([[16], [9]])
    targets = ids[:, 1:].masked_fill(~is_real, core.IGNORE).contiguous()
    after = copy.deepcopy(before)
    theirs = after(ids[:, :-1], is_real.long(), labels=targets, shift_labels=targets, output_router_logits=True)
    theirs.loss.backward()
    torch.optim.SGD(after.parameters(), 0.1).step()

    flags = with_plain_sgd(monkeypatch, 0.1)
    del flags["export_hf"]
    settings = run_settings(seq_len=16, global_tokens=32, activation_checkpointing=recomputes, **flags)
    rows = ListedRows(core.Row(*pair) for pair in zip(ids[:, :-1].numpy(), targets.numpy(), strict=True))
    with core.Run(open_model("hf").model.for_training(16), None, rows, settings) as run:
        for _ in run:
            run.train_step()
    assert_same_update(before, after)
    assert column(read_log(), "train/balance") == pytest.approx([theirs.aux_loss.item()], rel=1e-4)
    assert column(read_log(), "train_loss") == pytest.approx([(theirs.loss - theirs.aux_loss / 2).item()], rel=1e-4)


def test_one_whose_loss_is_unknown_is_refused_but_for_lora(text):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    hf_folder("hf", "glm4_moe", head_dim=8, **experts)
    flags = CPU | {"base": "hf", "data": text, "max_steps": 1, "seq_len": 16, "global_tokens": 16, "eval_tokens": 16}
    with pytest.raises(core.UserError, match=r"hf is a mixture of experts .* --lora_rank"):
        cpt.main(**flags)
    cpt.main(**flags, lora_rank=2, export_hf=False)
    assert column(read_log("out/cpt"), "train_loss")

"""dpo.py, beside a plain loop on transformers' models. bench/alignment.py compares it with TRL."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from loaders.encode.chat import ChatFormat
from loaders.encode.formats import with_format
from tests.helpers import (
    assert_same_update,
    column,
    hf_folder,
    load,
    open_model,
    plain_log_probs,
    sampled,
    with_plain_sgd,
    write_jsonl,
)
from tests.recipes.helpers import PAIRS, tune


@pytest.mark.parametrize(
    ("family", "flags"),
    [("llama", {}), ("qwen3", {"length_normalize": True, "beta": 2.0}), ("gpt2", {"nll_weight": 0.3})],
)
def test_the_loss_and_gradient_are_those_of_a_plain_loop(family, flags, monkeypatch):
    reference, rows = hf_folder("hf", family), PAIRS[:7]
    policy, tokenizer = copy.deepcopy(reference), with_format(open_model("hf").tokenizer, "plain")
    optimizer, losses, margins = torch.optim.SGD(policy.parameters(), 0.1), [], []
    for _ in range(2):  # in the second step the policy differs from the reference
        optimizer.zero_grad()
        loss = 0
        for row in rows:
            prompt, rewards = ChatFormat(tokenizer).question_ids(row["prompt"]), []
            for side in ("rejected", "chosen"):
                answer = [*tokenizer.encode([" " + row[side]])[0], tokenizer.eos_id]
                log_probs = plain_log_probs(policy, prompt, answer)
                gains = flags.get("beta", 0.1) * (log_probs - plain_log_probs(reference, prompt, answer).detach())
                rewards.append(gains.mean() if flags.get("length_normalize") else gains.sum())
            loss -= (F.logsigmoid(rewards[1] - rewards[0]) + flags.get("nll_weight", 0) * log_probs.mean()) / len(rows)
            margins.append((rewards[1] - rewards[0]).item())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    data = {"data": write_jsonl("seven.jsonl", rows), "val_data": write_jsonl("val.jsonl", PAIRS[50:])}
    flags = flags | data | with_plain_sgd(monkeypatch, 0.1) | {"seq_len": 128, "batch_size": 2, "grad_accum_steps": 9}
    tune("hf", epochs=1, **flags)
    log = tune("hf", epochs=2, **flags)  # so each step is one epoch
    assert column(log, "train_loss") == pytest.approx(losses, abs=1e-4)
    assert column(log, "train/margin")[1] == pytest.approx(np.mean(margins[7:]), abs=1e-4)
    assert_same_update(reference, policy)


def test_the_defaults_learn_the_preference_and_show_answers_before_and_after(base, capsys):
    log = tune(base, sample_every=1000)
    assert column(log, "val_loss")[0] == pytest.approx(math.log(2)) and column(log, "val_accuracy")[0] == 0.5
    last = {name: column(log, f"val_{name}")[-1] for name in ("accuracy", "margin", "chosen_reward", "rejected_reward")}
    assert last["accuracy"] == 1 and last["margin"] == pytest.approx(
        last["chosen_reward"] - last["rejected_reward"], 1e-4
    )
    printed = capsys.readouterr().out
    assert "sample at step 0" in printed and f"sample at step {log[-1]['iter']}" in printed
    assert sampled(capsys, ckpt="out", prompt="the cat", max_new_tokens=4)


def test_a_changed_loss_scores_the_best_again(base, capsys):
    tune(base, max_steps=5)
    tune(base, max_steps=6, nll_weight=1.0)
    assert "best.pt, of step 5, now has val_loss" in capsys.readouterr().out
    assert load("out/best.pt")["val_loss"] > 1  # It includes the new term.

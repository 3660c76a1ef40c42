"""dpo.py, beside a plain loop on transformers' models. bench/alignment.py compares it with TRL."""

import copy
import math
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import core
import dpo
from evals import pairs
from interop.logits import target_log_probs
from interop.shared_prefixes import SharingTransformer
from loaders.chat import ChatFormat
from loaders.formats import with_format
from loaders.policy import Base
from tests.helpers import (
    CPU,
    assert_same_update,
    assert_same_weights,
    column,
    hf_folder,
    lively_model,
    load,
    open_model,
    plain_log_probs,
    prose,
    read_log,
    sampled,
    with_plain_sgd,
    write_jsonl,
)

PAIRS = [
    {"prompt": f"{prose(1, n)[:12]}?", "chosen": f"{prose(1, n, 'cat dog')[: 5 + n % 9]}!", "rejected": f"a mat {n}."}
    for n in range(60)
]


def tune(base, **flags):
    flags = CPU | {"data": write_jsonl("p.jsonl", PAIRS), "out": "out", "log_every": 1, "sample_every": 0} | flags
    dpo.main(base=base, **flags)
    return read_log(flags["out"])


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


@given(
    st.lists(st.tuples(st.lists(st.integers(1, 2), min_size=2, max_size=8), st.integers(0, 7)), min_size=1, max_size=6)
)
def test_computing_each_prefix_once_changes_nothing(documents):
    inputs, positions, targets = np.zeros((3, 2, 32), np.int64)
    targets[:], ends = core.IGNORE, [0, 0]
    for number, (ids, n_prompt) in enumerate(documents):
        row, start, n_prompt = number % 2, ends[number % 2], n_prompt % len(ids)
        ends[row] += len(ids)
        inputs[row, start : ends[row]], positions[row, start : ends[row]] = ids, range(len(ids))
        targets[row, start + n_prompt : ends[row]] = 5 + number
    batch, plain = core.Batch.of(list(map(core.Row, inputs, targets, positions))), lively_model()
    results = []
    for model in (plain, SharingTransformer(plain.config, plain.state_dict())):
        log_probs = target_log_probs(model, model.to_device(batch, torch.device("cpu")))
        results.append([log_probs, *torch.autograd.grad(log_probs.sum(), list(model.parameters()))])
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-4)
    n_prefixes = len({tuple(ids[: end + 1]) for ids, _ in documents for end in range(len(ids))})
    assert len(model.to_device(batch, torch.device("cpu")).extras["prefix_at"].unique()) == 1 + n_prefixes  # padding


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


def test_the_reference_is_scored_once_by_the_policy_itself(base, monkeypatch):
    scored, score = [], pairs._score_batch
    monkeypatch.setattr(pairs, "_score_batch", lambda *given: scored.append(given[1]) or score(*given))
    monkeypatch.delattr(Base, "reference")
    tune(base, epochs=3, cache_dir="cache")
    keys = [key for batch in scored for key in pairs._keys_of(batch)]
    assert len(keys) == len(set(keys)) > 5
    scored.clear()
    tune(base, epochs=3, cache_dir="cache", out="again", beta=0.5)
    assert not scored


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_lost_cache_or_a_raised_budget_reads_the_base_again(base, lora_rank):
    flags = {"schedule": "constant", "warmup_steps": 0, "lora_rank": lora_rank, "global_tokens": 512, "patience": 0}
    tune(base, max_steps=14, out="whole", **flags)
    tune(base, max_steps=2, **flags)
    tune(base, max_steps=12, **flags)
    shutil.rmtree("out/cache")
    tune(base, max_steps=14, **flags)
    one, other = (load(f"{out}/last.pt") for out in ("whole", "out"))
    weights = [saved["lora"]["weights"] if lora_rank else saved["model"] for saved in (one, other)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_another_base_does_not_get_the_cached_reference(base):
    tune(base, max_steps=5, cache_dir="cache", lr=1e-2)
    log = tune("out", max_steps=1, cache_dir="cache", out="second")
    assert column(log, "val_margin")[0] == 0


def test_a_changed_loss_chooses_the_best_afresh(base, capsys):
    tune(base, max_steps=5)
    tune(base, max_steps=6, nll_weight=1.0)
    assert "chosen afresh" in capsys.readouterr().err
    assert_same_weights("out/best.pt", "out/last.pt")
